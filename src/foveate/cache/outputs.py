"""A model's outputs, from which later ones are forecast."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten


class Output(NamedTuple):
    """What a model returned: its tensors, and how they were packed.

    `dtypes` has the precision of each value as it was returned, and None for a value that was None.
    """

    tensors: list[Tensor]
    dtypes: list[torch.dtype | None]
    packing: TreeSpec

    @classmethod
    def of(cls, returned: object) -> "Output | None":
        """Unpack what a model returned. The result is None unless that is only float tensors."""
        leaves, packing = tree_flatten(returned)
        tensors = [x for x in leaves if x is not None]
        if not (tensors and all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors)):
            return None
        return cls(tensors, [None if x is None else x.dtype for x in leaves], packing)

    def copy(self) -> "Output":
        return self._replace(tensors=[x.clone() for x in self.tensors])

    def packed(self) -> object:
        tensors = iter(self.tensors)
        leaves = [None if dtype is None else next(tensors).to(dtype) for dtype in self.dtypes]
        return tree_unflatten(leaves, self.packing)


def blended(outputs: Sequence[Output], weights: Sequence[float]) -> Output:
    """The weighted sum of some outputs, which is rounded only once."""
    sums = []
    for first, *others in zip(*(output.tensors for output in outputs), strict=True):
        total = first.to(torch.promote_types(first.dtype, torch.float32)) * weights[0]
        for x, weight in zip(others, weights[1:], strict=True):
            total.add_(x, alpha=weight)
        sums.append(total.to(first.dtype))
    return outputs[-1]._replace(tensors=sums)

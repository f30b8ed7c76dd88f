"""What one layer stores: an anchor's selection and residual, and the states of far groups."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.stash import Stash
from foveate.ops.rounding import to_int8
from foveate.ops.state import State


class Form(NamedTuple):
    """How tensors are stored: the bytes of a value, and whether in host memory."""

    itemsize: int
    offload: bool


class Stored:
    """A private copy of a tensor, which its `Form` may quantise or keep in host memory."""

    def __init__(self, x: Tensor, form: Form) -> None:
        self.dtype = x.dtype
        if not x.is_floating_point() or x.itemsize <= form.itemsize:
            parts = [x]
        elif form.itemsize > 1:
            parts = [x.to(torch.bfloat16 if form.itemsize == 2 else torch.float32)]
        else:
            parts = [*to_int8(x)]
        self._stashes = [Stash(form.offload, None) for _ in parts]
        for stash, part in zip(self._stashes, parts, strict=True):
            stash.put(part)

    def prefetch(self) -> None:
        for stash in self._stashes:
            stash.prefetch()

    def get(self) -> Tensor:
        """The tensor on its device. It may be the cache's own memory, so do not write to it."""
        values, *scale = (stash.lend() for stash in self._stashes)
        if not scale:
            return values.to(self.dtype)
        return torch.mul(values, *scale, out=values.new_empty(values.shape, dtype=self.dtype))

    def add_to(self, x: Tensor) -> Tensor:
        """Add it to `x` in place, in one pass over memory."""
        values, *scale = (stash.lend() for stash in self._stashes)
        return x.addcmul_(values, *scale) if scale else x.add_(values)


class StoredState(NamedTuple):
    out: Stored
    lse: Stored

    @classmethod
    def of(cls, state: State, form: Form) -> "StoredState":
        exact = form._replace(itemsize=state.lse.itemsize)
        return cls(Stored(state.out, form), Stored(state.lse, exact))

    def get(self) -> State:
        return State(self.out.get(), self.lse.get())


class Anchor(NamedTuple):
    """The keys that a step selected and, if it was exact, what sparse attention missed.

    `key_order` and `stretches` are the `TokenOrders` in which they were selected, if any.
    """

    selection: Stored
    key_order: Stored | None = None
    stretches: Stored | None = None
    residual: Stored | None = None


@dataclass
class Entry:
    """The cache of one layer and CFG branch. `far` has a state for each band of far groups."""

    form: Form
    anchor: Anchor | None = None
    far: dict[tuple[int, ...], StoredState] = field(default_factory=dict)

    def reused(self, due: Iterable[tuple[int, ...]]) -> list[StoredState]:
        return [state for band, state in self.far.items() if band not in due]

"""Where a block's q, k and v are. These classes are for one process; `parallel` extends them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.order import Layout
from foveate.ops.sparse import attend_backward, attend_forward
from foveate.sparsity import predictor
from foveate.sparsity.selector import Selector

Triple = tuple[Tensor, Tensor, Tensor]


class Heads:
    """The heads that this process has: all of them."""

    def narrow(self, x: Tensor, dim: int) -> Tensor:
        """From figures for all heads along `dim`, those for this process's."""
        return x

    def widen(self, x: Tensor, dim: int) -> Tensor:
        """The inverse of `narrow`, from every process's figures."""
        return x

    def total(self, x: Tensor, dim: int) -> Tensor:
        """`widen`, summed over the guidance branches that run side by side."""
        return x


ALL_HEADS = Heads()


class Sight(NamedTuple):
    """What a visit shows to those who measure: all tokens in raster order, of some heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: Layout
    selector: Selector
    heads: Heads = ALL_HEADS


class Site:
    """`divided` says that some keys are on other ranks, out of the reach of PyTorch's attention."""

    heads = ALL_HEADS
    divided = False

    def __init__(self, layout: Callable[[torch.device], Layout]) -> None:
        self.layout = layout

    def sight(self, q: Tensor, k: Tensor, v: Tensor, selector: Selector) -> Sight:
        return Sight(q, k, v, self.layout(q.device), selector)

    def spread_rows(self, x: Tensor, count: int, turn: int) -> Tensor:
        return predictor.spread_rows(self.layout(x.device).video(x), count, turn)

    def select(self, q: Tensor, k: Tensor, selector: Selector, keep: Tensor) -> Tensor:
        """`selector` and `keep` `[..., heads]` are for all heads."""
        own = self.heads.narrow(keep.to(q.device), -1)[..., None]
        return narrowed(selector, self.heads).select(q, k, self.layout(q.device), own)

    def forward(
        self, inputs: Triple, selection: Tensor | None, selector: Selector, tail: bool
    ) -> Triple:
        """As `attend_forward`. Only a divided site is asked to attend with no selection."""
        assert selection is not None
        layout = self.layout(selection.device)
        chosen = selector.for_kernels(selection, layout)
        return attend_forward(*inputs, chosen, *layout, tail, selector.backend)

    def backward(
        self,
        d_out: Tensor,
        outputs: Triple,
        inputs: Triple,
        selection: Tensor | None,
        selector: Selector,
        tail: bool,
    ) -> Triple:
        assert selection is not None
        layout = self.layout(selection.device)
        call = *inputs, selector.for_kernels(selection, layout), *layout, tail, selector.backend
        return attend_backward(d_out, torch.zeros_like(outputs[1]), *outputs, *call)


def narrowed(selector: Selector, heads: Heads) -> Selector:
    if selector.weights is None:
        return selector
    return selector._replace(weights=heads.narrow(selector.weights, 1))

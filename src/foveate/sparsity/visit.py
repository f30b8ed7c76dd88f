"""What one block's self-attention does in one pass through the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.order import Layout
from foveate.ops.sparse import attend_backward, attend_forward
from foveate.sparsity.selector import Selector
from foveate.sparsity.stash import Stash

Widen = Callable[[Tensor, int], Tensor]
"""From figures for some heads, along a dimension, to those for all of the block's heads."""


def whole_already(x: Tensor, dim: int) -> Tensor:
    return x


class Heads(NamedTuple):
    """The heads that this rank attends for."""

    own: Tensor
    widen: Widen


class Sight(NamedTuple):
    """What a visit shows to those who measure: all tokens, of all heads or of some."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: Layout
    selector: Selector
    widen: Widen = whole_already


Watcher = Callable[[Sight], None]
Keep = Tensor | Callable[[Sight], Tensor]
"""Every head's share of keys `[..., heads]`, or how to find it."""


@dataclass(eq=False)
class Visit:
    """Activation checkpointing runs a visit twice. It watches once, and it selects once.

    Attributes:
        watch: measures, or trains predictors, from q, k and v.
        keep: None for dense attention.
        shares: what is known of `keep` on the host.
        stash: None if no backward pass is expected.
    """

    layout: Callable[[torch.device], Layout]
    selector: Selector
    tail: bool
    watch: Watcher | None = None
    keep: Keep | None = None
    shares: tuple[float, ...] | None = None
    stash: Stash | None = None
    heads: Heads | None = None

    def narrow(self, heads: Heads) -> None:
        self.heads = heads
        if (weights := self.selector.weights) is not None:
            self.selector = self.selector._replace(weights=weights[:, heads.own])

    def _sight(self, q: Tensor, k: Tensor, v: Tensor) -> Sight:
        widen = whole_already if self.heads is None else self.heads.widen
        return Sight(q, k, v, self.layout(q.device), self.selector, widen)

    def observe(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        watch, self.watch = self.watch, None
        if watch is not None:
            watch(self._sight(q, k, v))

    def _selection(self, q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Tensor:
        selection = None if self.stash is None else self.stash.get()
        if selection is None:
            # Also for a second backward pass through one graph, which selects the same keys.
            if callable(self.keep):
                self.keep = self.keep(self._sight(q, k, v))
            assert self.keep is not None
            keep = self.keep.to(q.device)
            keep = keep if self.heads is None else keep[..., self.heads.own]
            selection = self.selector.select(q, k, layout, keep[..., None])
            if self.stash is not None:
                self.stash.put(selection)
        return self.selector.for_kernels(selection, layout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.observe(q, k, v)
        layout = self.layout(q.device)
        selection = self._selection(q, k, v, layout)
        return attend_forward(q, k, v, selection, *layout, self.tail, self.selector.backend)

    def backward(
        self, d_out: Tensor, out: Tensor, lse: Tensor, peak: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.layout(q.device)
        call = q, k, v, self._selection(q, k, v, layout), *layout, self.tail, self.selector.backend
        if self.stash is not None:
            self.stash.clear()
        return attend_backward(d_out, torch.zeros_like(lse), out, lse, peak, *call)

"""What one block's self-attention does in one pass through the model."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.ops.order import Layout
from foveate.ops.sparse import attend_backward, attend_forward
from foveate.sparsity.selector import Selector
from foveate.sparsity.stash import Stash

Watcher = Callable[[Tensor, Tensor, Tensor, Layout], None]
Keep = Tensor | Callable[[Tensor, Tensor, Layout], Tensor]
"""Each head's share of keys `[..., heads]`, or how to find it from q and k."""


@dataclass(eq=False)
class Visit:
    """Activation checkpointing runs a visit twice. It watches once, and it selects once.

    Attributes:
        watch: measures, or trains predictors, from q, k and v.
        keep: None for dense attention.
        stash: None if no backward pass is expected.
    """

    layout: Callable[[torch.device], Layout]
    selector: Selector
    tail: bool
    watch: Watcher | None = None
    keep: Keep | None = None
    stash: Stash | None = None

    def observe(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        watch, self.watch = self.watch, None
        if watch is not None:
            watch(q, k, v, self.layout(q.device))

    def _selection(self, q: Tensor, k: Tensor, layout: Layout) -> Tensor:
        selection = None if self.stash is None else self.stash.get()
        if selection is None:
            # Also for a second backward pass through one graph, which selects the same keys.
            if callable(self.keep):
                self.keep = self.keep(q, k, layout)
            assert self.keep is not None
            selection = self.selector.select(q, k, layout, self.keep.to(q.device)[..., None])
            if self.stash is not None:
                self.stash.put(selection)
        return self.selector.for_kernels(selection, layout)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.observe(q, k, v)
        layout = self.layout(q.device)
        selection = self._selection(q, k, layout)
        return attend_forward(q, k, v, selection, *layout, self.tail, self.selector.backend)

    def backward(
        self, d_out: Tensor, out: Tensor, lse: Tensor, peak: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.layout(q.device)
        call = q, k, v, self._selection(q, k, layout), *layout, self.tail, self.selector.backend
        if self.stash is not None:
            self.stash.clear()
        return attend_backward(d_out, torch.zeros_like(lse), out, lse, peak, *call)

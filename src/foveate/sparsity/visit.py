"""What one block's self-attention does in one pass through the model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from foveate.sparsity.selector import Selector
from foveate.sparsity.site import Sight, Site, Triple
from foveate.sparsity.stash import Stash

Watcher = Callable[[Sight], None]
Teacher = Callable[[Tensor, Tensor, Site], None]
Keep = Tensor | Callable[[Sight], Tensor]
"""Every head's share of keys `[..., heads]`, or how to find it."""


@dataclass(eq=False)
class Visit:
    """Activation checkpointing runs a visit twice. It watches, teaches and selects once.

    Attributes:
        watch: measures, from all tokens.
        teach: trains predictors, from a sample of q and k.
        keep: None for dense attention.
        shares: what is known of `keep` on the host.
        stash: None if no backward pass is expected.
        plain: the whole pass is dense and unwatched, so the block need not reach its visit.
    """

    site: Site
    selector: Selector
    tail: bool
    watch: Watcher | None = None
    teach: Teacher | None = None
    keep: Keep | None = None
    shares: tuple[float, ...] | None = None
    stash: Stash | None = None
    plain: bool = False

    @property
    def opaque(self) -> bool:
        """Whether attention runs in `forward`, and not in the block's own code."""
        return self.keep is not None or self.site.divided

    def observe(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        watch, teach, self.watch, self.teach = self.watch, self.teach, None, None
        if watch is not None:
            watch(self.site.sight(q, k, v, self.selector))
        if teach is not None:
            teach(q, k, self.site)

    def _selection(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        selection = None if self.stash is None else self.stash.get()
        if selection is None and self.keep is not None:
            # Also for a second backward pass through one graph, which selects the same keys.
            if callable(self.keep):
                self.keep = self.keep(self.site.sight(q, k, v, self.selector))
            selection = self.site.select(q, k, self.selector, self.keep)
            if self.stash is not None:
                self.stash.put(selection)
        return selection

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Triple:
        self.observe(q, k, v)
        return self.site.forward((q, k, v), self._selection(q, k, v), self.selector, self.tail)

    def backward(
        self, d_out: Tensor, out: Tensor, lse: Tensor, peak: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Triple:
        selection = self._selection(q, k, v)
        if self.stash is not None:
            self.stash.clear()
        call = (out, lse, peak), (q, k, v), selection, self.selector, self.tail
        return self.site.backward(d_out, *call)

"""Where a layer's q, k and v are. These classes are for one process; `distributed` extends them."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.backends import AttentionBackend
from foveate.ops.head_orders import with_stretches
from foveate.ops.order import Grid, Layout, key_mask, layout_of, spread_once, spread_rows
from foveate.ops.selector import Selector
from foveate.ops.sources import Source
from foveate.ops.state import Triple

PROBED_QUERIES = 128
"""How many queries are attended exactly to measure a layer's error."""


class Text(NamedTuple):
    """The tokens of a sequence that are not the video's, and which are always attended exactly.

    Attributes:
        mask: `[batch, tokens]`, as in `Layout`.
        first: they come before the video.
        padded: the mask may be false somewhere. Dense attention is faster without one.
    """

    mask: Tensor
    first: bool = False
    padded: bool = True


class Heads:
    """The heads that this process has: all of them."""

    def narrow(self, x: Tensor, dim: int) -> Tensor:
        """From figures for all heads along `dim`, those for this process's."""
        return x

    def padded(self, x: Tensor, dim: int) -> Tensor:
        """The inverse of `narrow`, with zeros where another process has the figures."""
        return x

    def widen(self, x: Tensor, dim: int) -> Tensor:
        """The inverse of `narrow`, from every process's figures."""
        return x


ALL_HEADS = Heads()


class View(NamedTuple):
    """What is needed to measure attention: all tokens in raster order, of some heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: Layout
    selector: Selector
    heads: Heads = ALL_HEADS


class Placement:
    """Attention over a `grid` of tokens in the order `stretch`, and any text.

    `divided` says that some keys are on other ranks, out of the reach of dense attention.
    """

    heads = ALL_HEADS
    divided = False

    def __init__(self, grid: Grid, stretch: float, text: Text | None, device: torch.device) -> None:
        self.grid, self.stretch, self.text, self.device = grid, stretch, text, device
        self._layouts: dict[float, Layout] = {}

    def raster_layout(self, stretch: float) -> Layout:
        """The layout of a `view`, in any token order."""
        if stretch not in self._layouts:
            mask, first, _ = self.text or (None, False, False)
            self._layouts[stretch] = layout_of(self.grid, self.device, mask, first, stretch)
        return self._layouts[stretch]

    @property
    def layout(self) -> Layout:
        return self.raster_layout(self.stretch)

    def by_head(self, stretches: Tensor) -> "Placement":
        """The same tokens, with each head's queries in the order that `choose_stretches` gave."""
        own = Placement(self.grid, self.stretch, self.text, self.device)
        own._layouts[self.stretch] = with_stretches(self.layout, self.grid, stretches)
        return own

    @property
    def is_padded(self) -> bool:
        return self.text is not None and self.text.padded

    def key_mask(self, k: Tensor) -> Tensor | None:
        """For dense attention."""
        if self.text is None or not self.text.padded:
            return None
        return key_mask(self.text.mask, self.layout.text_start, k.shape[1])

    def view(self, inputs: Triple, selector: Selector) -> View:
        return View(*inputs, self.layout, selector)

    def spread_rows(self, x: Tensor, count: int, turn: int) -> Tensor:
        """`count` of the video's tokens, other ones at each `turn`."""
        return spread_rows(self.layout.video(x), count, turn)

    def probed_rows(self, x: Tensor) -> Tensor:
        """The rows of q, or of an output, on which errors are measured."""
        video = self.layout.video(x)
        return video.index_select(1, spread_once(x.device, PROBED_QUERIES, video.shape[1]))

    def probe(self, inputs: Triple, backend: AttentionBackend) -> Tensor:
        """Exact attention of the `probed_rows`."""
        q, k, v = inputs
        return backend.attend_few((self.probed_rows(q), k, v), self.layout, self.is_padded)

    def select(self, inputs: Triple, selector: Selector, keep: Tensor) -> Tensor:
        """`selector` and `keep` `[..., heads]` are for all heads."""
        own = self.heads.narrow(keep, -1)[..., None]
        return narrowed(selector, self.heads).select(inputs, self.layout, own)

    def _source(
        self, inputs: Triple, selection: Tensor | None, selector: Selector, tail: bool
    ) -> Source:
        q, k, v = inputs
        chosen = None if selection is None else selector.for_kernels(selection, self.layout)
        tail = tail and selection is not None
        return Source(q.shape[1], k, v, self.layout, chosen, tail, selector.backend, self.is_padded)

    def forward(
        self, inputs: Triple, selection: Tensor | None, selector: Selector, tail: bool
    ) -> Triple:
        """The output, and what `backward` needs. With no selection, attention is dense."""
        (out, lse), peak = self._source(inputs, selection, selector, tail).forward(inputs[0])
        return out, lse, torch.empty_like(lse) if peak is None else peak

    def backward(
        self,
        d_out: Tensor,
        outputs: Triple,
        inputs: Triple,
        selection: Tensor | None,
        selector: Selector,
        tail: bool,
    ) -> Triple:
        return self._source(inputs, selection, selector, tail).backward(d_out, outputs, inputs[0])


def narrowed(selector: Selector, heads: Heads) -> Selector:
    """`selector`, with the predictors of this process's heads alone."""
    if selector.weights is None:
        return selector
    return selector._replace(weights=heads.narrow(selector.weights, 1))

"""How one layer chooses its keys: by which scores, and for groups of what size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.devices import resident
from foveate.kernels import GROUP
from foveate.ops.backends import AttentionBackend
from foveate.ops.bits import pack
from foveate.ops.order import Layout, in_groups
from foveate.ops.reference import without_autocast
from foveate.ops.selection import select, select_weighted
from foveate.ops.state import Triple

GROUPS = (GROUP, 2 * GROUP, 4 * GROUP)
"""The sizes of a group. The kernels pad a smaller one, which costs more than its keys save."""


@resident
def _places(span: int) -> Tensor:
    # One of every `span` neighbours, and not always the same corner of their cube.
    place = torch.arange(GROUP, device="cpu")
    return place * span + (place + place // 2 + place // 8) % span


@without_autocast
def project(x: Tensor, weight: Tensor) -> Tensor:
    """`[batch, tokens, heads, head_dim]` by `[heads, head_dim, rank]`."""
    low = x.flatten(0, 1).transpose(0, 1) @ weight.to(x)
    return low.transpose(0, 1).unflatten(0, x.shape[:2])


class Selector(NamedTuple):
    """`weights` are the block's predictors, if it selects by them. `group` is one of `GROUPS`.

    A `weighted` one has neither, and makes the weighted selection.
    """

    backend: AttentionBackend
    weights: Tensor | None = None
    group: int = GROUP
    weighted: bool = False

    def weighted_if_untrained(self) -> "Selector":
        return self._replace(weighted=self.weights is None and self.span == 1)

    @property
    def span(self) -> int:
        """How many of the kernels' groups share a selection."""
        return self.group // GROUP

    def scoring_rows(self, order: Tensor) -> Tensor:
        """`[..., groups, GROUP]`: the queries that score the keys for each group of `order`."""
        if self.span == 1:
            return in_groups(order)
        whole = pad(order, (0, -order.shape[-1] % self.group), value=-1)
        return whole.unflatten(-1, (-1, self.group))[..., _places(order.device, self.span)]

    def select(self, inputs: Triple, layout: Layout, keep: Tensor) -> Tensor:
        """A selection for each `self.group` of the video's queries. `keep` is `[..., heads, 1]`."""
        return self._select(inputs, layout, self.scoring_rows(layout.video_queries), keep)

    def try_shares(
        self, inputs: Triple, layout: Layout, groups: Tensor, shares: tuple[float, ...]
    ) -> Tensor:
        """What the kernels' `groups` would select: `[batch, heads, shares, groups, words]`."""
        scoring = self.scoring_rows(layout.video_queries)
        rows = scoring[..., (groups // self.span).repeat(len(shares)), :]
        keep = torch.cat([groups.new_full(groups.shape, s, dtype=torch.float32) for s in shares])
        return self._select(inputs, layout, rows, keep).unflatten(2, (len(shares), -1))

    def scoring(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """What stands for q and k in the scores."""
        if self.weights is None:
            return q, k
        return project(q, self.weights[0]), project(k, self.weights[1])

    def _select(self, inputs: Triple, layout: Layout, rows: Tensor, keep: Tensor) -> Tensor:
        layout = layout._replace(queries=rows.flatten(-2).contiguous())
        if self.weighted:
            return select_weighted(inputs, layout, keep, self.backend)
        return select(*self.scoring(*inputs[:2]), layout, keep, self.backend)

    def repeated(self, selection: Tensor, groups: int) -> Tensor:
        """`selection`, with a row for each of the kernels' first `groups`."""
        if self.span == 1:
            return selection
        return selection[:, :, torch.arange(groups, device=selection.device) // self.span]

    def for_kernels(self, selection: Tensor, layout: Layout) -> Tensor:
        """`selection`, with a row for each of the kernels' groups. Text queries get every key."""
        selection = self.repeated(selection, layout.keys.shape[0] // GROUP)
        if text_groups := layout.groups - layout.keys.shape[0] // GROUP:
            every = pack(layout.keys >= 0).expand(*selection.shape[:2], text_groups, -1)
            selection = torch.cat([selection, every], 2)
        return selection

"""Which of a video's tokens each rank, or each row of ranks, holds."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.distributed.transport import Transport
from foveate.ops.order import Grid, Layout, layout_of, spread, whole_groups
from foveate.ops.selection import sampled

_CPU = torch.device("cpu")
_cached = functools.lru_cache(maxsize=256)


class Sample(NamedTuple):
    """Tokens from all parts: this part's `rows`, each part's count, and their order."""

    rows: Tensor
    counts: list[int]
    order: Tensor

    def collect(self, transport: Transport, x: Tensor) -> Tensor:
        return torch.cat(transport.gather(x[:, self.rows], 1, self.counts), 1)[:, self.order]


class Parts(NamedTuple):
    """The sequence cut into parts, each of which is some ranges of the token order.

    Only the video's last range may end inside a group of queries.

    A tensor of a part has a row for each of its tokens, and one that is ignored if it has none.
    """

    grid: Grid
    stretch: float
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def of_shards(cls, grid: Grid, stretch: float, shards: Sequence[int]) -> "Parts":
        ends = itertools.pairwise(itertools.accumulate(shards, initial=0))
        return cls(grid, stretch, tuple((range(*pair),) for pair in ends))

    def joined(self, rows: Sequence[Sequence[int]]) -> "Parts":
        return self._replace(runs=tuple(sum((self.runs[i] for i in row), ()) for row in rows))

    @property
    def sizes(self) -> list[int]:
        return [sum(map(len, runs)) for runs in self.runs]

    def _order(self) -> Tensor:
        return layout_of(self.grid, _CPU, stretch=self.stretch).keys[: math.prod(self.grid)].long()

    @_cached
    def positions(self, part: int, device: torch.device) -> Tensor:
        """The positions of a part's tokens in the token order."""
        runs = [torch.arange(run.start, run.stop, device=_CPU) for run in self.runs[part]]
        return torch.cat(runs).to(device, torch.int32)

    @_cached
    @torch.inference_mode(False)  # a later pass may save it for its backward pass
    def raster(self, part: int, device: torch.device) -> Tensor:
        """The raster index of each row of a part."""
        found = self._order()[self.positions(part, _CPU)]
        return (found if len(found) else found.new_zeros(1)).to(device)

    @_cached
    @torch.inference_mode(False)
    def places(self, device: torch.device) -> Tensor:
        """For each raster index, its token's place when all parts are laid end to end."""
        positions = torch.cat([self.positions(part, _CPU) for part in range(len(self.runs))])
        return self._order()[positions].argsort().to(device)

    def _sample(self, raster: Tensor, part: int, device: torch.device) -> Sample:
        places, order = self.places(_CPU)[raster].sort()
        starts = torch.tensor([0, *itertools.accumulate(self.sizes)], device=_CPU)
        counts = torch.searchsorted(places, starts).diff().tolist()
        rows = places.split(counts)[part] - starts[part]
        return Sample(rows.to(device), counts, order.argsort().to(device))

    @_cached
    def key_sample(self, part: int, device: torch.device) -> Sample:
        """The keys that set a selection's thresholds."""
        return self._sample(self._order()[sampled(math.prod(self.grid), _CPU)], part, device)

    @_cached
    def spread_sample(self, count: int, turn: int, part: int, device: torch.device) -> Sample:
        return self._sample(spread(count, math.prod(self.grid), _CPU, turn), part, device)


@_cached
def in_order(tokens: int, device: torch.device, text: int = 0) -> Tensor:
    """The order of rows that are sorted already. Any text rows after them get their own groups."""
    rows = torch.arange(tokens + text, device=device)
    return torch.cat([whole_groups(rows[:tokens]), whole_groups(rows[tokens:])])


def sorted_layout(tokens: int, text_mask: Tensor | None, device: torch.device) -> Layout:
    if text_mask is None:
        return Layout(in_order(tokens, device), in_order(tokens, device))
    queries = in_order(tokens, device, text_mask.shape[1])
    return Layout(queries, in_order(tokens, device), text_mask, tokens)

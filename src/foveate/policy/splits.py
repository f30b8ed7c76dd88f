"""Ranks laid out in a grid, whose rows exchange heads and whose columns exchange keys."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """A row of `columns` ranks holds one part of the video, and each of them some of the heads.

    With `heads_inside` a row's ranks are consecutive, and so share a node; else a column's are.
    """

    parts: int
    columns: int
    heads_inside: bool = True

    def __str__(self) -> str:
        if min(self.parts, self.columns) == 1:
            return "heads" if self.parts == 1 else "sequence"
        return f"heads:{self.columns}" if self.heads_inside else f"sequence:{self.parts}"

    def rank(self, part: int, column: int) -> int:
        return part * self.columns + column if self.heads_inside else column * self.parts + part

    def place(self, rank: int) -> tuple[int, int]:
        """A rank's part and its column."""
        return divmod(rank, self.columns) if self.heads_inside else divmod(rank, self.parts)[::-1]

    def row(self, part: int) -> tuple[int, ...]:
        return tuple(self.rank(part, column) for column in range(self.columns))

    def column(self, column: int) -> tuple[int, ...]:
        return tuple(self.rank(part, column) for part in range(self.parts))

    def ring(self, nodes: Sequence[int]) -> int:
        """The most consecutive parts that share a node, in every column and all along it."""
        columns = ([nodes[rank] for rank in self.column(each)] for each in range(self.columns))
        return math.gcd(*(len(list(run)) for each in columns for _, run in itertools.groupby(each)))


class Ring(NamedTuple):
    """As `part` sees it. A group's offset is how far it lies after this part's own."""

    part: int
    parts: int
    size: int

    def _at(self, offset: int, turn: int) -> int:
        group, index = divmod(self.part, self.size)
        return ((group + offset) * self.size + (index + turn) % self.size) % self.parts

    @property
    def offsets(self) -> range:
        return range(self.parts // self.size)

    @property
    def before(self) -> int:
        return self._at(0, -1)

    @property
    def after(self) -> int:
        return self._at(0, 1)

    def source(self, offset: int, step: int) -> int:
        """Whose keys this part holds at a step of a group's round."""
        return self._at(offset, -step)

    def holder(self, offset: int, step: int) -> int:
        """Who then holds this part's keys."""
        return self._at(-offset, step)


def all_splits(ranks: int) -> tuple[Split, ...]:
    """Those with the fewest parts first."""
    return tuple(
        Split(parts, ranks // parts, inside)
        for parts in range(1, ranks + 1)
        if ranks % parts == 0
        for inside in ((True, False) if 1 < parts < ranks else (True,))
    )


def named_splits(layout: str, ranks: int) -> tuple[Split, ...]:
    """Those that `Config.layout` allows."""
    if layout == "auto":
        return all_splits(ranks)
    kind, _, given = layout.partition(":")
    inner = int(given or ranks)
    if ranks % inner:
        raise ValueError(f"layout={layout!r} needs a multiple of {inner} ranks, not {ranks}")
    parts = ranks // inner if kind == "heads" else inner
    return (Split(parts, ranks // parts, kind == "heads" or parts in (1, ranks)),)

"""How a cache is held within its budget. It depends on sizes alone, never on free memory."""

from collections.abc import Iterator
from typing import NamedTuple

PROBES = 128
"""Queries whose exact attention is computed at every step."""

_PROBE_COPIES = 6


class Needs(NamedTuple):
    """On the busiest rank, for one block and branch.

    Attributes:
        lanes: batch times heads.
        selection: its bytes, or 0 if sparse attention is not to run.
        far: groups of ranks in other nodes.
    """

    lanes: int
    tokens: int
    head_dim: int
    itemsize: int
    selection: int
    far: int


class Storage(NamedTuple):
    """The first `blocks` have a cache, and the first `resident` of those keep it on the device.

    Attributes:
        itemsize: bytes for a value. 1 is an integer, with a scale for each token and head.
        band: neighbouring far groups whose states are merged into one.
        outputs: the last two outputs are kept, for extrapolation.
        residual: an anchor's selection is kept, with what sparse attention missed.
    """

    itemsize: int
    band: int
    outputs: bool
    residual: bool
    blocks: int = 0
    resident: int = 0

    def bands(self, far: int) -> list[tuple[int, ...]]:
        offsets = range(1, far + 1)
        return [tuple(offsets[start : start + self.band]) for start in range(0, far, self.band)]

    def entry_bytes(self, needs: Needs) -> int:
        """What can be offloaded."""
        row = needs.head_dim * self.itemsize + 4 * (self.itemsize == 1)
        rows = (2 * self.outputs + self.residual) * row + len(self.bands(needs.far)) * (row + 4)
        return needs.lanes * needs.tokens * rows + self.residual * needs.selection

    def describe(self, needs: Needs, branches: int) -> str:
        if not self.blocks:
            return "none, since no block's fits the budget"
        each, away = branches * self.entry_bytes(needs) / 2**30, self.blocks - self.resident
        parts = [f"{each * self.resident:.3g} GiB, {self.blocks} blocks, {8 * self.itemsize} bits"]
        parts += [f"{each * away:.3g} GiB more on the host"] * bool(away)
        parts += [f"far groups merged by {self.band}"] * (self.band > 1)
        parts += ["no room for extrapolation"] * (not self.outputs)
        return "; ".join(parts)


def _ways(needs: Needs) -> Iterator[Storage]:
    """From the most faithful to the smallest."""
    sparse = needs.selection > 0
    for itemsize in sorted({needs.itemsize, 2, 1}, reverse=True):
        yield Storage(itemsize, 1, True, sparse)
    band = 1
    while band < needs.far:
        yield Storage(1, band := 2 * band, True, sparse)


def plan_storage(needs: Needs, blocks: int, branches: int, device: float, host: float) -> Storage:
    """Within `device` and `host` bytes: fewer bits, merged groups, the host, and then less."""
    probes = needs.lanes * PROBES * (needs.head_dim + 1) * 4 * (_PROBE_COPIES + needs.far)

    def placed(way: Storage, host: float) -> Storage:
        entry = way.entry_bytes(needs)
        for count in range(blocks, 0, -1):
            room = device - count * branches * probes
            if room >= count * branches * entry:
                return way._replace(blocks=count, resident=count)
            # An entry that is in use and one on its way also take room on the device.
            resident = int((room - 2 * entry) // (branches * entry))
            if resident >= 0 and (count - resident) * branches * entry <= host:
                return way._replace(blocks=count, resident=resident)
        return way

    ways = list(_ways(needs))
    lean = ways[-1]._replace(outputs=not ways[-1].residual)
    tries = [*(placed(way, 0) for way in ways), placed(ways[-1], host), placed(lean, host)]
    return next((way for way in tries if way.blocks == blocks), tries[-1])

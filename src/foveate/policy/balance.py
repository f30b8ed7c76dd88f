"""Dividing tokens and heads among ranks. Pure functions, so every rank finds the same."""

import functools
import itertools

Owned = tuple[tuple[int, ...], ...]
"""Each rank's heads."""

_SEARCHED = 10  # heads, up to which the best assignment is certain to be found
_BETTER = 1 - 1e-9


def shard_sizes(tokens: int, ranks: int, unit: int) -> tuple[int, ...]:
    """Whole units, but for the video's last one. The last ranks may get nothing."""
    units = -(-tokens // unit)
    counts = (units // ranks + (rank < units % ranks) for rank in range(ranks))
    ends = [min(tokens, unit * end) for end in itertools.accumulate(counts, initial=0)]
    return tuple(end - start for start, end in itertools.pairwise(ends))


def by_index(heads: int, ranks: int) -> Owned:
    ends = itertools.accumulate(shard_sizes(heads, ranks, 1), initial=0)
    return tuple(tuple(range(start, end)) for start, end in itertools.pairwise(ends))


@functools.lru_cache(maxsize=4096)
def assign(loads: tuple[float, ...], ranks: int, most: int) -> Owned:
    """At most `most` heads for each rank, so that the busiest has little to do.

    The longest go first, each to the idlest rank. The busiest then trades heads while that helps.
    """
    owned: list[list[int]] = [[] for _ in range(ranks)]

    def load(heads: list[int]) -> float:
        return sum(loads[head] for head in heads)

    longest = sorted(range(len(loads)), key=lambda head: -loads[head])
    for head in longest:
        min((heads for heads in owned if len(heads) < most), key=load).append(head)
    while True:
        totals = [load(heads) for heads in owned]
        busiest = owned[totals.index(peak := max(totals))]
        trades = (
            (max(peak - gain, totals[rank] + gain), rank, given, taken)
            for rank, other in enumerate(owned)
            for given, taken in itertools.product(busiest, other)
            if (gain := loads[given] - loads[taken]) > 0
        )
        lowered, rank, given, taken = min(trades, default=(peak, 0, 0, 0))
        if lowered >= _BETTER * peak:
            break
        busiest[busiest.index(given)], owned[rank][owned[rank].index(taken)] = taken, given
    if len(loads) <= _SEARCHED:
        owned = _search(loads, longest, ranks, most, peak) or owned
    return tuple(tuple(sorted(heads)) for heads in owned)


def _search(
    loads: tuple[float, ...], heads: list[int], ranks: int, most: int, peak: float
) -> list[list[int]] | None:
    """The best assignment, by branch and bound, if its busiest rank has less than `peak`."""
    owned: list[list[int]] = [[] for _ in range(ranks)]
    best = None

    def place(done: int, totals: tuple[float, ...]) -> None:
        nonlocal best, peak
        if max(totals) >= _BETTER * peak:
            return
        if done == len(heads):
            best, peak = [list(each) for each in owned], max(totals)
            return
        alike = {(total, len(owned[rank])): rank for rank, total in enumerate(totals)}
        for (total, count), rank in alike.items():
            if count < most:
                owned[rank].append(heads[done])
                place(done + 1, (*totals[:rank], total + loads[heads[done]], *totals[rank + 1 :]))
                owned[rank].pop()

    place(0, (0.0,) * ranks)
    return best

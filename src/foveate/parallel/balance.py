"""Dividing tokens and heads among ranks. Pure functions, so every rank finds the same."""

import functools
import itertools


def shard_sizes(tokens: int, ranks: int) -> tuple[int, ...]:
    if tokens < ranks:
        raise ValueError(f"a video of {tokens} tokens cannot be divided among {ranks} ranks")
    return tuple(tokens // ranks + (rank < tokens % ranks) for rank in range(ranks))


@functools.lru_cache(maxsize=1024)
def assign(loads: tuple[float, ...], ranks: int) -> tuple[tuple[int, ...], ...]:
    """Each rank's heads, so that the busiest has little to do. A rank may get none.

    The longest go first, each to the idlest rank. The busiest then trades heads while that helps.
    """
    owned: list[list[int]] = [[] for _ in range(ranks)]

    def load(heads: list[int]) -> float:
        return sum(loads[head] for head in heads)

    for head in sorted(range(len(loads)), key=lambda head: -loads[head]):
        min(owned, key=load).append(head)
    while True:
        busiest = max(owned, key=load)
        trades = (
            (max(load(busiest) - gain, load(other) + gain), rank, given, taken)
            for rank, other in enumerate(owned)
            for given, taken in itertools.product(busiest, other)
            if (gain := loads[given] - loads[taken]) > 0
        )
        peak, rank, given, taken = min(trades, default=(load(busiest), 0, 0, 0))
        if peak >= load(busiest) - 1e-9:
            return tuple(tuple(sorted(heads)) for heads in owned)
        busiest[busiest.index(given)], owned[rank][owned[rank].index(taken)] = taken, given

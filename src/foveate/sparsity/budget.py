"""From measured errors to a share of keys for each head. Pure functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

LEAST_KEEP = 0.05
_RUNG = 1.5

# The mean share of keys past which dense attention is faster, forward and in training.
_BREAK_EVEN = {"hopper": (0.7, 0.7), "triton": (0.55, 0.4), "reference": (0.25, 0.25)}


class Budget(NamedTuple):
    keep: tuple[float, ...]
    error: float


def break_even(backend: str, training: bool) -> float:
    return _BREAK_EVEN[backend][training]


def long_enough(backend: str, tokens: int, heads: int) -> bool:
    """Whether dense attention takes longer than selecting keys and launching the kernels."""
    return tokens >= 4096 and (backend == "reference" or heads * tokens**2 >= 2**30)


def ladder(least: float) -> tuple[float, ...]:
    """The shares of keys at which the error is measured: `least`, and then steps upward."""
    shares = [least]
    while (share := max(shares[-1] * _RUNG, LEAST_KEEP)) < 0.9:
        shares.append(share)
    return tuple(shares)


def allot(shares: Sequence[float], squares: Sequence[Sequence[float]], tolerance: float) -> Budget:
    """Few keys that hold the block's relative error within `tolerance`.

    `squares` is what `probe` measured at `shares`. Heads start on the lowest rung, and each move up
    is the one that removes the most error for its keys. Above the ladder a head keeps every key.
    """
    norms, *errors = squares
    heads = range(len(norms))
    if not all(math.isfinite(square) for row in squares for square in row):
        return Budget((1.0,) * len(norms), 0.0)
    shares, errors = [*shares, 1.0], [*errors, [0.0] * len(norms)]
    rungs = [0] * len(norms)

    def best_move(head: int) -> tuple[float, int, int]:
        now = rungs[head]
        moves = (
            ((errors[now][head] - errors[to][head]) / (shares[to] - shares[now]), head, to)
            for to in range(now + 1, len(shares))
        )
        return max(moves, default=(-1.0, head, now))

    def total(trial: Sequence[int]) -> float:
        return sum(errors[rung][head] for head, rung in enumerate(trial))

    moves = [best_move(head) for head in heads]
    while total(rungs) > tolerance**2 * sum(norms):
        _, head, to = max(moves)
        # The best move may skip rungs, and one of those may already be enough.
        while rungs[head] < to and total(rungs) > tolerance**2 * sum(norms):
            rungs[head] += 1
        moves[head] = best_move(head)
    error = math.sqrt(total(rungs) / sum(norms)) if sum(norms) else 0.0
    return Budget(tuple(shares[rung] for rung in rungs), error)

"""From measured errors to a share of keys for each head. Pure functions."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LEAST_KEEP = 0.05
_RUNG = 1.5

Table = Sequence[Sequence[float]]
"""A row for each share of keys, and a column for each head."""


class Budget(NamedTuple):
    """Each head's share of keys, and the block's relative error with them if that is known."""

    keep: tuple[float, ...]
    error: float | None


def ladder(least: float) -> tuple[float, ...]:
    """The shares of keys that a head may take: `least`, and then steps upward."""
    shares = [least]
    while (share := max(shares[-1] * _RUNG, LEAST_KEEP)) < 0.9:
        shares.append(share)
    return tuple(shares)


def between(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """The broken line through the points at `x`. It is level beyond its ends."""
    after = bisect.bisect_left(xs, x)
    if after in (0, len(xs)):
        return ys[min(after, len(xs) - 1)]
    part = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + part * (ys[after] - ys[after - 1])


def resample(shares: Sequence[float], errors: Table, wanted: Sequence[float]) -> Table:
    """`errors`, measured at `shares`, at the `wanted` ones."""
    heads = [[*column, 0.0] for column in zip(*errors, strict=True)]
    return [[between([*shares, 1.0], head, share) for head in heads] for share in wanted]


def _climb(shares: Sequence[float], errors: Table) -> Iterator[tuple[list[float], float]]:
    """Each head's share and the total error, a rung at a time, until every key is kept.

    Heads start on the lowest rung, and each move up removes the most error for its keys.
    """
    heads = range(len(errors[0]))
    shares, errors = [*shares, 1.0], [*errors, [0.0] * len(heads)]
    rungs = [0] * len(heads)

    def best_move(head: int) -> tuple[float, int, int]:
        now = rungs[head]
        moves = (
            ((errors[now][head] - errors[to][head]) / (shares[to] - shares[now]), head, to)
            for to in range(now + 1, len(shares))
        )
        return max(moves, default=(-math.inf, head, now))

    def position() -> tuple[list[float], float]:
        return [shares[r] for r in rungs], sum(errors[r][head] for head, r in enumerate(rungs))

    yield position()
    moves = [best_move(head) for head in heads]
    while min(rungs) < len(shares) - 1:
        _, head, to = max(moves)
        # The best move may skip rungs, and one of those may already be enough.
        while rungs[head] < to:
            rungs[head] += 1
            yield position()
        moves[head] = best_move(head)


def allot(shares: Sequence[float], squares: Table, tolerance: float) -> Budget:
    """Few keys that hold the block's relative error within `tolerance`.

    `squares` is what `probe` measured at `shares`. Above the ladder a head keeps every key.
    """
    norms, *errors = squares
    if not all(math.isfinite(square) for row in squares for square in row):
        return Budget((1.0,) * len(norms), 0.0)
    norm = sum(norms)
    keep, total = next(at for at in _climb(shares, errors) if at[1] <= tolerance**2 * norm)
    return Budget(tuple(keep), math.sqrt(total / norm) if norm else 0.0)


def divide(shares: Sequence[float], squares: Table, mean: float) -> Budget:
    """Shares of keys whose mean is `mean`, and that err little. `shares` start below `mean`."""
    norms, *errors = squares
    climb, wanted = _climb(shares, errors), mean * len(norms)
    below, low = next(climb)
    above, high = below, low
    while sum(above) < wanted:
        (below, low), (above, high) = (above, high), next(climb)
    ends = sum(below), sum(above)
    keep = tuple(between(ends, pair, wanted) for pair in zip(below, above, strict=True))
    total = between(ends, (low, high), wanted)
    return Budget(keep, math.sqrt(total / sum(norms)) if sum(norms) else 0.0)

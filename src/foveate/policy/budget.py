"""From measured errors to a keep ratio for each head. Pure functions."""

import bisect
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

LEAST_KEEP = 0.05
_RUNG = 1.5

Table = Sequence[Sequence[float]]
"""A row for each keep ratio, and a column for each head."""


class Budget(NamedTuple):
    """Each head's keep ratio, and the block's relative error with them if that is known."""

    keep: tuple[float, ...]
    error: float | None


def ladder(least: float) -> tuple[float, ...]:
    """The keep ratios that a head may take: `least`, and then steps upward."""
    keep_ratios = [least]
    while (ratio := max(keep_ratios[-1] * _RUNG, LEAST_KEEP)) < 0.9:
        keep_ratios.append(ratio)
    return tuple(keep_ratios)


def between(xs: Sequence[float], ys: Sequence[float], x: float) -> float:
    """The broken line through the points at `x`. It is level beyond its ends."""
    after = bisect.bisect_left(xs, x)
    if after in (0, len(xs)):
        return ys[min(after, len(xs) - 1)]
    part = (x - xs[after - 1]) / (xs[after] - xs[after - 1])
    return ys[after - 1] + part * (ys[after] - ys[after - 1])


def resample(keep_ratios: Sequence[float], errors: Table, wanted: Sequence[float]) -> Table:
    """`errors`, measured at `keep_ratios`, at the `wanted` ones."""
    heads = [[*column, 0.0] for column in zip(*errors, strict=True)]
    return [[between([*keep_ratios, 1.0], head, ratio) for head in heads] for ratio in wanted]


def _climb(keep_ratios: Sequence[float], errors: Table) -> Iterator[tuple[list[float], float]]:
    """Each head's keep ratio and the total error, a rung at a time, until every key is kept.

    Heads start on the lowest rung, and each move up removes the most error for its keys.
    """
    heads = range(len(errors[0]))
    keep_ratios, errors = [*keep_ratios, 1.0], [*errors, [0.0] * len(heads)]
    rungs = [0] * len(heads)

    def best_move(head: int) -> tuple[float, int, int]:
        now = rungs[head]
        moves = (
            (
                (errors[now][head] - errors[to][head]) / (keep_ratios[to] - keep_ratios[now]),
                head,
                to,
            )
            for to in range(now + 1, len(keep_ratios))
        )
        return max(moves, default=(-math.inf, head, now))

    def position() -> tuple[list[float], float]:
        return [keep_ratios[r] for r in rungs], sum(errors[r][head] for head, r in enumerate(rungs))

    yield position()
    moves = [best_move(head) for head in heads]
    while min(rungs) < len(keep_ratios) - 1:
        _, head, to = max(moves)
        # The best move may skip rungs, and one of those may already be enough.
        while rungs[head] < to:
            rungs[head] += 1
            yield position()
        moves[head] = best_move(head)


def allot(keep_ratios: Sequence[float], squares: Table, tolerance: float) -> Budget:
    """Few keys that hold the block's relative error within `tolerance`.

    `squares` is what `probe` measured at `keep_ratios`. Above the ladder a head keeps every key.
    """
    norms, *errors = squares
    if not all(math.isfinite(square) for row in squares for square in row):
        return Budget((1.0,) * len(norms), 0.0)
    norm = sum(norms)
    keep, total = next(at for at in _climb(keep_ratios, errors) if at[1] <= tolerance**2 * norm)
    return Budget(tuple(keep), math.sqrt(total / norm) if norm else 0.0)


def divide(keep_ratios: Sequence[float], squares: Table, mean: float) -> Budget:
    """Keep ratios whose mean is `mean`, and that err little. `keep_ratios` start below `mean`."""
    norms, *errors = squares
    climb, wanted = _climb(keep_ratios, errors), mean * len(norms)
    below, low = next(climb)
    above, high = below, low
    while sum(above) < wanted:
        (below, low), (above, high) = (above, high), next(climb)
    ends = sum(below), sum(above)
    keep = tuple(between(ends, pair, wanted) for pair in zip(below, above, strict=True))
    total = between(ends, (low, high), wanted)
    return Budget(keep, math.sqrt(total / sum(norms)) if sum(norms) else 0.0)

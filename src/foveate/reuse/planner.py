"""What a block does at a denoising step. It sees only numbers, which are the same on all ranks.

One error model serves every shortcut. The *local state* is exact attention of a few queries over
the keys that are at hand, and its *path* is how far it has moved, summed over the steps. Reusing
anything errs by a gain times the path since it was computed. Extrapolating errs by a gain times
the product of the paths since its two outputs. Gains are measured as the request goes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

MOST_SKIPS = 4
"""In a row."""

OLDEST_ANCHOR, OLDEST_GROUP = 16, 8
"""In steps."""

FIRST_GAIN = 2.0
"""Of the cached residual, over its size, until its error has been measured."""

_TINY = 1e-12

Bands = Sequence[tuple[int, ...]]
"""The offsets of the far groups of ranks, as the cache has merged them."""


class Action(StrEnum):
    ANCHOR = "A"  # exact attention
    FRESH = "F"  # the near keys afresh, and the rest from the cache
    SKIP = "."  # the last two outputs, extrapolated


class Decision(NamedTuple):
    """`due` has the far groups to compute, and `stale` what reusing each was predicted to cost."""

    action: Action
    predicted: float = 0.0
    due: tuple[int, ...] = ()
    stale: float = 0.0


class Measured(NamedTuple):
    """Relative errors and sizes from one step's sampled queries.

    Attributes:
        drift: of the local state, since the step before.
        error: of the local state, as the action left it.
        bend: what extrapolating exact outputs would have missed.
        residual: at an anchor, what sparse attention misses.
        stale: what the far groups that were computed had been off by.
        weights: at an anchor, each far group's part of the output.
    """

    drift: float
    error: float
    bend: float
    residual: float
    stale: float
    weights: tuple[float, ...]


class _Mark(NamedTuple):
    step: int
    path: float
    error: float = 0.0


class Options(NamedTuple):
    """What the cache holds."""

    outputs: bool
    residual: bool
    bands: Bands


@dataclass
class Track:
    """One block's history in a request."""

    step: int = 0
    path: float = 0.0
    speed: float | None = None  # path for a unit of noise
    outputs: list[_Mark] = field(default_factory=list)  # the last two that were computed
    anchor: _Mark | None = None
    groups: dict[int, _Mark] = field(default_factory=dict)
    weights: tuple[float, ...] = ()
    gain: float | None = None
    tried: bool = False  # the gain was measured since the anchor
    bend: float | None = None

    def _reach(self, path: float) -> float:
        return math.prod(path - mark.path for mark in self.outputs)

    def learn(self, done: Decision, found: Measured, interval: float) -> None:
        """Take in a step, which lay an `interval` of noise after the one before."""
        self.path += found.drift
        if self.outputs and interval:
            self.speed = found.drift / interval
        if len(self.outputs) == 2 and (reach := self._reach(self.path)) > _TINY:
            self.bend = found.bend / reach
        elif len(self.outputs) == 2 and self.bend is None:
            self.bend = 0.0  # nothing moves
        now = _Mark(self.step, self.path, found.error)
        if done.action == Action.ANCHOR:
            if not self.tried:
                self.gain = min(1.0, FIRST_GAIN * found.residual)
            self.anchor, self.weights, self.tried = now, found.weights, False
        elif done.action == Action.FRESH and self.anchor and self.path - self.anchor.path > _TINY:
            self.gain, self.tried = found.error / (self.path - self.anchor.path), True
        if done.action != Action.SKIP:
            self.outputs = [*self.outputs[-1:], now]
            self.groups |= dict.fromkeys(done.due, now)
        self.step += bool(interval)

    def _skip_error(self, path: float) -> float:
        if self.bend is None or self.step - self.outputs[-1].step > MOST_SKIPS:
            return math.inf
        older, last = self.outputs
        # The outputs' own errors are extrapolated with them.
        lever = min((path - last.path) / max(last.path - older.path, _TINY), MOST_SKIPS)
        inherited = last.error + lever * abs(last.error - older.error)
        return math.hypot(self.bend * self._reach(path), inherited)

    def _stale(self, band: Sequence[int], path: float) -> float:
        return sum(self.weights[at - 1] * (path - self.groups[at].path) for at in band)

    def decide(self, options: Options, interval: float, tolerance: float) -> Decision:
        """The cheapest action that should err by at most `tolerance`. NaN leads to an anchor."""
        everything = tuple(offset for band in options.bands for offset in band)
        if self.speed is None or self.anchor is None:
            return Decision(Action.ANCHOR, due=everything)
        path = self.path + self.speed * interval
        if options.outputs and (error := self._skip_error(path)) <= tolerance:
            return Decision(Action.SKIP, error)
        due = tuple(
            offset
            for band in options.bands
            if not self._stale(band, path) <= tolerance
            or self.step - min(self.groups[at].step for at in band) >= OLDEST_GROUP
            for offset in band
        )
        error = (self.gain or 0.0) * (path - self.anchor.path) if options.residual else 0.0
        saves = options.residual or due != everything
        if saves and error <= tolerance and self.step - self.anchor.step < OLDEST_ANCHOR:
            return Decision(Action.FRESH, error, due, self._stale(due, path))
        return Decision(Action.ANCHOR, 0.0, everything, self._stale(everything, path))

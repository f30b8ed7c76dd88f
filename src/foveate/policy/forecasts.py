"""Which steps the model computes, and what the sampler gets in the others.

A forecast carries on the line through the last two outputs. The next computed output shows how far
that *missed*, and so what the sampler should have had. The difference is added to the following
outputs, which takes most of the error out of the latents again.

Lengths here are in `noise.distance`, where every unit matters alike to the final video.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from foveate.policy.noise import distance, weight
from foveate.policy.plans import Array

OUTPUTS = 3
"""How many computed outputs are stored for each guidance branch."""

# These were fitted on small trained models. None depends on a count of steps.
_SLOPE = 0.8  # the share of the last slope that carries on
_ROUGH = 0.07  # a slope that was taken over less than this length is mostly rounding
_GROWTH = 0.6  # a miss grows with this power of `_bend`
_LATE = 0.5  # how much faster outputs change near the end, in `_bend`
_LONGEST = 0.8  # of `_bend`, between computed steps
_CORRECTION = 0.9  # the share of a miss that is made up for
_LEFT_OVER, _LEFT_AT_END = 0.55, 2.9  # see `_left_over`


@dataclass(frozen=True)
class Forecasts:
    """The history of a trajectory's outputs.

    Attributes:
        computed: the noise levels of the stored outputs, oldest first.
        skipped: each forecast step since the last of them: its level, and the next step's.
        miss: the last computed output less its forecast, as weights on the stored outputs.
        owed: how much of that miss, in units of noise, the latents still lack.
        exposed: the length that was skipped before the last computed step.
        roughness: the size of the last miss, for a length of 1.
    """

    computed: tuple[float, ...] = ()
    skipped: tuple[tuple[float, float], ...] = ()
    miss: tuple[float, ...] = ()
    owed: float = 0.0
    exposed: float = 0.0
    roughness: float | None = None

    def length_to(self, level: float) -> float:
        return _length(self.computed[-1], level)

    def _line(self, level: float) -> Array:
        """The forecast at `level`, as weights on the last two outputs."""
        base = _length(*self.computed[-2:])
        slope = _SLOPE * self.length_to(level) * base / (base**2 + _ROUGH**2)
        return np.array([-slope, 1 + slope])

    def upcoming(self, levels: Array, price: float) -> list[int]:
        """The steps to compute, as indices into `levels`, which begin with the present one.

        `price` is the squared error that it is worth to save one computed step. The last step is
        always computed, so that no forecast goes unchecked.
        """
        if self.roughness is None:
            return list(range(len(levels)))
        # `errors[i, j]` is of the forecasts between two computed steps. Row 0 is for the last one
        # that was computed, and row `i` for the step `i - 1`.
        bends = _bend(np.append(self.computed[-1], levels))
        lengths = (bends[:-1, None] - bends[1:]).clip(0)
        first_skipped = np.append(self.skipped[0][0] if self.skipped else levels[0], levels[1:])
        skipped = (distance(first_skipped)[:, None] - distance(levels)).clip(0)
        errors = self.roughness * lengths**_GROWTH * skipped * _left_over(levels)
        costs = np.where((lengths > _LONGEST) & (skipped > 0), 1e9 * lengths, errors**2 / price)

        rest, following = np.zeros(len(levels)), [0] * len(levels)
        for row in reversed(range(len(levels))):
            totals = 1 + costs[row, row:] + rest[row:]
            following[row] = row + int(totals.argmin())
            rest[max(row - 1, 0)] = totals.min()
        chosen = [following[0]]
        while chosen[-1] < len(levels) - 1:
            chosen.append(following[chosen[-1] + 1])
        return chosen

    def computing(self, level: float, corrects: bool) -> "Forecasts":
        """The history once the model has run at `level`."""
        computed = (*self.computed, level)[-OUTPUTS:]
        now = Forecasts(computed, roughness=self.roughness)
        if len(self.computed) < 2:
            return now
        length = self.length_to(level)
        owed = sum((at - to) * self.length_to(at) for at, to in self.skipped) / max(length, 1e-9)
        owed *= corrects * _CORRECTION * float(_correctable(np.array(level)))
        exposed = _length(self.skipped[0][0], level) if self.skipped else 0.0
        return replace(now, miss=(*(-self._line(level)).tolist(), 1.0), owed=owed, exposed=exposed)

    def answering(
        self, level: float, following: float, until: float
    ) -> tuple["Forecasts", tuple[float, ...]]:
        """The history after the step at `level`, and that step's output as a `StepPlan.blend`.

        The next step is at `following`, and the next computed one at `until`.
        """
        computes = level == self.computed[-1]
        if computes and not self.owed:
            return self, ()
        blend, rate = np.zeros(OUTPUTS), self.owed / max(level - until, 1e-9)
        blend[-2:] = self._line(level)
        blend += rate * np.array(self.miss)
        skipped = self.skipped if computes else (*self.skipped, (level, following))
        owed = rate * (following - until)
        return replace(self, skipped=skipped, owed=owed), tuple(blend.tolist())

    def learning(self, outputs: Array, guidance: Array) -> "Forecasts":
        """The history with the last miss measured. The arguments are as in `Measurements`."""
        if not self.miss:
            return self
        weights = np.outer(self.miss, guidance).ravel()
        square = weights @ outputs.reshape(len(weights), -1) @ weights
        if not math.isfinite(square):
            return replace(self, roughness=None)
        length = max(_reach(*self.computed[-2:]), 1e-9)
        return replace(self, roughness=math.sqrt(max(square, 0)) / length)

    def error(self) -> float:
        """What the forecasts before the last computed step did to the final latents."""
        if not self.exposed or self.roughness is None:
            return 0.0
        miss = self.roughness * _reach(*self.computed[-2:])
        return float(_left_over(np.array(self.computed[-1]))) * miss * self.exposed

    def unchecked_error(self) -> float:
        """The same for those since, if no computed step is to follow them."""
        if not self.skipped or self.roughness is None:
            return 0.0
        miss = self.roughness * _reach(self.computed[-1], self.skipped[-1][0])
        start, end = self.skipped[0][0], self.skipped[-1][1]
        return float(_left_over(np.array(end))) * miss * _length(start, end)


def _correctable(levels: Array) -> Array:
    """At little noise the model itself acts on an error in the latents, so less is corrected."""
    return (2 * levels).clip(0, 1)


def _left_over(levels: Array) -> Array:
    """The error of forecasts that end at these levels, over their miss times their length."""
    return weight(levels) * (_LEFT_AT_END + (_LEFT_OVER - _LEFT_AT_END) * _correctable(levels))


def _bend(levels: Array) -> Array:
    """A position along which outputs change about evenly. Near the end they change faster."""
    return distance(levels) + _LATE * np.log(levels + 0.1)


def _reach(start: float, end: float) -> float:
    """A forecast from one level to another misses by this much, times the roughness."""
    first, second = _bend(np.array([start, end]))
    return float(max(first - second, 0) ** _GROWTH)


def _length(start: float, end: float) -> float:
    first, second = distance(np.array([start, end]))
    return float(first - second)

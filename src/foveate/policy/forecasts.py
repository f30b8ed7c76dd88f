"""Which steps the model computes, and what the sampler gets in the others.

A forecast extrapolates the last two computed outputs. The next computed output shows how far that
*missed*, and so what the sampler should have had. The difference is added to the following outputs
as a *correction*, which takes most of the error out of the latents again.

Distances here are in `sigmas.distance`, where every unit matters alike to the final video.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from foveate.policy import fitted
from foveate.policy.shapes import Array
from foveate.policy.sigmas import distance, weight

OUTPUTS = 3
"""How many computed outputs are stored for each CFG branch."""


@dataclass(frozen=True)
class Forecasts:
    """The history of one video's outputs.

    Attributes:
        computed: the sigmas of the stored outputs, oldest first.
        skipped: each forecast step since the last of them: its sigma, and the next step's.
        miss_weights: the last computed output less its forecast, as weights on the stored outputs.
        owed: how much of that miss, in units of sigma, the latents still lack.
        skipped_distance: what was forecast before the last computed step.
        roughness: the size of the last miss, for a way of length 1.
    """

    computed: tuple[float, ...] = ()
    skipped: tuple[tuple[float, float], ...] = ()
    miss_weights: tuple[float, ...] = ()
    owed: float = 0.0
    skipped_distance: float = 0.0
    roughness: float | None = None

    def extrapolation(self, sigma: float) -> Array:
        """The forecast at `sigma`, as weights on the `OUTPUTS` stored outputs."""
        base, ahead = _between(*self.computed[-2:]), _between(self.computed[-1], sigma)
        slope = fitted.SLOPE * ahead * base / (base**2 + fitted.SHORTEST_SLOPE**2)
        return np.array([0.0, -slope, 1 + slope])

    def steps_to_compute(self, sigmas: Array, price: float, may_skip_last: bool) -> list[int]:
        """The steps to compute, as indices into `sigmas`, which begin with the present step.

        `price` is the squared error that it is worth to save one computed step. No later step
        checks a forecast of the last one, so even with `may_skip_last` that is computed unless its
        sigma is so small that no miss could do much harm.
        """
        if self.roughness is None:
            return list(range(len(sigmas)))
        # `errors[i, j]` is of the forecasts between two computed steps. Row 0 is for the last one
        # that was computed, and row `i` for the step `i - 1`.
        positions = _even_position(np.append(self.computed[-1], sigmas))
        gaps = (positions[:-1, None] - positions[1:]).clip(0)
        first_skipped = np.append(self.skipped[0][0] if self.skipped else sigmas[0], sigmas[1:])
        skipped = (distance(first_skipped)[:, None] - distance(sigmas)).clip(0)
        errors = self.roughness * gaps**fitted.MISS_GROWTH * skipped * _uncorrected(sigmas)
        costs = np.where((gaps > fitted.LONGEST_GAP) & (skipped > 0), 1e9 * gaps, errors**2 / price)

        count, before_last = len(sigmas), np.append(self.computed[-1], sigmas)[-2]
        skipping_last = math.inf
        leaves_others_unchecked = count == 1 and self.skipped
        if (
            may_skip_last
            and sigmas[-1] <= fitted.LARGEST_LAST_SIGMA
            and not leaves_others_unchecked
        ):
            skipping_last = _error_of_last(before_last, sigmas[-1]) ** 2 / price

        rest, following = np.zeros(count), [0] * count
        for row in reversed(range(count)):
            totals = 1 + costs[row, row:] + rest[row:]
            totals = np.append(totals, skipping_last if row == count - 1 else math.inf)
            following[row] = row + int(totals.argmin())
            rest[max(row - 1, 0)] = totals.min()
        chosen = [following[0]]
        while chosen[-1] < count - 1:
            chosen.append(following[chosen[-1] + 1])
        return [step for step in chosen if step < count]

    def after_computing(self, sigma: float, corrects: bool) -> "Forecasts":
        """The history once the model has run at `sigma`."""
        now = Forecasts((*self.computed, sigma)[-OUTPUTS:], roughness=self.roughness)
        if len(self.computed) < 2:
            return now
        last = self.computed[-1]
        owed = sum((start - end) * _between(last, start) for start, end in self.skipped)
        owed /= max(_between(last, sigma), 1e-9)
        return replace(
            now,
            miss_weights=(*(-self.extrapolation(sigma)[1:]).tolist(), 1.0),
            owed=owed * (corrects * float(_correctable(np.array(sigma)))),
            skipped_distance=_between(self.skipped[0][0], sigma) if self.skipped else 0.0,
        )

    def after_step(
        self, sigma: float, next_sigma: float, next_computed: float
    ) -> tuple["Forecasts", tuple[float, ...]]:
        """The history after the step at `sigma`, and that step's `ForecastPlan.correction`.

        What is owed is spread evenly over the steps before the one at `next_computed`.
        """
        rate = self.owed / max(sigma - next_computed, 1e-9)
        correction = tuple(rate * each for each in self.miss_weights) if self.owed else ()
        forecast = () if sigma == self.computed[-1] else ((sigma, next_sigma),)
        owed = rate * (next_sigma - next_computed)
        return replace(self, skipped=self.skipped + forecast, owed=owed), correction

    def with_miss(self, mean_square: float) -> "Forecasts":
        """The history with the size of the last miss measured."""
        if not self.miss_weights:
            return self
        if not math.isfinite(mean_square):
            return replace(self, roughness=None)
        growth = max(_miss_growth(*self.computed[-2:]), 1e-9)
        return replace(self, roughness=math.sqrt(mean_square) / growth)

    def roughness_over_long_gaps(self) -> float | None:
        """The roughness that the last miss would have shown if its gap had not been short.

        Close steps are almost on a line, however strongly the model magnifies an error.
        """
        if self.roughness is None:
            return None
        shortness = min(1.0, max(_gap(*self.computed[-2:]), 1e-9) / fitted.SHORT_GAP)
        return self.roughness / shortness**fitted.SHORT_GAP_GROWTH

    def error(self) -> float:
        """What the forecasts before the last computed step did to the final latents."""
        if not self.skipped_distance or self.roughness is None:
            return 0.0
        miss = self.roughness * _miss_growth(*self.computed[-2:])
        return float(_uncorrected(np.array(self.computed[-1]))) * miss * self.skipped_distance

    def error_of_last(self) -> float:
        """The error of a forecast last step, for a model of the usual roughness."""
        if len(self.skipped) != 1 or self.skipped[0][1] > 0:
            return 0.0
        return _error_of_last(self.computed[-1], self.skipped[0][0])

    def unchecked_error(self) -> float:
        """As `error`, for any other forecasts since, if no computed step is to follow them."""
        if not self.skipped or self.roughness is None or self.error_of_last():
            return 0.0
        miss = self.roughness * _miss_growth(self.computed[-1], self.skipped[-1][0])
        start, end = self.skipped[0][0], self.skipped[-1][1]
        return float(_uncorrected(np.array(end))) * miss * _between(start, end)


def _error_of_last(computed_sigma: float, sigma: float) -> float:
    return sigma * fitted.LAST_MISS * math.sqrt(max(computed_sigma - sigma, 0))


def _correctable(sigmas: Array) -> Array:
    """At little noise the model itself acts on an error in the latents, so less is corrected."""
    return (2 * sigmas).clip(0, 1)


def _uncorrected(sigmas: Array) -> Array:
    """The error of forecasts that end at these sigmas, over their miss times their distance."""
    return weight(sigmas) * (
        fitted.LEFT_AT_END + (fitted.LEFT_OVER - fitted.LEFT_AT_END) * _correctable(sigmas)
    )


def _even_position(sigmas: Array) -> Array:
    """A position along which outputs change about evenly. Near the end they change faster."""
    return distance(sigmas) + fitted.LATE * np.log(sigmas + 0.1)


def _miss_growth(start: float, end: float) -> float:
    """A forecast from one sigma to another misses by this much, times the roughness."""
    return _gap(start, end) ** fitted.MISS_GROWTH


def _gap(start: float, end: float) -> float:
    first, second = _even_position(np.array([start, end]))
    return float(max(first - second, 0))


def _between(start: float, end: float) -> float:
    first, second = distance(np.array([start, end]))
    return float(first - second)

"""From the errors that a request has measured in its steps, to the error of its final latents.

Three things decide that error. The steps' own errors are measured. How much a step counts follows
from its sigmas. The *sensitivity* is how strongly the model magnifies an error: a calibration fits
it, and otherwise the request takes it from how rough the model's outputs are from step to step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveate.policy import fitted
from foveate.policy.sigmas import distance

_LAST_USEFUL_SIGMA = 0.3  # below it the outputs of every model are rough


class Spent(NamedTuple):
    """The errors of steps, summed in the ways in which they add up.

    Attributes:
        forecasts: the sum of the forecasts' squared errors, since those are independent.
        attention: the sum of attention's errors, which are much alike from step to step.
        budgeted: the same errors as the budget counts them, each to `STEP_POWER`.
    """

    forecasts: float = 0.0
    attention: float = 0.0
    budgeted: float = 0.0

    def plus(self, of_forecasts: float, of_attention: float) -> "Spent":
        return Spent(
            self.forecasts + of_forecasts**2,
            self.attention + of_attention,
            self.budgeted + of_attention**fitted.STEP_POWER,
        )

    def budget_used(self) -> float:
        """The squared error that counts against the square of the tolerance."""
        return self.forecasts + self.budgeted ** (2 / fitted.STEP_POWER)

    def final_square(self) -> float:
        """The squared error in the final latents, at a sensitivity of 1."""
        of_forecasts = fitted.FORECAST_GAIN**2 * self.forecasts
        return of_forecasts + (fitted.SUMMED_ATTENTION_GAIN * self.attention) ** 2


class Accuracy(NamedTuple):
    """What a calibration has found of a model's errors.

    Attributes:
        unit_psnr: the PSNR of a video whose latents have a root mean square error of 1.
        exact_psnr: between two videos of exact attention by different kernels.
    """

    sensitivity: float
    unit_psnr: float
    exact_psnr: float

    def psnr(self, mean_square: float) -> float:
        """To expect of a video whose latents have this error."""
        power = mean_square * 10 ** (-self.unit_psnr / 10) + 10 ** (-self.exact_psnr / 10)
        return -10 * math.log10(power)


class Stage(NamedTuple):
    """The steps of a video that one model has taken. The first three fields are mean squares.

    Attributes:
        predicted, measured: the error that they leave in the final latents.
        size: of the denoised latents at their end.
        accuracy: a trusted calibration's.
    """

    predicted: float
    measured: float
    size: float
    accuracy: Accuracy | None


def step_weight(sigma: float, span: float, repairs: bool) -> float:
    """What attention's relative error at a step does to the final latents, at a sensitivity of 1.

    The step's output acts over the distance `span`, and only the signal after that magnifies it.
    """
    later_growth = math.exp(float(distance(np.array(sigma))) - span) / 10
    gain = fitted.STEP_GAIN * fitted.REPAIRED**repairs
    return gain * -math.expm1(-span) * later_growth**fitted.STEP_GROWTH


def sensitivity_of(roughness: Sequence[tuple[float, float]], tokens: int | None) -> float:
    """From the sigmas at which the `roughness` was measured, each with its value without CFG.

    `tokens` is the size of the video, if that is known. The roughness of a small video says little
    about its final error, so the measured value counts in proportion to the size.
    """
    share = min(1.0, tokens / fitted.FITTED_TOKENS) if tokens else 1.0
    measured = _measured_sensitivity(roughness)
    return float(measured**share * fitted.SMALL_VIDEO_SENSITIVITY ** (1 - share))


def _measured_sensitivity(roughness: Sequence[tuple[float, float]]) -> float:
    useful = sorted(each for each in roughness if each[0] >= _LAST_USEFUL_SIGMA)
    if not useful:
        return fitted.UNMEASURED_SENSITIVITY
    sigmas, values = np.array(useful).T
    relative = np.interp(fitted.ROUGHNESS_SIGMA, sigmas, values) / fitted.USUAL_ROUGHNESS
    found = relative**fitted.ROUGHNESS_POWER
    return float(np.clip(found, fitted.LEAST_SENSITIVITY, fitted.MOST_SENSITIVITY))


class Estimate(NamedTuple):
    """A video's relative errors, and its `psnr` if a calibration knows how those two relate."""

    measured: float
    predicted: float
    psnr: float | None


def estimate_of(stages: Sequence[Stage]) -> Estimate | None:
    """Of a video that went through these `stages` in turn. None if its latents are not finite."""
    predicted, measured = sum(x.predicted for x in stages), sum(x.measured for x in stages)
    size, accuracy = max(stages[-1].size, 1e-12), stages[-1].accuracy
    if not math.isfinite(predicted + measured + stages[-1].size):
        return None
    psnr = accuracy.psnr(measured) if accuracy else None
    return Estimate(math.sqrt(measured / size), math.sqrt(predicted / size), psnr)

"""The search behind a calibration. Its host makes the videos, and this file decides which."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
from torch import Tensor

from foveate import ranks
from foveate.fidelity import psnr
from foveate.policy.config import Config, changed
from foveate.policy.estimate import Accuracy
from foveate.policy.priors import Prior, PriorStep
from foveate.runtime.calibration import NEAR, Calibration
from foveate.runtime.model import MeasuredStep, Variant
from foveate.runtime.report import RequestReport

MakeVideo = Callable[[int, Config, Variant], tuple[Tensor, RequestReport | None]]
"""Makes the uint8 video of the request with this number, and gives its report too."""

PRESETS = {"careful": (42.0, 2.0), "balanced": (38.0, 5.0), "fast": (32.0, 9.0)}
"""Each one's PSNR, and the least by which that lies below what two exact runs reach."""

BUDGET = 8
"""Dense videos' worth of work."""

_IDENTICAL = 100.0  # dB
_DENSE, _LEAST, _FIRST = 1e-9, 1e-3, 0.15  # tolerances
_SLOPES = -14.0, -7.0, -3.0  # dB for a unit of the tolerance's logarithm: least, usual, most
_CLOSE = 0.25  # dB
_MOST_ROUNDING = 0.5


def check_request(count: int, target: float | str) -> None:
    """Refuse what cannot be calibrated, before any work."""
    number = isinstance(target, Real) and not isinstance(target, bool)
    if not (0 < float(target) < _IDENTICAL if number else target in [*PRESETS]):
        raise ValueError(
            f"the target must be decibels or one of {', '.join(PRESETS)}, not {target!r}"
        )
    if count not in (2, 3):
        raise ValueError(
            f"give two or three requests, not {count}; the last is used to check the result"
        )


class _Recorder:
    """Gathers the measurements of dense requests."""

    def __init__(self) -> None:
        self.steps: dict[float, list[PriorStep]] = {}
        self.sigmas: tuple[float, ...] = ()
        self.calls, self.weights = 1, set[str]()

    def __call__(self, step: MeasuredStep) -> None:
        self.sigmas, self.calls = max(self.sigmas, step.sigmas, key=len), step.calls
        if step.earlier_steps == 0:
            self.weights.add(step.model.digest().values or "")
        if all(layer.probes_sparse for layer in step.ran.layers):
            measured = (getattr(step.history, name) for name in PriorStep._fields[1:])
            sigma = step.sigmas[0]
            self.steps.setdefault(round(sigma, 3), []).append(PriorStep(sigma, *measured))

    def prior(self) -> Prior:
        steps = []
        for _, found in sorted(self.steps.items(), reverse=True):
            alike = [step[2:] for step in found if step.stretch == found[0].stretch]
            means = (np.mean(each, 0) for each in zip(*alike, strict=True))
            steps.append(PriorStep(found[0].sigma, found[0].stretch, *means))
        return Prior(tuple(steps), self.sigmas, self.calls, tuple(sorted(self.weights)))


class _Video(NamedTuple):
    """`denoised` is a sample of its final latents, if its request measured anything."""

    frames: Tensor
    denoised: Tensor | None
    report: RequestReport


class _Maker:
    """Makes videos, and counts their work in dense ones."""

    def __init__(self, make: MakeVideo, config: Config, advance: Callable[[str], None]) -> None:
        self.make, self.config, self.advance, self.spent = make, config, advance, 0.0

    def __call__(self, number: int, note: str, variant: Variant, **settings: object) -> _Video:
        samples: list[Tensor] = []
        variant = variant._replace(on_denoised=samples.append)
        frames, report = self.make(number, changed(self.config, **settings), variant)
        if report is None:
            raise ValueError("there is nothing to calibrate, since the model was not called")
        if not report.is_finite:
            raise ValueError("the model's latents are not finite, so nothing can be calibrated")
        before, self.spent = self.spent, self.spent + 1 / report.speedup
        for _ in range(int(before), min(int(self.spent), BUDGET)):
            self.advance(note)
        return _Video(frames, samples[-1] if samples else None, report)


def _decibels(a: _Video, b: _Video) -> float:
    return min(ranks.first(lambda: psnr(a.frames, b.frames)), _IDENTICAL)


def _accuracy(dense: _Video, fast: _Video, decibels: float, exact: float) -> Accuracy | None:
    """What one pair shows, if `fast` was estimated at a sensitivity of 1 and errs measurably."""
    rounding = 10 ** ((decibels - exact) / 10)  # its share of the squared error
    if dense.denoised is None or fast.denoised is None or not fast.report.error:
        return None
    square = float((fast.denoised - dense.denoised).square().mean())
    if rounding > _MOST_ROUNDING or not square:
        return None
    error = math.sqrt(square * (1 - rounding) / float(dense.denoised.square().mean()))
    return Accuracy(error / fast.report.error, decibels + 10 * math.log10(square), exact)


def _mean_accuracy(found: Iterable[Accuracy | None]) -> Accuracy | None:
    if not (known := [*filter(None, found)]):
        return None
    sensitivities, unit_psnrs, exact = zip(*known, strict=True)
    return Accuracy(geometric_mean(sensitivities), fmean(unit_psnrs), exact[0])


def next_tolerance(tried: Mapping[float, float], target: float) -> float:
    """The tolerance that should reach `target`, given the PSNR of those that were `tried`."""
    nearest, *others = sorted(tried, key=lambda each: abs(tried[each] - target))
    slope = _SLOPES[1]
    if others:
        slope = (tried[others[0]] - tried[nearest]) / math.log(others[0] / nearest)
    change = (target - tried[nearest]) / min(max(slope, _SLOPES[0]), _SLOPES[2])
    return round(min(max(nearest * math.exp(min(max(change, -2), 2)), _LEAST), 1.0), 4)


def _dense_videos(make: _Maker, count: int) -> tuple[list[_Video], Prior]:
    """So small a tolerance leaves every step dense, and each tries sparse attention on the side."""
    recorder, videos = _Recorder(), []
    for number in range(count):
        video = make(number, "dense", Variant(recorder=recorder), tolerance=_DENSE)
        if not recorder.steps:
            heading = "there is nothing to calibrate, since attention cannot be sparse here"
            raise ValueError(" | ".join([heading, *video.report.unused]))
        videos.append(video)
    return videos, recorder.prior()


def search(
    make_video: MakeVideo,
    count: int,
    config: Config,
    target: float | str,
    advance: Callable[[str], None],
) -> Calibration:
    """Fit on all of `count` requests but the last, which checks the result.

    If that one falls short of the target, the tolerance is lowered while the budget lasts.

    `advance` is called with a note for each of the `BUDGET`'s videos.
    """
    check_request(count, target)
    make, check = _Maker(make_video, config, advance), count - 1
    dense, prior = _dense_videos(make, check)
    every_key = {"keep": 1 - 1e-9, "dispatch": "sparse", "reuse": False, "selector": "pooled"}
    exact = _decibels(dense[0], make(0, "exact", Variant(), **every_key))
    if isinstance(target, str):
        target = min(PRESETS[target][0], exact - PRESETS[target][1])
    if target >= exact:
        raise ValueError(
            f"{target:g} dB is out of reach: even two runs of this model with exact "
            f"attention agree only to {exact:.1f} dB"
        )

    planned = Variant(prior=dataclasses.replace(prior, accuracy=Accuracy(1.0, 0.0, exact)))
    accuracies: list[Accuracy | None] = []

    def reached(number: int, tolerance: float) -> float:
        video = make(number, f"at {tolerance:g}", planned, tolerance=tolerance)
        decibels = _decibels(dense[number], video)
        accuracies.append(_accuracy(dense[number], video, decibels, exact))
        return decibels

    # Requests differ by a few decibels. Once that is known, one video tries a tolerance.
    first = [reached(number, _FIRST) for number in range(check)]
    tried, tolerance = {_FIRST: fmean(first)}, _FIRST
    while not 0 <= tried[tolerance] - target < _CLOSE:
        tolerance, number = next_tolerance(tried, target), len(tried) % check
        if tolerance in tried or make.spent + 3 > BUDGET:  # this video, and two for the check
            break
        tried[tolerance] = reached(number, tolerance) - first[number] + fmean(first)

    # With the smallest tolerance, so that it too gives a sample of its latents.
    dense.append(make(check, "checking", planned, tolerance=_DENSE))
    checked: dict[float, float] = {}
    while tolerance not in checked:
        video = make(check, "checking", planned, tolerance=tolerance)
        checked[tolerance] = decibels = _decibels(dense[check], video)
        accuracies.append(_accuracy(dense[check], video, decibels, exact))
        if decibels < target - NEAR and make.spent + 1 <= BUDGET:
            tolerance = next_tolerance(checked, target)
    accuracy = _mean_accuracy(accuracies)
    prior = dataclasses.replace(prior, accuracy=accuracy)
    return Calibration(
        tolerance, float(target), checked[tolerance], exact, video.report.speedup, prior
    )

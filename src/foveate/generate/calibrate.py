"""`foveate.calibrate`: measures what a model can spare, and finds the tolerance for a PSNR."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from foveate import ranks
from foveate.generate.fidelity import psnr
from foveate.generate.subjects import Case, Decode, Subject, of_pipeline
from foveate.integrations.spec import ModelSpec
from foveate.policy.config import Config, changed
from foveate.policy.priors import Prior, PriorStep
from foveate.progress import bar
from foveate.runtime.calibration import Calibration
from foveate.runtime.model import MeasuredStep, Variant

PRESETS = {"careful": (42.0, 2.0), "balanced": (38.0, 5.0), "fast": (32.0, 9.0)}
"""Each one's PSNR, and the least by which that lies below what two exact runs reach."""

BUDGET = 8
"""Dense videos' worth of work."""

_IDENTICAL = 100.0  # dB
_LEAST, _FIRST = 1e-3, 0.15  # tolerances
_SLOPES = -14.0, -7.0, -3.0  # dB for a unit of the tolerance's logarithm: least, usual, most
_CLOSE = 0.25  # dB


def calibrate(
    pipeline: object,
    requests: Sequence[Mapping[str, Any] | str],
    target: float | str = "balanced",
    config: Config | str | os.PathLike[str] | None = None,
    *,
    decode: Decode | None = None,
    spec: ModelSpec | None = None,
    **settings: object,
) -> Calibration:
    """Find the fastest plan whose videos reach a PSNR to the dense ones.

    Args:
        requests: two or three, of one schedule. The last one only checks the result.
        target: decibels, or "careful", "balanced" or "fast".

    The other arguments are those of `compare`. It takes the work of at most 8 dense videos.
    """
    subject = of_pipeline(pipeline, requests, decode, config, spec)
    return calibrate_subject(subject, changed(subject.config, **settings), target)


def check_request(count: int, target: float | str) -> None:
    """Refuse what cannot be calibrated, before any work."""
    number = isinstance(target, Real) and not isinstance(target, bool)
    if not (0 < float(target) < _IDENTICAL if number else target in [*PRESETS]):
        raise ValueError(
            f"the target must be decibels or one of {', '.join(PRESETS)}, not {target!r}"
        )
    if count not in (2, 3):
        raise ValueError(f"give two or three requests, of which the last is the check, not {count}")


class _Recorder:
    """Gathers the measurements of dense requests."""

    def __init__(self) -> None:
        self.steps: dict[float, list[PriorStep]] = {}
        self.sigmas: tuple[float, ...] = ()
        self.calls, self.weights = 1, set[str]()

    def __call__(self, step: MeasuredStep) -> None:
        self.sigmas, self.calls = max(self.sigmas, step.sigmas, key=len), step.calls
        if step.earlier_steps == 0:
            self.weights.add(step.model.digest() or "")
        if all(layer.probes_sparse for layer in step.ran.layers):
            measured = (getattr(step.history, name) for name in PriorStep._fields[1:])
            sigma = step.sigmas[0]
            self.steps.setdefault(round(sigma, 3), []).append(PriorStep(sigma, *measured))

    def prior(self) -> Prior:
        if not self.steps:
            raise ValueError(
                "there is nothing to calibrate, since attention cannot be sparse here; "
                "handle.report() says why, and a larger video is the usual cure"
            )
        steps = []
        for _, found in sorted(self.steps.items(), reverse=True):
            alike = [step[2:] for step in found if step.stretch == found[0].stretch]
            means = (np.mean(each, 0) for each in zip(*alike, strict=True))
            steps.append(PriorStep(found[0].sigma, found[0].stretch, *means))
        return Prior(tuple(steps), self.sigmas, self.calls, tuple(sorted(self.weights)))


class _Maker:
    """Makes videos, and counts their work in dense ones."""

    def __init__(self, subject: Subject, config: Config, advance: Callable[[str], None]) -> None:
        self.subject, self.config, self.advance, self.spent = subject, config, advance, 0.0

    def __call__(
        self, case: Case, note: str, variant: Variant, **settings: object
    ) -> tuple[Tensor, float]:
        """The video, and its estimated speed."""
        with self.subject.accelerated(changed(self.config, **settings), variant) as handle:
            video = case.video()
        request, before = handle.report().request, self.spent
        speedup = request.speedup if request else 1.0
        self.spent += 1 / speedup
        for _ in range(int(before), min(int(self.spent), BUDGET)):
            self.advance(note)
        return video, speedup


def _decibels(a: Tensor, b: Tensor) -> float:
    return min(ranks.first(lambda: psnr(a, b)), _IDENTICAL)


def next_tolerance(tried: Mapping[float, float], target: float) -> float:
    """The tolerance that should reach `target`, given the PSNR of those that were `tried`."""
    nearest, *others = sorted(tried, key=lambda each: abs(tried[each] - target))
    slope = _SLOPES[1]
    if others:
        slope = (tried[others[0]] - tried[nearest]) / math.log(others[0] / nearest)
    change = (target - tried[nearest]) / min(max(slope, _SLOPES[0]), _SLOPES[2])
    return round(min(max(nearest * math.exp(min(max(change, -2), 2)), _LEAST), 1.0), 4)


def calibrate_subject(subject: Subject, config: Config, target: float | str) -> Calibration:
    check_request(len(subject.cases), target)
    (*fitted, check), recorder = subject.cases, _Recorder()
    with bar("Calibrating", BUDGET) as advance:
        make = _Maker(subject, config, advance)
        # So small a tolerance leaves every step dense, and each tries sparse attention on the side.
        recording = Variant(recorder=recorder)
        dense = [make(case, "dense", recording, tolerance=1e-9)[0] for case in fitted]
        planned = Variant(prior=(prior := recorder.prior()))
        every_key = {"keep": 1 - 1e-9, "dispatch": "sparse", "reuse": False, "selector": "pooled"}
        exact = _decibels(dense[0], make(fitted[0], "exact", Variant(), **every_key)[0])
        if isinstance(target, str):
            target = min(PRESETS[target][0], exact - PRESETS[target][1])
        if target >= exact:
            raise ValueError(
                f"{target:g} dB is out of reach: two exact runs of this model reach {exact:.1f}"
            )

        def reached(number: int, tolerance: float) -> float:
            video, _ = make(fitted[number], f"at {tolerance:g}", planned, tolerance=tolerance)
            return _decibels(dense[number], video)

        # Requests differ by a few decibels. Once that is known, one video tries a tolerance.
        first = [reached(number, _FIRST) for number in range(len(fitted))]
        tried, tolerance = {_FIRST: fmean(first)}, _FIRST
        while not 0 <= tried[tolerance] - target < _CLOSE:
            tolerance, number = next_tolerance(tried, target), len(tried) % len(fitted)
            if tolerance in tried or make.spent + 3 > BUDGET:  # this video, and two for the check
                break
            tried[tolerance] = reached(number, tolerance) - first[number] + fmean(first)

        reference, _ = make(check, "checking", Variant(), dispatch="dense", reuse=False)
        video, speedup = make(check, "checking", planned, tolerance=tolerance)
    return Calibration(tolerance, float(target), _decibels(reference, video), exact, speedup, prior)

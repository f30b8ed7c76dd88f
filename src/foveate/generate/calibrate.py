"""`foveate.calibrate`: measures what a model can spare, and finds the tolerance for a PSNR."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from foveate.generate.subjects import Decode, Subject, of_pipeline
from foveate.integrations.spec import ModelSpec
from foveate.policy.config import Config, changed
from foveate.progress import bar
from foveate.runtime.calibrating import BUDGET, search
from foveate.runtime.calibration import Calibration
from foveate.runtime.model import Variant
from foveate.runtime.report import RequestReport


def calibrate(
    pipeline: object,
    requests: Sequence[Mapping[str, Any] | str],
    target: float | str = "balanced",
    config: Config | str | os.PathLike[str] | None = None,
    *,
    decode: Decode | None = None,
    spec: ModelSpec | None = None,
    fast_decode: bool = False,
    **settings: object,
) -> Calibration:
    """Find the fastest plan whose videos reach a PSNR to the dense ones.

    Args:
        requests: two or three, of one schedule. The last one only checks the result.
        target: decibels, or "careful", "balanced" or "fast".

    The other arguments are those of `compare`. It takes the work of at most 8 dense videos.
    """
    subject = of_pipeline(pipeline, requests, decode, config, spec, fast_decode=fast_decode)
    return calibrate_subject(subject, changed(subject.config, **settings), target)


def calibrate_subject(subject: Subject, config: Config, target: float | str) -> Calibration:
    def make(number: int, config: Config, variant: Variant) -> tuple[Tensor, RequestReport | None]:
        with subject.accelerated(config, variant) as handle:
            video = subject.cases[number].video()
        return video, handle.report().request

    with bar("Calibrating", BUDGET) as advance:
        return search(make, len(subject.cases), config, target, advance)

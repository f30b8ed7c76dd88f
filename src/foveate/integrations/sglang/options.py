"""How a server or a request asks for Foveate, and where a request's report is kept."""

import os
from typing import Any

from foveate.policy.config import Config

OPTION = "foveate_tolerance"
"""The field of an HTTP request."""

VARIABLE = "FOVEATE_TOLERANCE"
"""The default for all requests. `sglang generate` reads its flags before it loads any plugin."""

REPORT = "foveate"
"""The field of an HTTP response."""

OFF = "off"


def checked_tolerance(name: str, given: object) -> float | str:
    """A preset, a number or "off". Variables and forms give a number as text."""
    if given == OFF:
        return OFF
    try:
        tolerance: Any = float(given) if isinstance(given, str) else given
    except ValueError:
        tolerance = given
    try:
        return Config(tolerance=tolerance).tolerance
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}; {OFF!r} turns Foveate off") from None


def config_of(batch: Any) -> Config | None:
    """The settings for one of SGLang's requests, or None if Foveate is off for it."""
    # A worker makes its warm-up requests itself, and they should compile the kernels.
    default = os.environ.get(VARIABLE) if batch.is_warmup else None
    tolerance = checked_tolerance(VARIABLE, batch.extra.get(OPTION) or default or OFF)
    return None if tolerance == OFF else Config(tolerance=tolerance)


def reports_of(metrics: Any) -> list[str]:
    """One for each denoising loop. SGLang sends a request's `metrics` back from its worker."""
    return vars(metrics).setdefault(REPORT, []) if metrics is not None else []

"""Finds the diffusers pipeline that is calling a transformer, by looking up the call stack.

A transformer is not told who calls it, and may serve pipelines that were built after `apply`. The
stack shows the pipeline however its loop is written, and nothing in diffusers has to be patched.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from diffusers import DiffusionPipeline, ModularPipeline
from tqdm import tqdm

_PIPELINES = DiffusionPipeline, ModularPipeline
_GUIDERS = "guider", "guider_2", "audio_guider"
_GUIDANCE_FLAGS = (
    "do_classifier_free_guidance",
    "do_true_cfg",
    "do_spatio_temporal_guidance",
    "do_modality_isolation_guidance",
)


class Caller(NamedTuple):
    """A running call of a pipeline.

    Attributes:
        variables: the local variables of that call. What is added to them lives as long as it does.
        progress_bars: those of the functions between that call and the transformer.
    """

    pipeline: Any
    variables: dict[str, Any]
    progress_bars: list[tqdm]

    def flag(self, name: str) -> bool | None:
        """Pipelines keep such a flag as a local variable or as a property."""
        value = self.variables.get(name, getattr(self.pipeline, name, None))
        return None if value is None else bool(value)

    @property
    def guiders(self) -> list[Any]:
        found = (getattr(self.pipeline, name, None) for name in _GUIDERS)
        return [guider for guider in found if guider is not None]

    @property
    def is_guided(self) -> bool:
        """Whether a step may have several CFG branches."""
        if guiders := self.guiders:
            return any(guider.num_conditions > 1 for guider in guiders)
        if flags := [flag for flag in map(self.flag, _GUIDANCE_FLAGS) if flag is not None]:
            return any(flags)
        if isinstance(scale := self.variables.get("guidance_scale"), (int, float)):
            return scale > 1
        # diffusers' own pipelines show it in one of those ways unless they never guide.
        return not type(self.pipeline).__module__.startswith("diffusers.")


def _frames() -> Iterator[FrameType]:
    """Those that may hold a denoising loop, the innermost first.

    Before Python 3.13, reading a frame's variables keeps them alive, so no others are read.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "__call__" or _has_progress_bar(frame):
            yield frame
        frame = frame.f_back


def _has_progress_bar(frame: FrameType) -> bool:
    return "progress_bar" in frame.f_code.co_names or "progress_bar" in frame.f_code.co_varnames


def find_caller() -> Caller | None:
    """The innermost call of a pipeline, or else a function that uses a pipeline's progress bar."""
    bars: list[tqdm] = []
    own_loop = None
    for frame in _frames():
        variables = frame.f_locals
        bars += [value for value in variables.values() if isinstance(value, tqdm)]
        if frame.f_code.co_name == "__call__" and isinstance(variables.get("self"), _PIPELINES):
            return Caller(variables["self"], variables, bars)
        if own_loop is None and _has_progress_bar(frame):
            pipelines = (value for value in variables.values() if isinstance(value, _PIPELINES))
            own_loop = next((Caller(each, variables, list(bars)) for each in pipelines), None)
    return own_loop

"""Times whole requests, from the prompt to the frames, for Wans of the published shapes.

The weights are random, so they give the policy nothing to go by. Its plans are forced to those that
it made for the rough test bed at the default tolerance.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import diffusers
import torch

from foveate.bench import fitting
from foveate.devices import best_device, synchronized_time
from foveate.integrations.apply import attach
from foveate.ops.dense import fastest_dense
from foveate.policy.config import Config
from foveate.policy.plans import Action, LayerPlan, StepPlan
from foveate.runtime.model import Variant

PLANS = {
    4: (0.3, 0.17, 0.15, 0),
    20: (0.3, 0.38, 0.3, 0.17, 0, 0.17, 0, 0.18, 0, 0, 0.17, 0, 0, 0.17, 0, 0, 0.19, 0, 0.2, 0),
}
"""For each step, the mean keep ratio of its layers, in which a dense layer or an anchor counts
as 1. It is 0 where the step is forecast."""

CASES = {
    "Wan 1.3B": (fitting.MODELS["Wan 2.1 1.3B"], (4,)),
    "Wan 14B": (fitting.Published({}, {}, {}, {}), (4, 20)),
}
"""A model, and the counts of steps."""

_REQUEST = {"prompt": "A dog runs on a beach.", "guidance_scale": 1.0, "max_sequence_length": 512}


class Seconds(NamedTuple):
    """`denoising` includes encoding the prompt, and `decoding` copying frames to the CPU."""

    denoising: float
    decoding: float

    @property
    def total(self) -> float:
        return self.denoising + self.decoding


class Row(NamedTuple):
    """`first` is Foveate's first request in this process, with `apply`, for the first row only."""

    steps: int
    diffusers: Seconds
    foveate: Seconds
    schedule: str
    first: Seconds | None


def _forced(keeps: Sequence[float], plan: StepPlan, computed_before: int) -> StepPlan:
    keep = [each for each in keeps if each][min(computed_before, sum(map(bool, keeps)) - 1)]
    layer = LayerPlan(Action.SPARSE, (keep,), error=0.0)
    return dataclasses.replace(plan, layers=(layer,) * len(plan.layers))


def _timed(pipeline: Any, steps: int, video: dict[str, int]) -> tuple[Seconds, float]:
    """A request's seconds, and those of its last step."""
    times = [synchronized_time()]

    def note_time(_: object, step: int, *__: object) -> dict[str, object]:
        if step >= steps - 2:
            times.append(synchronized_time())
        return {}

    with fastest_dense():
        pipeline(**_REQUEST, **video, num_inference_steps=steps, callback_on_step_end=note_time)
    return Seconds(times[-1] - times[0], synchronized_time() - times[-1]), times[-1] - times[-2]


def _with_foveate(pipeline: Any, steps: int, video: dict[str, int]) -> tuple[Seconds, str]:
    computed = frozenset(step for step, keep in enumerate(PLANS[steps]) if keep)
    variant = Variant(replan=functools.partial(_forced, PLANS[steps]), forced_steps=computed)
    start = synchronized_time()
    with attach(pipeline, Config(), variant=variant, vae=pipeline.vae) as handle:
        applying, (seconds, _) = synchronized_time() - start, _timed(pipeline, steps, video)
    request = handle.report().request
    assert request is not None
    return seconds._replace(denoising=seconds.denoising + applying), request.schedule


@torch.no_grad()
def measure(model: fitting.Published, counts: Sequence[int], with_first: bool) -> list[Row]:
    """All models stay on the GPU, and no block is compiled.

    Dense steps all take the same time. So diffusers runs the first count of steps, and its time for
    a larger count follows from that.
    """
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0)
    parts = *fitting.text_parts(model), fitting.random_vae(model), scheduler
    pipeline = diffusers.WanPipeline(*parts, fitting.random_transformer(model.transformer))
    pipeline.to(best_device()).set_progress_bar_config(disable=True)
    _timed(pipeline, 2, model.video | {"num_frames": 5})
    plain, step_seconds = _timed(pipeline, counts[0], model.video)
    rows: list[Row] = []
    for steps in counts:
        first = _with_foveate(pipeline, steps, model.video)[0] if with_first and not rows else None
        dense = plain._replace(denoising=plain.denoising + (steps - counts[0]) * step_seconds)
        rows.append(Row(steps, dense, *_with_foveate(pipeline, steps, model.video), first))
    return rows

"""Makes each denoising loop of a diffusers pipeline one request.

Pipelines hold a progress bar for just as long as they denoise, however that ends. It is their class
that is changed, so that every pipeline around a model counts, whenever it was built.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.modular_pipelines import LoopSequentialPipelineBlocks
from tqdm import tqdm

from foveate.integrations.spec import TIMESTEPS
from foveate.policy.noise import Schedule
from foveate.runtime.request import current_request, opened

_lock = threading.RLock()  # collecting a model may leave the context at any time
_users = 0


def schedule_of(scheduler: SchedulerMixin | None, steps: int | None) -> Schedule:
    timesteps = getattr(scheduler, "timesteps", None)
    if scheduler is None or not isinstance(timesteps, torch.Tensor) or timesteps.ndim != 1:
        return Schedule(steps)
    given = levels = timesteps.cpu().double() / TIMESTEPS
    sigmas = getattr(scheduler, "sigmas", None)
    sigmas = torch.as_tensor(() if sigmas is None else sigmas[: len(given)]).cpu().double()
    sigmas = 1 - sigmas if scheduler.config.get("invert_sigmas") else sigmas
    flows = "flow" in scheduler.config.get("prediction_type", "flow")
    if not flows and hasattr(scheduler, "alphas_cumprod"):
        # Diffusion mixes video and noise by other weights, whose ratio gives the level.
        kept = scheduler.alphas_cumprod.cpu().double()
        kept = kept[timesteps.cpu().long().clamp(0, len(kept) - 1)]
        levels = (1 - kept).sqrt() / (kept.sqrt() + (1 - kept).sqrt())
    elif len(sigmas) == len(given) > 0:
        levels = sigmas / (1 + sigmas) if sigmas.max() > 1.01 else sigmas
        # A model whose timesteps are on another scale has a spec that gives its level.
        given = given if (levels - given).abs().max() < 2 / TIMESTEPS else levels
    return Schedule(steps, tuple(levels.tolist()), tuple(given.tolist()))


def _is_guided(pipeline: object) -> bool:
    """True unless the pipeline shows that it runs one branch."""
    if (guider := getattr(pipeline, "guider", None)) is not None:
        return bool(guider.num_conditions > 1)
    return bool(getattr(pipeline, "do_classifier_free_guidance", True))


def _bracketing(stock: Callable[..., tqdm]) -> Callable[..., tqdm]:
    @functools.wraps(stock)
    def progress_bar(self: object, iterable: object = None, total: int | None = None) -> tqdm:
        bar = stock(self, iterable, total)
        if iterable is None:
            kind: type = type(bar)
            bar.__class__ = _with_request(kind)
            schedule = schedule_of(getattr(self, "scheduler", None), total or None)
            bar.request = opened(schedule._replace(guided=_is_guided(self)))
        return bar

    return progress_bar


def _scheduling(stock: Callable[..., object]) -> Callable[..., object]:
    """A modular pipeline's loop is given its scheduler only with each step."""

    @functools.wraps(stock)
    def loop_step(self: object, components: object, *args: object, **kwargs: object) -> object:
        request = current_request()
        if request.opened and not request.schedule.levels:
            scheduler = getattr(components, "scheduler", None)
            schedule = schedule_of(scheduler, request.schedule.steps)
            request.schedule = schedule._replace(guided=_is_guided(components))
        return stock(self, components, *args, **kwargs)

    return loop_step


_PATCHES = (
    (DiffusionPipeline, "progress_bar", _bracketing),
    (LoopSequentialPipelineBlocks, "progress_bar", _bracketing),
    (LoopSequentialPipelineBlocks, "loop_step", _scheduling),
)


@functools.cache
def _with_request(kind: type[tqdm]) -> type[tqdm]:
    class Bar(kind):  # type: ignore[valid-type,misc]
        def __enter__(self) -> tqdm:
            self.request.__enter__()
            return super().__enter__()

        def __exit__(self, *error: object) -> None:
            try:
                self.request.__exit__(*error)
            finally:
                super().__exit__(*error)

    return Bar


@contextmanager
def loops_as_requests() -> Iterator[None]:
    """A context that lasts as long as a model is attached. The last to leave restores diffusers."""
    global _users
    with _lock:
        if (_users := _users + 1) == 1:
            for owner, name, patch in _PATCHES:
                setattr(owner, name, patch(getattr(owner, name)))
    try:
        yield
    finally:
        with _lock:
            if not (_users := _users - 1):
                for owner, name, _ in _PATCHES:
                    setattr(owner, name, getattr(owner, name).__wrapped__)

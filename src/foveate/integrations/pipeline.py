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
from tqdm import tqdm

from foveate.integrations.specs import TIMESTEPS
from foveate.policy.noise import Schedule
from foveate.runtime.request import opened

_lock = threading.RLock()  # collecting a model may leave the context at any time
_users = 0


def schedule_of(scheduler: SchedulerMixin | None, steps: int | None) -> Schedule:
    timesteps = getattr(scheduler, "timesteps", None)
    if scheduler is None or not isinstance(timesteps, torch.Tensor) or timesteps.ndim != 1:
        return Schedule(steps)
    timesteps, config = timesteps.cpu().double(), scheduler.config
    levels = timesteps / TIMESTEPS
    if "flow" not in config.get("prediction_type", "flow"):
        # Diffusion mixes video and noise by other weights, whose ratio gives the level.
        kept = scheduler.alphas_cumprod.cpu()[timesteps.long().clamp(0, TIMESTEPS - 1)].double()
        levels = (1 - kept).sqrt() / (kept.sqrt() + (1 - kept).sqrt())
    elif len(sigmas := getattr(scheduler, "sigmas", ())) >= len(levels):
        exact = torch.as_tensor(sigmas[: len(levels)]).cpu().double()
        levels = exact if (exact - levels).abs().max() < 2 / TIMESTEPS else levels
    return Schedule(steps, tuple(levels.tolist()), tuple((timesteps / TIMESTEPS).tolist()))


def _bracketing(stock: Callable[..., tqdm]) -> Callable[..., tqdm]:
    @functools.wraps(stock)
    def progress_bar(self: object, iterable: object = None, total: int | None = None) -> tqdm:
        bar = stock(self, iterable, total)
        if iterable is None:
            kind: type = type(bar)
            bar.__class__ = _with_request(kind)
            bar.request = opened(schedule_of(getattr(self, "scheduler", None), total or None))
        return bar

    return progress_bar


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
            DiffusionPipeline.progress_bar = _bracketing(DiffusionPipeline.progress_bar)
    try:
        yield
    finally:
        with _lock:
            if not (_users := _users - 1):
                DiffusionPipeline.progress_bar = DiffusionPipeline.progress_bar.__wrapped__

"""Makes each call of a diffusers pipeline one request, and tells that request of its steps."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, SupportsIndex

from torch import nn

from foveate.integrations.callers import Caller, find_caller
from foveate.integrations.schedulers import schedule_of, sigmas_and_timesteps, step_index
from foveate.policy.sigmas import Schedule
from foveate.runtime.call import CallLabel, ModelCall
from foveate.runtime.generation import RequestState, current_request

_VARIABLE = "_foveate_pipeline_call"
_BOTH_BRANCHES = "cond_uncond"  # the name in `cache_context` of a call that may be batched

# These leave out their scheduler's last timestep.
_STOP_A_STEP_EARLY = {"LTXI2VLongMultiPromptPipeline"}


class PipelineCall:
    """One call of a pipeline. It may go through several schedules, as for the chunks of a video."""

    def __init__(self, request: RequestState) -> None:
        self.request = request
        self._timesteps: object = None
        self._sigmas: list[float] = []
        self._has_schedule, self._trusts_index = False, True
        self._index: int | None = None

    def begin_call(self, caller: Caller, call: ModelCall) -> bool:
        """Follow the scheduler to the step of a model call. False if it does not say which."""
        scheduler, request = getattr(caller.pipeline, "scheduler", None), self.request
        if not self._has_schedule or getattr(scheduler, "timesteps", None) is not self._timesteps:
            self._begin_schedule(caller, scheduler, call.timestep)
        index = step_index(scheduler)
        # A pipeline may step copies of its scheduler, whose own index then stands still.
        if index is not None and index == self._index and call.timestep != request.last_timestep:
            self._trusts_index = False
        if index is None or index >= len(self._sigmas) or not self._trusts_index:
            self._index = None
            return False
        if index != self._index:
            request.begin_step(self._sigmas[index])
        self._index, request.last_timestep = index, call.timestep
        return True

    def _begin_schedule(self, caller: Caller, scheduler: Any, timestep: float) -> None:
        self.end_schedule()
        schedule = schedule_of(
            scheduler, timestep, caller.is_guided, caller.variables.get("eta") or 0.0
        )
        self._timesteps, self._has_schedule = getattr(scheduler, "timesteps", None), True
        self._sigmas = sigmas_and_timesteps(scheduler)[0] if schedule.sigmas else []
        if type(caller.pipeline).__name__ in _STOP_A_STEP_EARLY and self._sigmas:
            self._sigmas.pop()
            schedule = schedule._replace(steps=len(set(self._sigmas)))
        self.request.schedule = schedule
        for bar in caller.progress_bars:
            vars(bar)["close"] = functools.partial(_closing, weakref.ref(bar), weakref.ref(self))

    def end_call(self) -> None:
        """After the last call of the last step, free the cache before the video is decoded."""
        request, sigmas = self.request, self._sigmas
        if self._index is not None:
            is_last = self._index == len(sigmas) - 1
        else:
            is_last = request.step_sigma in sigmas[-1:] and len(set(sigmas)) == len(sigmas)
        if is_last and request.is_step_complete:
            self.end_schedule()

    def end_schedule(self, failed: bool = False) -> None:
        self._has_schedule, self._trusts_index, self._index = False, True, None
        self.request.end_schedule(measure=not failed)


def _closing(bar: "weakref.ref[Any]", pipeline_call: "weakref.ref[PipelineCall]") -> None:
    """Stands in for one bar's `close`, which is called even if its loop fails or is interrupted."""
    try:
        if (running := pipeline_call()) is not None:
            running.end_schedule(failed=sys.exc_info()[0] is not None)
    finally:
        if (own := bar()) is not None:
            del vars(own)["close"]
            own.close()


def running_pipeline() -> tuple[PipelineCall, Caller] | None:
    """The pipeline call that this thread is in, unless a host tells its request of the steps.

    A `handle.request()` around the pipeline's call is used as its request, with its settings.
    """
    request = current_request()
    if (request is not None and request.host_says_steps) or (caller := find_caller()) is None:
        return None
    if _VARIABLE not in caller.variables:
        caller.variables[_VARIABLE] = PipelineCall(request or RequestState(Schedule()))
    return caller.variables[_VARIABLE], caller


def label_of(name: str | None, caller: Caller | None) -> CallLabel:
    """What is said of a call's CFG branch by its `name` in `cache_context`, or by a guider."""
    if name == _BOTH_BRANCHES:
        batched = None if caller is None else caller.flag("do_classifier_free_guidance")
        return CallLabel(name, branches=None if batched is None else 1 + batched)
    if caller is not None and caller.guiders:  # which makes one call for each branch
        numbers = tuple(guider.get_state()["count_prepared"] for guider in caller.guiders)
        return CallLabel(name or numbers, branches=1)
    # A name of the user's own may stand for a batch of branches.
    is_single = name is not None and name.startswith(("cond", "uncond")) and caller is not None
    return CallLabel(name, branches=1 if is_single else None)


class BranchNames:
    """Stands in for one model's `cache_context`, and notes the name that each thread gives it."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._by_thread = model, threading.local()

    @property
    def name(self) -> str | None:
        return getattr(self._by_thread, "name", None)

    @contextmanager
    def __call__(self, name: str, **kwargs: object) -> Iterator[None]:
        before, self._by_thread.name = self.name, name
        try:
            with self._stock(self._model, name, **kwargs):
                yield
        finally:
            self._by_thread.name = before

    @property
    def _stock(self) -> Callable[..., AbstractContextManager[None]]:
        return getattr(type(self._model), "cache_context")  # noqa: B009  nn.Module has none

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy of the model gets the plain method."""
        return functools.partial, (self._stock, self._model)

    @contextmanager
    def installed(self) -> Iterator[None]:
        if hasattr(type(self._model), "cache_context"):
            vars(self._model)["cache_context"] = self
        try:
            yield
        finally:
            if vars(self._model).get("cache_context") is self:
                del vars(self._model)["cache_context"]

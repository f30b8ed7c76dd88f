"""Infers from a call's tensors what its host has not said: the step, the window and the branches.

This is the fallback. It serves a bare `handle.request()`, and fills in what other hosts leave out.
"""

import torch
from torch import Tensor

from foveate.policy.sigmas import ROUNDED_TIMESTEP
from foveate.runtime.call import CallLabel, ModelCall
from foveate.runtime.generation import RequestState, current_request
from foveate.runtime.model import AttachedModel
from foveate.runtime.runner import PlannedCall, Runner
from foveate.runtime.window import Window

# Distances between latents, as shares of their size.
_UNRELATED = 0.75
_WITHIN_A_STEP = 0.1
_SAME_POSITIONS = 0.1  # the share that two CFG branches have in common, at the least

_NOTHING_SAID = CallLabel()


def plan_call(
    runner: Runner,
    call: ModelCall,
    request: RequestState | None = None,
    said: CallLabel = _NOTHING_SAID,
    step_is_known: bool = False,
) -> PlannedCall:
    """Plan any call of a model. The last three arguments are what its pipeline has shown."""
    if not runner.may_denoise(call):
        return runner.begin_pass(call)
    request = request or current_request() or runner.request_without_end(call)
    if request is None:
        return runner.begin_pass(call)
    label = said if request.label == _NOTHING_SAID else request.label
    if label.branches is None:
        label = label._replace(branches=_batched_branches(call) if request.schedule.guided else 1)
    elif (batch := len(call.latents[0])) % label.branches:
        raise ValueError(
            f"a batch of {batch} cannot hold the {label.branches} CFG branches that were named"
        )
    if not (step_is_known or request.host_says_steps):
        _infer_step(request, runner.model, call, label)
    if label.window is None:
        label = label._replace(window=_infer_window(request, runner.model, call, label))
    return runner.begin_step_call(request, call, label)


def _batched_branches(call: ModelCall) -> int:
    """CFG branches repeat the latents. Videos from one noise do so too, but only in one step."""
    latents = call.samples[0]
    counts = (count for count in (3, 2) if len(latents) % count == 0)
    return next((count for count in counts if not latents.reshape(count, -1).diff(dim=0).any()), 1)


def _own_latents(call: ModelCall, label: CallLabel) -> Tensor:
    return call.samples[0][: len(call.samples[0]) // (label.branches or 1)]


def _alike_windows(request: RequestState, model: AttachedModel, latents: Tensor) -> list[Window]:
    """Those of the model's pipeline that have latents of this shape."""
    own = (each for each in request.windows() if each.model.stats is model.stats)
    return [
        x for x in own if (x.latents.shape, x.latents.device) == (latents.shape, latents.device)
    ]


def _infer_window(
    request: RequestState, model: AttachedModel, call: ModelCall, label: CallLabel
) -> object:
    """The name of the window whose latents these are or have become, or else a new name."""
    latents, evaluation = _own_latents(call, label), request.now.evaluation
    windows = _alike_windows(request, model, latents)
    for window in (each for each in windows if each.called.evaluation == evaluation):
        branch = window.branch_of(call, label)
        if branch is not None and branch.called.evaluation == evaluation:
            continue
        if (branch is not None and len(windows) == 1) or _overlap(window.latents, latents):
            return window.name
    earlier = [each for each in windows if each.called.evaluation != evaluation]
    if len(earlier) == len(windows) == 1:
        return earlier[0].name
    if earlier := [x for x in earlier if x.model is not model or x.branches[0].takes(call, label)]:
        gaps = torch.stack([each.latents.dist(latents) for each in earlier]) / latents.norm()
        gap, nearest = min(zip(gaps.tolist(), range(len(earlier)), strict=True))
        if gap < _UNRELATED:
            return earlier[nearest].name
    return "inferred", next(request.window_names)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """The CFG branches of a window have the same latents, except perhaps in given frames."""
    equal = (first == second) | (first.isnan() & second.isnan())
    return float(equal.all(-1).float().mean()) >= _SAME_POSITIONS


def _infer_step(
    request: RequestState, model: AttachedModel, call: ModelCall, label: CallLabel
) -> None:
    """Begin a step if the timestep has changed, or if the sampler has moved on without that."""
    timestep, schedule, began = call.timestep, request.schedule, request.step_sigma
    falls = request.last_timestep is not None and timestep <= request.last_timestep
    present = schedule.sigmas.index(began) if falls and began in schedule.sigmas else -1
    gaps = [abs(each - timestep) for each in schedule.timesteps]
    later = [n for n in range(present + 1, len(gaps)) if gaps[n] < ROUNDED_TIMESTEP]
    if timestep == request.last_timestep and not _has_moved_on(request, model, call, label, later):
        return
    if later:  # an exact match, or else the next step, since rounding may give it any timestep
        sigma = schedule.sigmas[min(later, key=lambda n: (gaps[n] > 1e-6, n))]
    elif present >= 0 and gaps[present] < ROUNDED_TIMESTEP:
        sigma = schedule.sigmas[present]
    else:  # the schedule is not this sampler's
        sigma, request.schedule = timestep, schedule._replace(sigmas=(), timesteps=())
    request.begin_step(sigma)
    request.last_timestep = timestep


def _has_moved_on(
    request: RequestState, model: AttachedModel, call: ModelCall, label: CallLabel, later: list[int]
) -> bool:
    """Whether a branch is called again at one timestep, for latents that have hardly changed.

    Rounding gives neighbouring steps one timestep, and Heun's sampler asks twice at each. In a
    first step with no `later` one that near, such a call is taken for another window.
    """
    latents, evaluation = _own_latents(call, label), request.now.evaluation
    windows = _alike_windows(request, model, latents)
    if any(each.called.evaluation != evaluation for each in windows):
        return False
    for window in (each for each in windows if later or each.computed_steps):
        branch = window.branch_of(call, label)
        called = branch is not None and branch.called.evaluation == evaluation
        if called and window.latents.dist(latents) < _WITHIN_A_STEP * latents.norm():
            return True
    return False

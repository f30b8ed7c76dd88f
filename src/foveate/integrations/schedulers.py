"""What a diffusers scheduler says of a request: its sigmas, and whether it adds noise."""

import inspect
from typing import Any

import torch

from foveate.integrations.spec import TIMESTEPS
from foveate.policy.sigmas import ROUNDED_TIMESTEP, Schedule

# A scheduler whose `step` takes a generator adds noise, unless it is listed here. These do so only
# under the options that `_is_stochastic` reads.
_USUALLY_DETERMINISTIC = {
    "CogVideoXDDIMScheduler",
    "DDIMParallelScheduler",
    "DDIMScheduler",
    "DPMSolverMultistepInverseScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EDMDPMSolverMultistepScheduler",
    "EDMEulerScheduler",
    "EulerDiscreteScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler",
    "HeliosScheduler",
    "LTXEulerAncestralRFScheduler",
    "MiniMaxH3Scheduler",
}


def sigmas_and_timesteps(scheduler: Any) -> tuple[list[float], list[float]]:
    """For each of the scheduler's timesteps: its sigma, and itself over that of pure noise."""
    timesteps = getattr(scheduler, "timesteps", None)
    if not isinstance(timesteps, torch.Tensor) or timesteps.ndim != 1:
        return [], []
    given = sigmas = timesteps.cpu().double() / TIMESTEPS
    own = getattr(scheduler, "sigmas", None)
    own = torch.as_tensor(() if own is None else own[: len(given)]).cpu().double()
    own = 1 - own if scheduler.config.get("invert_sigmas") else own
    is_flow = "flow" in scheduler.config.get("prediction_type", "flow")
    if not is_flow and hasattr(scheduler, "alphas_cumprod"):
        # Diffusion mixes video and noise by other weights, whose ratio gives the share of noise.
        kept = scheduler.alphas_cumprod.cpu().double()
        kept = kept[timesteps.cpu().long().clamp(0, len(kept) - 1)]
        sigmas = (1 - kept).sqrt() / (kept.sqrt() + (1 - kept).sqrt())
    elif len(own) == len(given) > 0:
        sigmas = own / (1 + own) if own.max() > 1.01 else own
    return sigmas.clamp(0, 1).tolist(), given.tolist()


def schedule_of(scheduler: Any, timestep: float, guided: bool = True, eta: float = 0.0) -> Schedule:
    """`timestep` is the model's at the first step. By the pipeline's `eta`, DDIM adds noise."""
    sigmas, timesteps = sigmas_and_timesteps(scheduler)
    # A model whose timesteps are on another scale has a spec that gives its sigma.
    if sigmas and min(abs(each - timestep) for each in timesteps) >= ROUNDED_TIMESTEP:
        timesteps = sigmas
    # Schedulers of Heun's kind list a sigma twice, and some list a last 0.
    steps = {sigma: timestep for sigma, timestep in zip(sigmas, timesteps, strict=True) if sigma}
    if list(steps) != sorted(steps, reverse=True):
        steps = {}
    name = "the sampler" if scheduler is None else type(scheduler).__name__
    known = tuple(steps), tuple(steps.values())
    return Schedule(len(steps) or None, *known, guided, _is_stochastic(scheduler, eta), name)


def _is_stochastic(scheduler: Any, eta: float) -> bool | None:
    """None for a scheduler whose `step` is not diffusers' own."""
    owner = next((kind for kind in type(scheduler).__mro__ if "step" in vars(kind)), None)
    if owner is None or not owner.__module__.startswith("diffusers."):
        return None
    name, config = owner.__name__, scheduler.config
    if name not in _USUALLY_DETERMINISTIC:
        return "generator" in inspect.signature(vars(owner)["step"]).parameters or "SDE" in name
    by_eta = eta if name.startswith("DDIM") else config.get("eta", 0) * config.get("s_noise", 1)
    by_algorithm = config.get("algorithm_type", "").startswith("sde")
    return bool(by_eta or by_algorithm or config.get("stochastic_sampling"))


def step_index(scheduler: Any) -> int | None:
    """The index in `scheduler.timesteps` of the step that it will take next, if it keeps one."""
    index = getattr(scheduler, "step_index", None)
    return getattr(scheduler, "begin_index", None) if index is None else index

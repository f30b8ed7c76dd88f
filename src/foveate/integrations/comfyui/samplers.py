"""What a request must know of ComfyUI's sampler and of its sigmas."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from foveate.policy.reasons import Reason

# ComfyUI has no flag for these facts. Of a sampler that is not listed, the request sees from the
# latents whether it adds noise.
_DETERMINISTIC = {
    *("euler", "heun", "exp_heun_2_x0", "dpm_2", "lms", "dpmpp_2m", "ipndm", "ipndm_v", "deis"),
    *("res_multistep", "gradient_estimation", "unipc", "unipc_bh2"),
}
_STOCHASTIC = {"ddpm", "lcm", "er_sde", "sa_solver", "sa_solver_pece"}  # these have no `eta`
# They choose sigmas of their own, go back to higher ones, or denoise by chunks.
_IRREGULAR = {"dpm_fast", "dpm_adaptive", "heunpp2", "ar_video"}
# As `Schedule.last_computed`, for the solvers that extrapolate from three or more predictions.
# These counts gave Euler's error on two small trained models, at 20 steps.
_LAST_COMPUTED = {"lms": 9, "ipndm_v": 9, "ipndm": 5, "deis": 5}


class Sampler(NamedTuple):
    """`stochastic` is None if that is not known. With an `obstacle` there are no steps to plan."""

    name: str
    stochastic: bool | None
    obstacle: Reason | None
    last_computed: int


def describe_sampler(sampler: Any) -> Sampler:
    function = getattr(sampler, "sampler_function", sampler.sample)
    name = getattr(function, "__name__", "sample").removeprefix("sample_").removesuffix("_function")
    name = type(sampler).__name__ if name == "sample" else name
    options = {n: each.default for n, each in inspect.signature(function).parameters.items()}
    options |= getattr(sampler, "extra_options", {})
    adds_noise = any(
        isinstance(amount := options.get(option), (int, float)) and amount > 0
        for option in ("eta", "s_churn")
    )
    stochastic = False if name in _DETERMINISTIC else None
    obstacle = Reason.IRREGULAR_SAMPLER if name in _IRREGULAR else None
    stochastic = True if adds_noise or name in _STOCHASTIC else stochastic
    return Sampler(name, stochastic, obstacle, _LAST_COMPUTED.get(name, 1))


class SigmaScale:
    """Converts a model's sigmas to a request's, which run from 1 to 0 as a flow model's do."""

    def __init__(self, model_sampling: Any) -> None:
        table = model_sampling.sigmas.double().cpu().numpy()
        self._is_flow = bool(table.max() < 1.001)
        self._table = np.sort(table / self.divisor(table))

    def divisor(self, sigma: Any) -> Any:
        """What both a sigma and its latents are divided by."""
        return 1.0 if self._is_flow else 1 + sigma

    def converted(self, sigma: float) -> float:
        return min(max(sigma / self.divisor(sigma), 0.0), 1.0)

    def whole_schedule(self, sigmas: Tensor) -> tuple[int, list[float]] | None:
        """How many such steps lead to `sigmas`, and those with the steps that are left after them.

        Two samplers may share a schedule, and neither is told of the other's part. Schedules are
        spread about evenly over the model's table of sigmas, so that is continued both ways. The
        result is None if the sigmas ever rise, as in an inversion.
        """
        own = [self.converted(each) for each in sigmas.tolist()]
        if sorted(own, reverse=True) != own or not own[0]:
            return None
        first, last = np.searchsorted(self._table, [own[0], own[-1]]).tolist()
        stride = max(1, round((first - last) / (len(own) - 1)))
        later = self._table[[*range(last - stride, stride // 2, -stride)]].tolist()
        return round(max(0, len(self._table) - 1 - first) / stride), [*own, *later]

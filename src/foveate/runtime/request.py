"""The step API: how a host tells Foveate what a step is. `Handle.request` opens a `Request`."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import SupportsFloat, TypeVar, cast

from torch import Tensor
from torch.utils._pytree import tree_leaves

from foveate.ops.attention import check_flag
from foveate.policy.config import Config
from foveate.policy.sigmas import Schedule
from foveate.runtime.call import CallLabel
from foveate.runtime.generation import RequestState
from foveate.runtime.model import AttachedModel
from foveate.runtime.predictions import PredictionKind
from foveate.runtime.report import RequestReport
from foveate.runtime.stats import Stats

REQUEST_SETTINGS = (
    *("tolerance", "keep", "mass", "tail", "dispatch", "reuse"),
    *("cache_gib", "offload_gib", "backend"),
)
"""The settings that one request may have of its own."""

_Sigma = TypeVar("_Sigma", bound=SupportsFloat)
_Latents = TypeVar("_Latents")
_Prediction = TypeVar("_Prediction")


class Request:
    """One generation. Use `step`, or else `begin_step` and `branch` around your own model calls."""

    def __init__(
        self, state: RequestState, config: Config, models: Sequence[AttachedModel], stats: Stats
    ) -> None:
        self._state, self._config, self._models, self._stats = state, config, models, stats
        self._is_open = True

    def step(
        self,
        sigma: _Sigma,
        latents: _Latents,
        predict: Callable[[_Sigma, _Latents], _Prediction],
        *,
        conditions: object = None,
    ) -> _Prediction:
        """Return `predict(sigma, latents)`, or a forecast of it without calling `predict`.

        Args:
            sigma: of this prediction. A sampler such as Heun's asks for several in one step.
            latents: a tensor, or a list of them for a video and its audio.
            predict: makes the whole guided prediction, by any number of model calls.
            conditions: any value that changes when `predict` does, such as the name of the prompt
                or of the model in use. Nothing from before such a change is used after it.
        """
        streams = tree_leaves(latents)
        if not (streams and all(isinstance(x, Tensor) and x.is_floating_point() for x in streams)):
            raise TypeError(
                f"latents must be a tensor of floats or a list of them, not {latents!r:.60}"
            )
        if not callable(predict):
            raise TypeError(
                f"predict must be a function of sigma and the latents, not {predict!r:.60}"
            )
        self.begin_step(sigma)
        self._stats.note_request(self._state.stats)
        prediction = self._state.predict(
            self._models, self._config, streams, lambda: predict(sigma, latents), conditions
        )
        return cast(_Prediction, prediction)

    def begin_step(self, sigma: SupportsFloat) -> None:
        """Say that the next model calls are at `sigma`. Each of them is computed or forecast.

        Call it before every prediction. One that does not reach the next of the request's `sigmas`
        belongs to the present step, and one at a higher sigma begins another video.
        """
        self._check_open()
        self._state.host_says_steps = True
        self._state.begin_step(_checked_sigma("sigma", sigma))

    @contextmanager
    def branch(self, name: Hashable, *, window: Hashable = None) -> Iterator[None]:
        """A context that names the CFG branch of the model calls in it.

        Args:
            name: such as "cond". For a batch of several branches, give a tuple of their names.
            window: tells apart the parts of a video that are denoised by separate calls.
        """
        self._check_open()
        label = CallLabel(name, window, len(name) if isinstance(name, tuple) else 1)
        if not label.branches:
            raise ValueError("a batch needs the name of at least one branch")
        hash(label)  # which says so if a list is given
        before, self._state.label = self._state.label, label
        try:
            yield
        finally:
            self._state.label = before

    def report(self) -> RequestReport:
        """What this request has done so far. The last step's error counts once it has ended."""
        self._stats.catch_up()
        return self._state.stats.report()

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("this request has ended; open another with handle.request(...)")


@contextmanager
def opened(request: Request) -> Iterator[Request]:
    """A context that ends the request and frees its state on leaving, however that happens."""
    failed = True
    try:
        yield request
        failed = False
    finally:
        request._is_open = False
        request._state.end_schedule(measure=not failed)


def _checked_sigma(name: str, sigma: SupportsFloat) -> float:
    value = float(sigma.max() if isinstance(sigma, Tensor) else sigma)
    if not (math.isfinite(value) and 0 <= value <= 1):
        raise ValueError(f"{name} must lie in [0, 1]; for x + s * noise, give s / (1 + s)")
    return value


def checked_schedule(
    steps: int | None,
    sigmas: Iterable[SupportsFloat] | None,
    guided: bool,
    stochastic: bool | None,
    sampler: str | None,
) -> Schedule:
    """From the arguments of `Handle.request`."""
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps must be a positive integer, not {steps!r}")
    check_flag("guided", guided)
    if stochastic is not None:
        check_flag("stochastic", stochastic)
    given = [] if sigmas is None else [_checked_sigma("sigmas", each) for each in sigmas]
    if sigmas is not None and (not any(given) or sorted(given, reverse=True) != given):
        raise ValueError("sigmas must have the sigma of each step, the highest first")
    # Schedulers list a last 0, where no step begins, and those of Heun's kind list sigmas twice.
    own = tuple(dict.fromkeys(filter(None, given)))
    name = "the sampler" if sampler is None else str(sampler)
    return Schedule(steps or len(own) or None, own, own, guided, stochastic, name)


def checked_prediction(prediction: str) -> PredictionKind:
    if prediction not in list(PredictionKind):
        kinds = ", ".join(PredictionKind)
        raise ValueError(f"prediction must be one of {kinds}, not {prediction!r}")
    return PredictionKind(prediction)


def check_settings(settings: Mapping[str, object]) -> None:
    for name in settings:
        if name not in REQUEST_SETTINGS:
            raise TypeError(
                f"a request has no setting {name!r}; its own are {', '.join(REQUEST_SETTINGS)} and "
                "calibration, and foveate.apply takes the others"
            )

"""Sigmas: which are still to come, and how much an error at each one matters.

Here sigma is the share of noise in the latents: 1 is pure noise, and 0 is the video.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveate.policy import fitted
from foveate.policy.reasons import Reason
from foveate.policy.shapes import Array

ROUNDED_TIMESTEP = 0.004
"""How far a timestep that was rounded to a whole number or to bfloat16 may be from its sigma."""

_FARTHEST = 128  # steps that are planned ahead


def distance(sigmas: Array) -> Array:
    """How far these sigmas are from the end: the logarithm of how much the signal will still grow.

    An error in the latents grows with the signal, so one in the model's output counts by the
    distance over which the sampler follows it.
    """
    return np.log((1 + fitted.FAINTEST) / (1 + fitted.FAINTEST - sigmas.clip(0, 1)))


def weight(sigmas: Array) -> Array:
    """What that counts for beside an error at sigma 0.92. Early errors also move the layout."""
    return (np.exp(distance(sigmas)) / 10) ** fitted.EARLY


class Schedule(NamedTuple):
    """What the host has said of a request's steps. It may be nothing.

    Attributes:
        steps: how many the sampler takes. It stops early if there are more `sigmas` than that.
        sigmas: one for each step, falling.
        timesteps: what the model is given at each step, over the timestep of pure noise.
        guided: there may be several CFG branches.
        stochastic: whether the sampler adds noise, or None if that is not known.
        sampler: its name, for the report.
        obstacle: any other reason why the host cannot take forecasts.
        steps_before: how many an earlier sampler has taken, from pure noise to the first sigma.
        last_computed: how many steps at its end must be computed. A solver of high order gives its
            last predictions large weights of changing sign, which magnify a forecast's error.
    """

    steps: int | None = None
    sigmas: tuple[float, ...] = ()
    timesteps: tuple[float, ...] = ()
    guided: bool = True
    stochastic: bool | None = None
    sampler: str = "the sampler"
    obstacle: Reason | None = None
    steps_before: int = 0
    last_computed: int = 1

    @property
    def forecast_obstacle(self) -> Reason | None:
        return self.obstacle or (Reason.STOCHASTIC_SAMPLER if self.stochastic else None)

    @property
    def final_sigma(self) -> float:
        """Where the last step ends."""
        return self.sigmas[self.steps] if self.steps and self.steps < len(self.sigmas) else 0.0

    def snapped(self, sigma: float) -> float:
        """The schedule's own sigma, if `sigma` is only a rounded form of it."""
        nearest, *others = sorted(self.sigmas, key=lambda each: abs(each - sigma)) or [sigma]
        spacing = abs(others[0] - nearest) if others else 1.0
        return nearest if abs(nearest - sigma) <= min(ROUNDED_TIMESTEP, spacing / 4) else sigma

    def begins_step(self, sigma: float, previous: float) -> bool:
        """Whether a call at `sigma` lies beyond the step that began at `previous`."""
        if not self.sigmas:
            return sigma < previous
        return any(sigma <= each < previous for each in self.sigmas)

    def ahead(self, seen: Sequence[float]) -> tuple[float, ...]:
        """The sigmas from the present step to the video, given those `seen`, this step's last."""
        now = seen[-1]
        if self.sigmas:
            return now, *[each for each in self.sigmas if each < now][:_FARTHEST]
        left = None if self.steps is None else self.steps - len(seen) + 1
        if len(seen) < 2 or now <= 0:
            return tuple(np.linspace(now, 0, min(max(left or 20, 1), _FARTHEST), False).tolist())
        return _continued(now, seen[-2] - now, left)


def _continued(now: float, width: float, left: int | None) -> tuple[float, ...]:
    """Steps that go on from one of `width`, and grow or shrink evenly to end after `left`."""
    if left is None or not 0 < left <= _FARTHEST:
        count = min(max(1, round(now / width)), _FARTHEST)
        return tuple((now - width * np.arange(count)).tolist())
    widths = width * np.geomspace(0.5, 2, 512)[:, None] ** np.arange(1, left + 1)
    best = widths[np.abs(widths.sum(1) - now).argmin()]
    return tuple((now - (best.cumsum() - best) * now / best.sum()).tolist())

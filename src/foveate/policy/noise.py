"""Noise levels: which are still to come, and how much an error at each one matters.

A level is the share of noise in the latents: 1 is pure noise, and 0 is the video.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foveate.policy.plans import Array

_FAINTEST = 0.02
"""The signal that the coarsest structure of a video has at pure noise, in effect."""

_EARLY = 0.6  # fitted on small trained models
_FARTHEST = 128  # steps that are planned ahead


def distance(levels: Array) -> Array:
    """How far these levels are from the end: the logarithm of how much the signal will still grow.

    An error in the latents grows with the signal, so one in the model's output counts by the
    distance over which the sampler follows it.
    """
    return np.log((1 + _FAINTEST) / (1 + _FAINTEST - levels.clip(0, 1)))


def weight(levels: Array) -> Array:
    """What that counts for beside one at a level of 0.92. Early errors also move the layout."""
    return (np.exp(distance(levels)) / 10) ** _EARLY


class Schedule(NamedTuple):
    """What a request was told of its steps. It may be nothing.

    Attributes:
        levels: the noise level of each step.
        timesteps: what the model is given at each, over the timestep of pure noise.
        guided: there may be several guidance branches.
    """

    steps: int | None = None
    levels: tuple[float, ...] = ()
    timesteps: tuple[float, ...] = ()
    guided: bool = True

    def ahead(self, seen: Sequence[float]) -> tuple[float, ...]:
        """The levels from the present step on, given the timesteps `seen` so far, this one last."""
        now = seen[-1]
        if self.levels:
            nearest = int(np.abs(np.array(self.timesteps) - now).argmin())
            # Timesteps are often rounded to whole numbers. Further off, the schedule is not ours.
            if abs(self.timesteps[nearest] - now) < 0.004:
                later = sorted({x for x in self.levels if x < self.levels[nearest]}, reverse=True)
                return self.levels[nearest], *later[:_FARTHEST]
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

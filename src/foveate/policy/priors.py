"""What a calibration has measured of each step, layer and head, and whether it holds here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from foveate.policy.estimate import Accuracy
from foveate.policy.shapes import Array

_SAME_SIGMA = 0.02


class Digest(NamedTuple):
    """What tells one model's weights from another's.

    Attributes:
        parts: the count of its weights, and its LoRAs with their strengths.
        values: a digest of their values. It is None if they are quantised, sharded or on a disk.
        older: another one, which calibrations of earlier releases hold.
    """

    parts: str = ""
    values: str | None = None
    older: str | None = None


class PriorStep(NamedTuple):
    """One step's measurements. The arrays are as in `LayerHistory`."""

    sigma: float
    stretch: float
    head_mse: Array
    cfg_gain: Array
    shared_cfg_gain: Array
    int8_mse: Array


@dataclass(frozen=True)
class Prior:
    """The measurements of a pipeline's transformers, which all have one shape.

    Attributes:
        steps: by falling sigma.
        sigmas: of all steps of the schedule.
        calls: of the model in a step.
        weights: a digest of each transformer's.
        accuracy: None if its videos hardly erred, or if its file has none.
    """

    steps: tuple[PriorStep, ...]
    sigmas: tuple[float, ...]
    calls: int
    weights: tuple[str, ...]
    accuracy: Accuracy | None = None

    def at(self, sigma: float) -> PriorStep:
        """The last step that was measured by this sigma."""
        return [self.steps[0], *(step for step in self.steps if step.sigma > sigma - 1e-3)][-1]

    def doubt(self, digest: Digest, sigmas: Sequence[float]) -> str | None:
        """Why it may not hold for a model with this digest, which has these steps to go."""
        if digest.values is None:
            return "the weights cannot be compared"
        if not {digest.values, digest.older} & set(self.weights):
            return "the weights or LoRAs are others"
        own = np.array(self.sigmas[-len(sigmas) :])
        if len(own) != len(sigmas) or np.abs(own - sigmas).max() > _SAME_SIGMA:
            return "the schedule is another"
        return None

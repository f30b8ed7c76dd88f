"""The stored predictions of one CFG branch, or of a whole guided step, and their forecasts."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from foveate.cache.outputs import Output, blended
from foveate.ops.reference import wide
from foveate.policy.forecasts import OUTPUTS, Forecasts
from foveate.policy.generation import ForecastPlan
from foveate.runtime.samples import sample_of


class PredictionKind(StrEnum):
    """What a prediction is, for latents that are `(1 - sigma) * denoised + sigma * noise`."""

    VELOCITY = "velocity"
    NOISE = "noise"
    DENOISED = "denoised"


class Evaluation(NamedTuple):
    """The input for which a prediction is wanted: `latents` has the video, and then any audio.

    Only velocities are stored and forecast, since they change least from step to step.
    """

    kind: PredictionKind
    latents: Sequence[Tensor]
    sigma: float
    channel_axis: int = 1

    @property
    def has_velocity(self) -> bool:
        """Denoised latents say nothing of it at sigma 0, nor does the noise at sigma 1."""
        singular = {PredictionKind.DENOISED: 0.0, PredictionKind.NOISE: 1.0}
        return self.sigma != singular.get(self.kind)

    def _pairs(self, output: Output) -> list[tuple[Tensor, Tensor]]:
        shapes = [[list(x.shape) for x in each] for each in (output.tensors, self.latents)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"a prediction of the kind {self.kind.value!r} must have the shape of the latents, "
                f"{shapes[1]}, and this one has {shapes[0]}"
            )
        return [(wide(y), wide(x)) for y, x in zip(output.tensors, self.latents, strict=True)]

    def to_velocity(self, output: Output) -> Output:
        if self.kind == PredictionKind.VELOCITY:
            return output
        rest = -self.sigma if self.kind == PredictionKind.DENOISED else 1 - self.sigma
        return output._replace(tensors=[(y - x) / rest for y, x in self._pairs(output)])

    def from_velocity(self, output: Output) -> Output:
        if self.kind == PredictionKind.VELOCITY:
            return output
        rest = -self.sigma if self.kind == PredictionKind.DENOISED else 1 - self.sigma
        return output._replace(tensors=[x + rest * v for v, x in self._pairs(output)])

    def samples(self, output: Output) -> list[Tensor]:
        return [sample_of(x, self.channel_axis) for x in output.tensors]


class Predictions:
    """Samples have one tensor for each stream: the video, and then any audio.

    Attributes:
        samples: of the last computed velocities, oldest first.
        answer: a sample of the velocity that the sampler was given in the last step.
        only_tensors: false once the model has returned anything that cannot be forecast.
    """

    def __init__(self) -> None:
        self.samples: list[list[Tensor]] = []
        self.answer: list[Tensor] = []
        self.only_tensors = True
        self._stored: list[Output] = []

    def free(self) -> None:
        self._stored.clear()

    def note_sample(self, returned: object, at: Evaluation) -> None:
        """Keep only a sample, for a branch whose guided prediction is forecast as a whole."""
        output = Output.of(returned)
        self.samples = [] if output is None else [at.samples(output)]

    def computed(
        self, returned: object, at: Evaluation, plan: ForecastPlan, keeps: bool, repeats: bool
    ) -> object:
        """What the sampler gets for a prediction that the model has `returned`.

        Args:
            keeps: later steps may be forecast from it.
            repeats: it is not the step's first evaluation, which alone is stored.
        """
        output = Output.of(returned)
        self.only_tensors &= output is not None
        if output is None or (repeats and not (plan.correction and at.has_velocity)):
            return returned
        velocity = at.to_velocity(output)
        if repeats:
            corrected = blended([*self._stored, velocity], [*plan.correction, 1.0])
            return at.from_velocity(corrected).packed()
        self.answer = at.samples(velocity)
        self.samples = [*self.samples[1 - OUTPUTS :], self.answer]
        if keeps:
            own = velocity.copy() if velocity is output else velocity
            self._stored = [*self._stored[1 - OUTPUTS :], own]
        if not plan.correction:
            return returned
        return self._blend(np.eye(OUTPUTS)[-1] + plan.correction, at, repeats)

    def forecast(
        self, at: Evaluation, plan: ForecastPlan, forecasts: Forecasts, repeats: bool
    ) -> object:
        weights = forecasts.extrapolation(at.sigma) + (plan.correction or 0.0)
        return self._blend(weights, at, repeats)

    def _blend(self, weights: np.ndarray, at: Evaluation, repeats: bool) -> object:
        velocity = blended(self._stored, weights.tolist())
        if not repeats:
            self.answer = at.samples(velocity)
        return at.from_velocity(velocity).packed()

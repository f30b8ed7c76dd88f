"""The forecasts and the error budget of one set of latents, across the steps of a request."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveate.policy import generation, sampler
from foveate.policy.config import Config
from foveate.policy.estimate import Stage
from foveate.policy.generation import Evidence, ForecastPlan, History, StepInfo
from foveate.policy.reasons import Reason
from foveate.policy.setup import Rules
from foveate.policy.shapes import Array
from foveate.runtime.motion import Motion
from foveate.runtime.predictions import Evaluation, Predictions
from foveate.runtime.samples import common_part, mean_products
from foveate.runtime.window import Window

PoolErrors = Callable[[tuple[float, float]], tuple[float, float]]
"""From this rank's predicted and measured error of attention, to those of all ranks."""

_NUMBERS = itertools.count()


class _Attention(NamedTuple):
    """The weights of a step's CFG branches, and its predicted and measured error if it has any."""

    guidance: Array
    errors: tuple[float, float] | None


class Trajectory:
    """It forecasts each CFG branch of its one window, or else the host's whole `guided` prediction.

    Attributes:
        obstacle: why no step may be forecast.
        latents: samples of the first step's, for the video and then any audio.
        step: the present one, and `forecast` its plan.
        earlier_steps: how many it has had before.
        denoised: a sample of what the last measured or forecast step makes of the video, if any.
    """

    def __init__(
        self,
        config: Config,
        rules: Rules,
        obstacle: Reason | None,
        step: StepInfo,
        latents: Sequence[Tensor],
        guided: Predictions | None = None,
    ) -> None:
        self.config, self.rules, self.obstacle, self.guided = config, rules, obstacle, guided
        self.number, self.step, self.history = next(_NUMBERS), step, History(step.sigma)
        self.windows: list[Window] = []
        self.earlier_steps, self._latents_sigma = 0, step.sigma
        self.denoised: Tensor | None = None
        self.forecast: ForecastPlan
        self._motions = [Motion(each) for each in latents]
        self._followed_steps = 0
        self._pooled: _Attention | None = None

    @property
    def is_smooth(self) -> bool:
        return all(each.fit is not None and each.fit.smooth for each in self._motions)

    def _predictions(self) -> list[tuple[Predictions, int]]:
        """Those that are forecast, each with the count of CFG branches in its batch."""
        if self.guided is not None:
            return [(self.guided, 1)]
        return [(each.predictions, each.role.branches) for each in self.windows[0].branches]

    def plan_step(self) -> None:
        pure = all(each.only_tensors for each, _ in self._predictions())
        if self.guided is None:
            pure = pure and all(branch.is_pure for branch in self.windows[0].branches)
        evidence = Evidence(self.earlier_steps, self._followed_steps, pure)
        obstacle = self.obstacle or generation.forecast_obstacle(self.rules, self.step, evidence)
        setup = self.windows[0].setup if self.windows else None
        self.forecast, self.history = generation.plan_forecast(
            self.config, self.rules, setup, self.history, self.step, obstacle
        )

    def advance(self, step: StepInfo, latents: Sequence[Tensor], rounding: float) -> None:
        """Go on to `step`, whose `latents` the sampler has rounded to this relative precision."""
        if self.obstacle is None or not all(each.setup.has_fixed_plan for each in self.windows):
            self._observe(latents, self.step.sigma - step.sigma, rounding)
            self._latents_sigma = step.sigma
        self.finish_step()
        self.step, self.earlier_steps = step, self.earlier_steps + 1

    def check_repeat(self, sigma: float, latents: Tensor) -> None:
        """See a sample of the latents of a step's later prediction. They may be another tile's."""
        if self.obstacle is None and self.forecast.computes:
            first = self._motions[0].latents
            change = float(first.dist(latents) / first.norm())
            if not sampler.is_within_step(change, self.step.sigma - sigma):
                self.obstacle = Reason.IRREGULAR_SAMPLER

    def _answers(self, stream: int) -> list[Tensor]:
        """A sample of the velocity that the sampler last got for each CFG branch, or none."""
        predictions = self._predictions()
        if not all(stream < len(each.answer) for each, _ in predictions):
            return []
        return [x for each, count in predictions for x in each.answer[stream].chunk(count)]

    def _observe(self, latents: Sequence[Tensor], width: float, rounding: float) -> None:
        for stream, (motion, now) in enumerate(zip(self._motions, latents, strict=True)):
            answers = self._answers(stream)
            motion.observe(now, answers, width, rounding, self.step.schedule.stochastic)
        # A stream that is given, as audio may be, stands still whatever is predicted for it.
        moving = [each for each in self._motions if not each.is_still] or self._motions[:1]
        followed = all(each.follows for each in moving)
        self._followed_steps = self._followed_steps + 1 if followed else 0

    def _measure_attention(self) -> _Attention:
        guidances = [self._guidance(each) for each in self.windows]
        errors = [x.finish_step(self.step, g) for x, g in zip(self.windows, guidances, strict=True)]
        guidance = next(iter(guidances), sampler.unguided(1))
        if not (measured := [each for each in errors if each is not None]):
            return _Attention(guidance, None)
        predicted, found = map(max, zip(*measured, strict=True))
        return _Attention(guidance, (predicted, found))

    def pool_attention(self, pool: PoolErrors) -> None:
        """Measure the present step's attention now, and take the errors that the ranks agree on."""
        own = self._measure_attention()
        errors = pool(own.errors or (0.0, 0.0))
        self._pooled = own._replace(errors=errors if any(errors) else own.errors)

    def finish_step(self) -> None:
        """Give the policy what the present step has measured, if it was computed."""
        if not self.forecast.computes:
            self.denoised = self._denoised()
            return
        (guidance, errors), self._pooled = self._pooled or self._measure_attention(), None
        if errors or self.obstacle is None:
            predicted, found = errors or (0.0, 0.0)
            self.history = generation.learn(self.history, self._miss(), guidance, predicted, found)
            self.denoised = self._denoised()

    def _denoised(self) -> Tensor:
        motion, velocities = self._motions[0], self._answers(0)
        if not velocities or (parts := common_part([motion.latents, *velocities])) is None:
            return motion.latents
        weights = motion.guidance(len(velocities)).tolist()
        guided = sum(weight * x for weight, x in zip(weights, parts[1:], strict=False))
        return parts[0] - self._latents_sigma * guided

    def stage(self) -> Stage | None:
        """Its part of the final error, as far as that has been measured."""
        if self.denoised is None:
            return None
        # Of a batch, the largest errors were measured, so the largest video stands beside them.
        size = float(self.denoised.square().flatten(1).mean(1).max())
        setup = self.windows[0].setup if self.windows else None
        accuracy = setup.prior.accuracy if setup and setup.prior and setup.trusts_prior else None
        tokens = self.windows[0].branches[0].workload.shape.tokens if self.windows else None
        return generation.stage_of(self.history, tokens, size, accuracy)

    def _guidance(self, window: Window) -> Array:
        """The weight of each CFG branch of a window, in the prediction that the sampler takes."""
        branches = sum(branch.role.branches for branch in window.branches)
        if self.guided is None:
            found: Array | None = self._motions[0].guidance(branches)
        else:
            found = self._fit_guidance(window, self.guided) if branches > 1 else None
            if found is None:  # as for a window or an area, which the prediction only contains
                found = sampler.normalised(np.array([x for b in window.branches for x in b.scales]))
        # A branch that has only just appeared is in no fit.
        return found if found is not None and len(found) == branches else sampler.unguided(branches)

    def _fit_guidance(self, window: Window, guided: Predictions) -> Array | None:
        if not (guided.samples and all(each.predictions.samples for each in window.branches)):
            return None
        outputs = [
            x for b in window.branches for x in b.predictions.samples[-1][0].chunk(b.role.branches)
        ]
        rows = [guided.samples[-1][0], window.latents, *outputs]
        if len({x.shape[:-1] for x in rows}) > 1 or (parts := common_part(rows)) is None:
            return None
        return sampler.guidance_of(mean_products(torch.stack(parts)).cpu().numpy())

    def _miss(self) -> float:
        """The mean square by which the last prediction's forecast missed, in the worst stream."""
        weights, predictions = self.history.forecasts.miss_weights, self._predictions()
        complete = all(len(each.samples) == len(weights) for each, _ in predictions)
        if not (weights and complete and self.obstacle is None and self._followed_steps >= 2):
            return math.nan
        branches, squares = sum(count for _, count in predictions), []
        for stream in range(min(len(each.samples[-1]) for each, _ in predictions)):
            samples = [
                x
                for step in range(len(weights))
                for each, count in predictions
                for x in each.samples[step][stream].chunk(count)
            ]
            motion = self._motions[stream if stream < len(self._motions) else 0]
            if len({x.shape for x in samples}) > 1:
                return math.nan
            factors = torch.from_numpy(np.outer(weights, motion.guidance(branches)).ravel())
            stacked = torch.stack(samples, -1).double()
            miss = (stacked * factors.to(stacked.device)).sum(-1)
            own = stream < len(self._motions)
            squares.append(motion.worst_mean_square(miss) if own else miss.square().mean())
        return float(torch.stack(squares).max())

    def answer(
        self, predictions: Predictions, returned: object, at: Evaluation, repeats: bool
    ) -> object:
        """What the sampler gets. `returned` is the model's prediction, if the step is computed."""
        if self.forecast.computes:
            # An obstacle that appears in a step still lets that step make its correction.
            obstacle = self.obstacle or self.step.schedule.forecast_obstacle
            keeps = obstacle is None or bool(self.forecast.correction)
            return predictions.computed(returned, at, self.forecast, keeps, repeats)
        return predictions.forecast(at, self.forecast, self.history.forecasts, repeats)

    def free(self) -> None:
        for window in self.windows:
            window.free()
        if self.guided is not None:
            self.guided.free()

"""The state of one request. It alone owns the plans, which it asks the policy for at each step."""

import itertools
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.policy import setup as policy
from foveate.policy.config import Config, changed
from foveate.policy.generation import StepInfo
from foveate.policy.priors import Prior
from foveate.policy.reasons import Reason
from foveate.policy.setup import Host, Setup
from foveate.policy.sigmas import Schedule
from foveate.runtime.call import CallLabel, ModelCall, copied, same
from foveate.runtime.context import ForwardContext
from foveate.runtime.model import AttachedModel, facts_of
from foveate.runtime.predictions import Evaluation, PredictionKind, Predictions
from foveate.runtime.report import LEFT_OUT
from foveate.runtime.samples import sample_of
from foveate.runtime.stats import RequestStats, StepStats, dense_time
from foveate.runtime.trajectory import PoolErrors, Trajectory
from foveate.runtime.window import Branch, Moment, Window, size_of
from foveate.runtime.workload import Workload

_MOST_WINDOWS = 64
_SAME_SIGMA = 1e-6  # a host may compute one sigma in two ways


class StepCall(NamedTuple):
    """A model call in a step. Without a `context`, the model need not run.

    Attributes:
        repeats: its branch has been called in this step before.
        partner: the branch that a second team of ranks runs, while the first runs this one.
    """

    trajectory: Trajectory
    window: Window
    branch: Branch
    at: Evaluation
    repeats: bool
    context: ForwardContext | None = None
    partner: Branch | None = None


class _GuidedInputs(NamedTuple):
    """What must stay the same for a whole guided prediction to be forecast."""

    shapes: object
    conditions: object
    weights: object


class RequestState:
    """Only a request that `has_end` may keep results from step to step, since it will free them.

    Attributes:
        settings: those that it has in place of the handle's, and `prior` its own calibration.
        host_says_steps: the host calls `begin_step`, so steps need not be inferred.
        label: what the host has said of the calls that it is making now.
        now: the present step and evaluation, and `sigma` the latter's.
        last_timestep: the model's at the last call, for inferring steps.
        pool_errors: for a host whose ranks each run a request on their share of attention. It is
            called once in each computed prediction, so that all of them forecast the same steps.
    """

    def __init__(
        self,
        schedule: Schedule,
        has_end: bool = True,
        prediction: PredictionKind = PredictionKind.VELOCITY,
        settings: Mapping[str, object] | None = None,
        prior: Prior | None = None,
    ) -> None:
        self.schedule, self.has_end, self.prediction = schedule, has_end, prediction
        self.settings, self.prior, self.stats = settings or {}, prior, RequestStats()
        self.host_says_steps, self.label = False, CallLabel()
        self.now, self.sigma = Moment(), 1.0
        self.last_timestep: float | None = None
        self.pool_errors: PoolErrors | None = None
        self.window_names = itertools.count()
        self._step_sigmas: list[float] = []
        self._restarts, self._counted_step = 0, -1
        self._by_window: dict[Hashable, Trajectory] = {}
        self._guided: Trajectory | None = None
        self._guided_inputs: _GuidedInputs | None = None
        self._guided_step, self._predicting = -1, False

    def config_for(self, config: Config) -> Config:
        return changed(config, **self.settings) if self.settings else config

    @property
    def step_sigma(self) -> float | None:
        """Where the present step began, or None before the first."""
        return self._step_sigmas[-1] if self._step_sigmas else None

    @property
    def trajectories(self) -> list[Trajectory]:
        return [*self._by_window.values(), *filter(None, [self._guided])]

    def windows(self) -> list[Window]:
        """Those to which a model call could belong now."""
        own = [self._guided] if self._predicting else self._by_window.values()
        return [window for each in own if each is not None for window in each.windows]

    @property
    def is_step_complete(self) -> bool:
        """Whether every call of the step before has been made in this evaluation too."""
        branches = (branch for window in self.windows() for branch in window.branches)
        known = any(each.earlier_steps for each in self.trajectories)
        return known and all(branch.called == self.now for branch in branches)

    # Steps

    def begin_step(self, sigma: float) -> None:
        """The next calls are for a prediction at `sigma`, in a new step or in the present one."""
        began = self.step_sigma
        sigma = (
            began if began and abs(sigma - began) < _SAME_SIGMA else self.schedule.snapped(sigma)
        )
        if began is not None and sigma > began:  # another video, or a restart
            self.end_schedule()
            began = None
        new_step = began is None or self.schedule.begins_step(sigma, began)
        self.now, self.sigma = Moment(self.now.step + new_step, self.now.evaluation + 1), sigma
        if new_step:
            self._step_sigmas.append(sigma)
            for name, each in list(self._by_window.items()):
                if each.windows[0].called.step < self.now.step - 1:
                    self._end(name)

    def _step_info(self) -> StepInfo:
        sigmas = self.schedule.ahead(self._step_sigmas)
        return StepInfo(len(self._step_sigmas) - 1, sigmas, self.schedule)

    @property
    def step_stats(self) -> StepStats:
        """Of the present step, which counts once something is predicted in it."""
        if self._counted_step != self.now.step:
            self._counted_step = self.now.step
            self.stats.steps.append(StepStats())
        self.stats.ended = time.perf_counter()
        return self.stats.steps[-1]

    def end_schedule(self, measure: bool = True) -> None:
        """Free all that is stored. Unless something has failed, `measure` the last step first."""
        try:
            for each in self.trajectories if measure else ():
                self._finish(each)
        finally:
            for each in self.trajectories:
                each.free()
            self._by_window, self._guided, self._step_sigmas = {}, None, []
            self._restarts, self.last_timestep = self._restarts + 1, None

    def _end(self, name: Hashable) -> None:
        self._finish(trajectory := self._by_window.pop(name))
        trajectory.free()

    def _finish(self, trajectory: Trajectory) -> None:
        trajectory.finish_step()
        self._note_error(trajectory)
        for window in trajectory.windows[:1]:
            if (show := window.model.variant.on_denoised) and trajectory.denoised is not None:
                show(trajectory.denoised)
        self.stats.ended = time.perf_counter()

    def _note_error(self, trajectory: Trajectory) -> None:
        if (stage := trajectory.stage()) is not None:
            video = self._restarts, None if trajectory.guided else trajectory.windows[0].name
            self.stats.errors.setdefault(video, {})[trajectory.number] = stage

    def _advance(
        self, trajectory: Trajectory, samples: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        """Take a trajectory to the present step, and plan that."""
        first_step = [each for each in trajectory.windows if each.computed_steps == 0]
        last_step = self.now.step - 1
        ran = trajectory.guided is None or any(
            each.called.step == last_step for each in trajectory.windows
        )
        computed = trajectory.forecast.computes and ran
        trajectory.advance(self._step_info(), samples, torch.finfo(dtype).eps / 2)
        self._note_error(trajectory)
        for window in list(trajectory.windows) if computed else ():
            if trajectory.guided is not None and window.called.step < last_step:
                trajectory.windows.remove(window)
                window.free()
            elif window in first_step:
                self._give_cache(window)
        trajectory.plan_step()

    def _give_cache(self, window: Window) -> None:
        """Fit one to the window's calls, and note for the report what it will be."""
        setup, stats = window.setup, self.stats
        obstacle = setup.cache_obstacle
        if obstacle is None and (setup.may_share_as_trained or not setup.has_fixed_plan):
            windows = (each for trajectory in self.trajectories for each in trajectory.windows)
            obstacle = window.give_cache(x.setup.storage for x in windows if x is not window)
            stats.cache = str(window.setup.storage)
        stats.unshared, stats.uncached = policy.unused_storage(window.setup, window.calls, obstacle)

    # A whole guided prediction

    def predict(
        self,
        models: Sequence[AttachedModel],
        config: Config,
        latents: Sequence[Tensor],
        run: Callable[[], object],
        conditions: object,
    ) -> object:
        """The result of `run`, which calls some of the `models`, or else a forecast of it."""
        if self._predicting:
            raise RuntimeError("request.step was called inside the function that it was given")
        at, repeats = Evaluation(self.prediction, latents, self.sigma), False
        weights = [model.info.fingerprint() for model in models]
        inputs = _GuidedInputs([(x.shape, x.device) for x in latents], conditions, weights)
        if not at.has_velocity and self._guided_step != self.now.step:
            raise ValueError(
                f"prediction={self.prediction.value!r} cannot begin a step at sigma {self.sigma:g}"
            )
        if self._guided is None or not same(self._guided_inputs, inputs):
            self._begin_guided(models, self.config_for(config), latents)
            self._guided_inputs = _GuidedInputs(inputs.shapes, copied(conditions), weights)
        elif not (repeats := self._guided_step == self.now.step):
            self._advance(self._guided, [sample_of(x) for x in latents], latents[0].dtype)
        else:
            self._guided.check_repeat(self.sigma, sample_of(latents[0]))
        trajectory, stats, returned = self._guided, self.step_stats, None
        assert trajectory is not None and trajectory.guided is not None
        self._guided_step, self.stats.facts["sampler"] = self.now.step, self.schedule.sampler
        if trajectory.forecast.computes:
            stats.computed, self._predicting = trajectory.forecast.reason, True
            try:
                returned = run()
            finally:
                self._predicting = False
            if not any(each.called == self.now for each in trajectory.windows):
                self._count_left_out(trajectory.windows)
        else:
            for window in trajectory.windows:
                for branch in window.branches:
                    self._count_forecast(window, branch.workload)
        if not trajectory.windows:  # its cost is not known, and every prediction counts alike
            stats.time, stats.dense_time = stats.time + (returned is not None), stats.dense_time + 1
        answer = trajectory.answer(trajectory.guided, returned, at, repeats)
        if self.pool_errors and trajectory.forecast.computes:
            trajectory.pool_attention(self.pool_errors)
        return answer

    def _begin_guided(
        self, models: Sequence[AttachedModel], config: Config, latents: Sequence[Tensor]
    ) -> None:
        if self._guided is not None:
            self._finish(self._guided)
            self._guided.free()
        obstacle = policy.reuse_setting_obstacle(config) or policy.storing_obstacle(
            self.has_end, torch.is_grad_enabled(), other_cache=False
        )
        obstacle = obstacle or self.schedule.forecast_obstacle
        rules = models[0].variant.rules if models else policy.Rules()
        samples = [sample_of(x) for x in latents]
        self._guided = Trajectory(
            config, rules, obstacle, self._step_info(), samples, Predictions()
        )
        self._guided.plan_step()

    # One model call

    def begin_call(
        self, model: AttachedModel, call: ModelCall, label: CallLabel, work: Workload
    ) -> StepCall:
        """Plan a call, whose `label` has a window and a count of branches."""
        model.stats.note_request(self.stats)
        self.stats.facts |= facts_of(self.config_for(model.config), call, work)
        self.stats.facts["sampler"] = self.schedule.sampler
        self.stats.costs = None if work.timings is None else str(work.timings)
        if call.other_cache:
            self.stats.cache = f"none, and no forecasts, since {call.other_cache} is on"
        if self._predicting and self._guided is not None:
            trajectory, kind = self._guided, PredictionKind.VELOCITY  # only samples are kept
            window, branch = self._enter_guided(trajectory, model, call, label, work)
        else:
            (trajectory, branch), kind = self._enter(model, call, label, work), self.prediction
            window = trajectory.windows[0]
        at = Evaluation(kind, call.latents, self.sigma, call.channel_axis)
        repeats, branch.called = branch.called.step == self.now.step, self.now
        planned, stats = StepCall(trajectory, window, branch, at, repeats), self.step_stats
        if window.setup.reuses or trajectory.guided:
            stats.reusing.update(model.shape.names)
        if not (trajectory.forecast.computes or window.is_broken):
            self._count_forecast(window, work)
            return planned
        stats.computed = trajectory.forecast.reason or Reason.INPUTS_CHANGED
        if branch.ready is not None:
            return planned
        if trajectory.forecast.computes:
            window.plan_step(
                trajectory.step, trajectory.forecast, trajectory.is_smooth, trajectory.earlier_steps
            )
        leads = window.splits_calls and window.computed_steps and branch is window.branches[0]
        partner = window.partner() if leads else None
        context = window.context_for(call, work, branch, partner, repeats, trajectory.earlier_steps)
        return planned._replace(context=context, partner=partner)

    def _count_forecast(self, window: Window, work: Workload) -> None:
        window.model.stats.add_forecast(window.model.shape.names)
        self.step_stats.dense_time += work.shape.layers * dense_time(work)
        self.step_stats.reusing.update(window.model.shape.names)

    def _count_left_out(self, windows: Sequence[Window]) -> None:
        """Another tool has answered a prediction without calling the model."""
        for window in windows:
            for name in window.model.shape.names * len(window.branches):
                window.model.stats.add_left_out(name)
                self.step_stats.marks.setdefault(name, LEFT_OUT)

    def _enter(
        self, model: AttachedModel, call: ModelCall, label: CallLabel, work: Workload
    ) -> tuple[Trajectory, Branch]:
        """The trajectory and the branch of a call that is forecast on its own."""
        # A window has one of a pipeline's transformers at a time.
        name, size = (id(model.stats), label.window), size_of(call, label, work)
        samples = [x[: len(x) // (label.branches or 1)] for x in call.samples]
        if (trajectory := self._by_window.get(name)) is not None:
            window = trajectory.windows[0]
            if window.model is model and window.size == size:
                if window.called.step == self.now.step:
                    return trajectory, window.enter(call, label, work, self.now)
                if window.continues_with(call, label):
                    self._advance(trajectory, samples, call.latents[0].dtype)
                    return trajectory, window.enter(call, label, work, self.now)
            self._end(name)
        for other, each in list(self._by_window.items()):
            replaced = (
                each.windows[0].model.stats is model.stats and each.windows[0].model is not model
            )
            if replaced or len(self._by_window) >= _MOST_WINDOWS:
                self._end(other)
        step = self._step_info()
        window = Window(model, label.window, size, self._setup(model, call, work, step), step.sigma)
        setup, branch = window.setup, window.enter(call, label, work, self.now)
        trajectory = Trajectory(setup.config, setup.rules, setup.reuse_obstacle, step, samples)
        trajectory.windows.append(window)
        self._by_window[name] = trajectory
        self._trust_prior(window)
        trajectory.plan_step()
        return trajectory, branch

    def _enter_guided(
        self,
        trajectory: Trajectory,
        model: AttachedModel,
        call: ModelCall,
        label: CallLabel,
        work: Workload,
    ) -> tuple[Window, Branch]:
        """The window and the branch of a call inside a guided prediction."""
        if call.other_cache:
            trajectory.obstacle = trajectory.obstacle or Reason.OTHER_CACHE
        size = size_of(call, label, work)
        alike = [each for each in trajectory.windows if (each.model, each.size) == (model, size)]
        for window in (each for each in alike if each.name == label.window):
            if window.called.step == self.now.step or window.continues_with(call, label):
                return window, window.enter(call, label, work, self.now)
            trajectory.windows.remove(window)
            window.free()
        step = trajectory.step
        window = Window(model, label.window, size, self._setup(model, call, work, step), step.sigma)
        trajectory.windows.append(window)
        branch = window.enter(call, label, work, self.now)
        measured = (x for x in alike if x.computed_steps and x.name != label.window)
        if (neighbour := next(measured, None)) is not None:
            window.take_over(neighbour)  # as windows that move with every step must
        else:
            self._trust_prior(window)
        return window, branch

    def _trust_prior(self, window: Window) -> None:
        """A calibration knows the calls of a step, so the first step can already have a cache."""
        if window.setup.trusts_prior and window.setup.prior is not None:
            window.expect_calls(window.setup.prior.calls)
            self._give_cache(window)

    def _setup(
        self, model: AttachedModel, call: ModelCall, work: Workload, step: StepInfo
    ) -> Setup:
        host = Host(
            in_request=self.has_end,
            gradients=torch.is_grad_enabled(),
            other_cache=call.other_cache is not None,
            nodes=0 if model.group is None else len(set(model.group.nodes)),
            guided=self.schedule.guided,
            selects_single_keys=work.device.backend.selects_single_keys,
        )
        config, variant, learnt = (
            self.config_for(model.config),
            model.variant,
            model.learner.for_generation,
        )
        setup = policy.decide_setup(config, variant.rules, work.shape, work.costs, learnt, host)
        setup = setup._replace(
            records=variant.recorder is not None, forced_steps=variant.forced_steps
        )
        if (prior := self.prior or variant.prior) is None:
            return setup
        model.check_prior(prior)
        if doubt := prior.doubt(model.info.digest(), step.sigmas):
            self.stats.calibration = f"measured again and its PSNR not promised, since {doubt}"
            warnings.warn(f"Foveate's calibration is {self.stats.calibration}", stacklevel=2)
        self.stats.calibration = self.stats.calibration or "followed"
        return setup._replace(prior=prior, trusts_prior=doubt is None)

    def finish_call(self, planned: StepCall, call: ModelCall, output: object) -> object:
        """What a call returns, given the model's `output` if it has run."""
        trajectory, window, branch, at, repeats, *_ = planned
        if branch.ready is not None:
            output, branch.ready = branch.ready, None
        if window.is_broken:
            return output
        if output is not None:
            # As they are now, so that a model which writes to them never meets its branch again.
            branch.conditions = copied(call.conditions)
        if trajectory.guided is None:
            return trajectory.answer(branch.predictions, output, at, repeats)
        if not repeats:
            branch.predictions.note_sample(output, at)
        return output

    def give_up_cache(self, planned: StepCall) -> bool:
        """Free the caches when memory has run out, and say whether to make the call again."""
        windows = (window for each in self.trajectories for window in each.windows)
        cached = [each for each in windows if any(each.setup.storage.used)]
        if planned.window.model.group is not None or planned.window not in cached:
            return False
        for window in cached:
            window.go_without_cache()
        planned.branch.called = Moment(self.now.step - (not planned.repeats))
        self.stats.cache = "dropped, since memory ran out; the video may differ"
        self.stats.uncached = Reason.OUT_OF_MEMORY
        return True


_CURRENT: ContextVar[RequestState | None] = ContextVar("foveate_request", default=None)


def current_request() -> RequestState | None:
    return _CURRENT.get()


@contextmanager
def activated(request: RequestState) -> Iterator[None]:
    """A context in which this thread's model calls belong to `request`."""
    token = _CURRENT.set(request)
    try:
        yield
    finally:
        _CURRENT.reset(token)

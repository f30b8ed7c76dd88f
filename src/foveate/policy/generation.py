"""The policy of generation: one budget of error, spent where it saves the most time.

Errors are counted as they reach the final latents, where their squares add up. `tolerance` sets
the budget, and with it a *price*: the squared error that the time of a whole dense video is worth.
Every choice minimises time plus error at that price. A request that has spent more than its share
of the budget so far lowers the price.

A step is planned in two parts. `plan_forecast` decides whether the model runs, and for a step that
is computed `plan_attention` decides what its layers do.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from foveate.policy import attention, fitted, training
from foveate.policy.config import Config, error_budget
from foveate.policy.estimate import Accuracy, Spent, Stage, sensitivity_of, step_weight
from foveate.policy.forecasts import OUTPUTS, Forecasts
from foveate.policy.layer_history import LayerHistory
from foveate.policy.plans import StepPlan
from foveate.policy.reasons import Reason
from foveate.policy.setup import CallRole, Rules, Setup
from foveate.policy.shapes import Array
from foveate.policy.sigmas import Schedule, distance, weight
from foveate.policy.storage import Storage

_LARGEST_SLOWDOWN = 0.005  # that probes may cause in a request that saves nothing


class StepInfo(NamedTuple):
    """A denoising step, as the host knows it.

    Attributes:
        earlier: how many steps came before it in its schedule.
        sigmas: its own, and those of all later steps, whichever sampler will take them.
    """

    earlier: int
    sigmas: tuple[float, ...]
    schedule: Schedule

    @property
    def sigma(self) -> float:
        return self.sigmas[0]

    @property
    def steps(self) -> int:
        """From noise to the video."""
        return self.schedule.steps_before + self.earlier + len(self.sigmas)

    @property
    def own_sigmas(self) -> tuple[float, ...]:
        """Those of the steps that this sampler will take."""
        return self.sigma, *(x for x in self.sigmas[1:] if x > self.schedule.final_sigma)


class Evidence(NamedTuple):
    """What has been seen of a video's steps.

    Attributes:
        earlier_steps: how many it has had with the same model and conditions.
        followed_steps: for how many in a row its latents have followed the predictions.
        is_pure: the model only reads its arguments, and returns only tensors.
    """

    earlier_steps: int
    followed_steps: int
    is_pure: bool


@dataclass(frozen=True)
class History:
    """What the policy knows of one video's forecasts and of its budget.

    Attributes:
        start: the sigma of its first step.
        predicted: the error that was expected of the steps that have been measured.
        spent: what they were measured to have.
        roughness: each sigma at which that was measured, and what it would be without CFG.
    """

    start: float
    forecasts: Forecasts = field(default_factory=Forecasts)
    predicted: Spent = field(default_factory=Spent)
    spent: Spent = field(default_factory=Spent)
    roughness: tuple[tuple[float, float], ...] = ()


class ForecastPlan(NamedTuple):
    """Whether a step is computed, and what the sampler is given.

    Attributes:
        reason: why the step is computed, or None if it is forecast.
        correction: weights on the stored outputs, whose sum is added to each prediction of the
            step to make up for earlier forecasts. It is empty if there is nothing to make up for.
        computed_sigmas: those of the computed steps from this one on.
        spans: for each of those, the `sigmas.distance` over which its output acts.
        price: the squared error that it is worth to save the time of one dense step.
    """

    reason: Reason | None
    correction: tuple[float, ...]
    computed_sigmas: Array
    spans: Array
    price: float

    @property
    def computes(self) -> bool:
        return self.reason is not None


def forecast_obstacle(rules: Rules, step: StepInfo, evidence: Evidence) -> Reason | None:
    """Why the steps from this one on cannot be forecast, whatever the tolerance."""
    if not rules.forecasts:
        return Reason.DISABLED_BY_RULES
    if step.schedule.forecast_obstacle:
        return step.schedule.forecast_obstacle
    if not evidence.is_pure:
        return Reason.MUTABLE_ARGUMENT
    if evidence.followed_steps >= 2:
        return None
    if evidence.earlier_steps >= 2:
        return Reason.LATENTS_DO_NOT_FOLLOW
    return Reason.TOO_FEW_STEPS if step.earlier < OUTPUTS else Reason.INPUTS_CHANGED


def _price(config: Config, history: History, step: StepInfo) -> float:
    """The squared error that it is worth to save the time of one dense step."""
    tolerance = error_budget(config)
    start, now = distance(np.array([history.start, step.sigma]))
    # Half of the budget is there from the start, since early errors weigh most.
    allowed = tolerance**2 * (1 - now / max(start, 1e-9) / 2)
    overrun = max(1.0, history.spent.budget_used() / allowed)
    return fitted.PRICE * (tolerance / 0.14) ** fitted.PRICE_POWER / overrun**2 / step.steps


def _spans(sigmas: Array, final_sigma: float, computed: list[int], skipped_before: float) -> Array:
    """The distance over which each computed output acts."""
    positions = distance(sigmas[computed])
    own = positions - distance(np.append(sigmas, final_sigma)[np.array(computed) + 1])
    # Each shares the forecast steps on either side with its neighbour.
    gaps = -np.diff(positions, append=distance(np.array(final_sigma))) - own
    return own + (gaps + np.append(skipped_before, gaps[:-1])) / 2


def plan_forecast(
    config: Config,
    rules: Rules,
    setup: Setup | None,
    history: History,
    step: StepInfo,
    obstacle: Reason | None,
) -> tuple[ForecastPlan, History]:
    """The plan for a step, and the history with that plan in it.

    `setup` is None if the model's attention is not known. With an `obstacle` the step is computed.
    """
    sigmas, final_sigma = np.array(step.own_sigmas), step.schedule.final_sigma
    price = step_price = _price(config, history, step)
    if setup is not None and setup.sparse_obstacle is None:  # a computed step saves time too
        step_price = price * (setup.costs.other + fitted.USUAL_ATTENTION) / (setup.costs.other + 1)
    forecasts = history.forecasts
    computed, free = [*range(len(sigmas))], len(sigmas) + 1 - step.schedule.last_computed
    may_skip_last = final_sigma == 0 and step.schedule.last_computed == 1 and rules.last_step
    if obstacle is None and free > 0:
        computed[:free] = forecasts.steps_to_compute(sigmas[:free], step_price, may_skip_last)
    if setup is not None and setup.forced_steps is not None and obstacle is None:
        computed = [n for n in range(len(sigmas)) if step.earlier + n in setup.forced_steps]

    reason, spans = None, np.zeros(0)
    if 0 in computed:
        reason = obstacle or _why_computed(forecasts, free)
        forecasts = forecasts.after_computing(step.sigma, rules.corrections and not obstacle)
        spans = _spans(sigmas, final_sigma, computed, forecasts.skipped_distance)
    next_sigma = (*step.own_sigmas, final_sigma)[1]
    next_computed = next((float(sigmas[index]) for index in computed if index), final_sigma)
    forecasts, correction = forecasts.after_step(step.sigma, next_sigma, next_computed)
    plan = ForecastPlan(reason, correction, sigmas[computed], spans, price)
    return plan, replace(history, forecasts=forecasts)


def _why_computed(forecasts: Forecasts, steps_left: int) -> Reason:
    if steps_left <= 1 or len(forecasts.computed) < OUTPUTS:
        return Reason.TOO_FEW_STEPS
    return Reason.NOT_FINITE if forecasts.roughness is None else Reason.TOO_INACCURATE


def spare_time(setup: Setup, step: StepInfo, forecast_steps: int, saved: float) -> float:
    """What probes may take of a mean layer, and leave the request hardly slower than a dense one.

    `saved` is the sum of `time_saved` over its computed steps.
    """
    if setup.records or setup.config.dispatch == "sparse":
        return math.inf
    steps = step.earlier + len(step.own_sigmas)
    return saved + (forecast_steps + _LARGEST_SLOWDOWN * steps) * (setup.costs.other + 1)


def time_saved(setup: Setup, ran: StepPlan) -> float:
    """By a step's mean layer, as `Costs` counts time. Probes alone make it negative."""
    return setup.costs.dense - float(np.mean([setup.costs.of_plan(each) for each in ran.layers]))


def plan_attention(
    setup: Setup,
    history: LayerHistory,
    forecast: ForecastPlan,
    earlier_steps: int,
    calls: Sequence[CallRole],
    smooth: bool,
    spare_time: float = math.inf,
) -> StepPlan:
    """The layers of a computed step. The last four arguments are as in `attention.Outlook`."""
    if setup.has_fixed_plan:
        plan = training.plan_pass(setup.config, setup.costs, setup.learnt, setup.heads)
        has_cfg = sum(call.branches for call in calls) > 1
        return _sharing(plan, setup.storage) if has_cfg and setup.may_share_as_trained else plan
    sigmas, layer_time = forecast.computed_sigmas, setup.costs.other + 1
    gains = fitted.ATTENTION_GAIN * fitted.REPAIRED**setup.repairs * np.sqrt(weight(sigmas))
    prices = gains**2 * forecast.spans * fitted.CORRELATED * layer_time / forecast.price
    if not setup.rules.weighting:
        prices = np.full(len(sigmas), layer_time / forecast.price)  # about the mean over a request
    outlook = attention.Outlook(
        distance(sigmas), prices, earlier_steps, tuple(calls), smooth, spare_time
    )
    # A model that was trained in one token order keeps it, and by content the heads choose theirs.
    order_known = setup.trusts_prior or setup.probe_before_first_step
    order_known = order_known or setup.by_content or any(setup.learnt.budgets)
    return StepPlan(
        attention.plan_layers(setup, history, outlook),
        history.stretch,
        measures=True,
        by_content=setup.by_content,
        repairs=setup.repairs,
        tries_token_orders=earlier_steps == 0 and not order_known,
        error_weight=step_weight(float(sigmas[0]), float(forecast.spans[0]), setup.repairs),
        spare_time=spare_time * history.layers,
        storage=setup.storage,
    )


def _sharing(plan: StepPlan, storage: Storage) -> StepPlan:
    """A trained model's `plan`, in which CFG branches take their leader's selection.

    That attention counts as the model's own, so its layers have no error to measure.
    """
    layers = (
        replace(layer, error=None, shares_selection=index < storage.selection_layers)
        for index, layer in enumerate(plan.layers)
    )
    return replace(plan, layers=tuple(layers), measures=True, storage=storage)


def attention_error(plan: StepPlan, errors: Array, stream_gains: Array) -> float:
    """What the layers' relative `errors` in one step do to the final latents."""
    transfers = np.array([layer.transfer_error for layer in plan.layers])
    return plan.error_weight * float(np.mean(stream_gains * (errors**2 + transfers**2))) ** 0.5


def learn(
    history: History, miss: float, guidance: Array, predicted: float, measured: float
) -> History:
    """The history with what a computed step showed.

    Args:
        miss: the mean square by which a forecast of its prediction would have missed, or NaN.
        guidance: the weights of the CFG branches in that prediction.
        predicted, measured: its `attention_error`.
    """
    before, forecasts = history.forecasts, history.forecasts.with_miss(miss)
    roughness = history.roughness
    if (found := forecasts.roughness_over_long_gaps()) is not None:
        by_cfg = max(1.0, float(np.linalg.norm(guidance))) ** fitted.GUIDED_ROUGHNESS
        roughness += ((forecasts.computed[-1], found / by_cfg),)
    return History(
        history.start,
        forecasts,
        history.predicted.plus(before.error(), predicted),
        history.spent.plus(forecasts.error(), measured),
        roughness,
    )


def stage_of(history: History, tokens: int | None, size: float, accuracy: Accuracy | None) -> Stage:
    """The errors if a video of so many `tokens` were to end here. The rest is as in `Stage`."""
    sensitivity = accuracy.sensitivity if accuracy else sensitivity_of(history.roughness, tokens)
    unchecked = history.forecasts.unchecked_error()
    of_last = fitted.LAST_FORECAST_GAIN * history.forecasts.error_of_last()
    predicted, measured = (
        sensitivity**2 * (each.plus(unchecked, 0).final_square() + of_last**2)
        for each in (history.predicted, history.spent)
    )
    return Stage(predicted, measured, size, accuracy)

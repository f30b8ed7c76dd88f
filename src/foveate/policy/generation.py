"""The policy of generation: one budget of error, spent where it saves the most time.

Errors are counted as they reach the final latents, where their squares add up. `tolerance` sets
the budget, and with it a *price*: the squared error that the time of a whole dense video is worth.
Every choice minimises time plus error at that price. A request that has spent more than its share
of the budget so far lowers the price.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from foveate.ops.order import STRETCHES
from foveate.policy import attention
from foveate.policy.attention import Layers
from foveate.policy.config import error_budget
from foveate.policy.forecasts import Forecasts
from foveate.policy.noise import distance, weight
from foveate.policy.plans import Array, Measurements, Setup, StepInfo, StepPlan
from foveate.policy.priors import Prior
from foveate.policy.training import obstacle

FEW_STEPS = 10
"""The most for which a request without guidance `hurries`."""

# These were fitted on small trained models. None depends on a count of steps.
_PRICE, _PRICE_POWER = 0.06, 2.5  # at a tolerance of 0.14, and how it grows with the tolerance
_ATTENTION_GAIN = 0.8  # the error of the model's output, over the mean one of its attention
_REPAIRED = 0.65  # what the repair leaves of that gain, since random errors partly cancel
_ALIKE = 6.4  # the distance over which attention errs alike, so that its errors add up unsquared
_USUAL_ATTENTION = 0.4  # its time in a computed step, where it may be sparse
_NEGLIGIBLE = 1e-7  # a size


class Spent(NamedTuple):
    """Error in the final latents: the forecasts' squares, and the sum of attention's."""

    forecasts: float = 0.0
    attention: float = 0.0

    @property
    def square(self) -> float:
        return self.forecasts + self.attention**2


@dataclass(frozen=True)
class History:
    """What the policy knows of one trajectory.

    Attributes:
        start: the noise level of its first step.
        predicted: the error that was expected of the steps that have been measured.
        spent: what they were measured to have.
    """

    stretch: float
    layers: Layers
    start: float
    forecasts: Forecasts = field(default_factory=Forecasts)
    predicted: Spent = field(default_factory=Spent)
    spent: Spent = field(default_factory=Spent)

    @classmethod
    def begin(cls, setup: Setup, level: float) -> "History":
        layers = Layers.unknown(len(setup.learnt.budgets), setup.heads)
        if setup.prior is None or not setup.trusted:
            return cls(setup.learnt.stretch, layers, level)
        row, measured = setup.prior.at(level), distance(np.full(len(layers.sizes), level))
        known = replace(layers, sizes=row.sizes, alone=row.alone, shared=row.shared)
        return cls(row.stretch, replace(known, rounding=row.rounding, measured=measured), level)


def _following(prior: Prior, history: History, level: float) -> History:
    """The history, with its sizes changed since the last computed step as the prior's did."""
    before = prior.at((history.forecasts.computed or (level,))[-1]).sizes
    change = (prior.at(level).sizes + _NEGLIGIBLE) / (before + _NEGLIGIBLE)
    return replace(history, layers=replace(history.layers, sizes=history.layers.sizes * change))


def _price(setup: Setup, history: History, step: StepInfo) -> float:
    """The squared error that it is worth to save the time of one dense step."""
    tolerance = error_budget(setup.config)
    start, now = distance(np.array([history.start, step.levels[0]]))
    # Half of the budget is there from the start, since early errors weigh most.
    allowed = tolerance**2 * (1 - now / max(start, 1e-9) / 2)
    overrun = max(1.0, history.spent.square / allowed)
    return _PRICE * (tolerance / 0.14) ** _PRICE_POWER / overrun**2 / step.steps


def _spans(levels: Array, computed: list[int], forecasts: Forecasts) -> Array:
    """The length of the trajectory that each computed output decides."""
    at = distance(levels[computed])
    own = at - distance(np.append(levels, 0)[np.array(computed) + 1])
    # Each shares the forecast steps on either side with its neighbour.
    gaps = -np.diff(at, append=0.0) - own
    return own + (gaps + np.append(forecasts.exposed, gaps[:-1])) / 2


def plan_step(setup: Setup, history: History, step: StepInfo) -> tuple[StepPlan, History]:
    """The plan for a step, and the history with that plan in it."""
    costs, rules, levels = setup.costs, setup.rules, np.array(step.levels)
    price, forecasts = _price(setup, history, step), history.forecasts
    attending = 1.0 if obstacle(setup.config, costs) else _USUAL_ATTENTION
    step_price = price * (costs.other + attending) / (costs.other + 1)
    may_forecast = setup.reuses and rules.forecasts and step.follows
    computed = forecasts.upcoming(levels, step_price) if may_forecast else [*range(len(levels))]

    computes = computed[:1] == [0]
    if computes:
        history = _following(setup.prior, history, step.levels[0]) if setup.prior else history
        forecasts = forecasts.computing(step.levels[0], may_forecast and rules.corrections)
    until = next((step.levels[index] for index in computed if index), 0.0)
    forecasts, blend = forecasts.answering(step.levels[0], (*step.levels, 0.0)[1], until)
    history = replace(history, forecasts=forecasts)
    if not computes:
        return StepPlan((), history.stretch, blend), history

    spans = _spans(levels, computed, forecasts)
    gains = _ATTENTION_GAIN * _REPAIRED**setup.repairs * np.sqrt(weight(levels[computed]))
    prices = gains**2 * spans * _ALIKE * (costs.other + 1) / price
    if not rules.weighting:
        prices = np.full(len(computed), (costs.other + 1) / price)  # about the mean over a request
    layers = attention.plan_layers(setup, history.layers, step, distance(levels[computed]), prices)
    first = step.earlier == 0
    plan = StepPlan(
        layers,
        history.stretch,
        blend,
        measures=True,
        by_content=setup.by_content,
        repairs=setup.repairs,
        # A model that was trained in one order keeps it.
        surveys=first and not (setup.trusted or setup.hurries or any(setup.learnt.budgets)),
        weight=float(gains[0] * spans[0]),
        storage=setup.storage,
    )
    return plan, history


def learn(history: History, plan: StepPlan, found: Measurements, calls: int) -> History:
    """The history with what a computed step measured, in its `calls` of the model."""
    forecasts = history.forecasts.learning(found.outputs, found.guidance)
    at = float(distance(np.array(forecasts.computed[-1])))
    layers, stretch = attention.learn(history.layers, plan, found, calls, at), history.stretch
    if plan.surveys and np.isfinite(found.orders).all() and found.orders.min() > 0:
        gain = found.orders.min() / found.orders[STRETCHES.index(stretch)]
        layers = replace(layers, sizes=layers.sizes * gain)
        stretch = STRETCHES[int(found.orders.argmin())]

    def added(spent: Spent, errors: Array, of: Forecasts) -> Spent:
        rounding = np.array([layer.rounding for layer in plan.layers])
        layers = plan.weight * float(np.mean(errors**2 + rounding**2)) ** 0.5
        return Spent(spent.forecasts + of.error() ** 2, spent.attention + layers)

    expected = np.array([layer.error or 0.0 for layer in plan.layers])
    predicted = added(history.predicted, expected, history.forecasts)
    spent = added(history.spent, attention.guided_errors(plan, found), forecasts)
    return History(stretch, layers, history.start, forecasts, predicted, spent)


def without_cache(history: History) -> History:
    """The history once all that the layers stored is gone."""
    known = history.layers
    layers = replace(known, anchored=known.anchored * np.nan, fetched=known.fetched * np.nan)
    return replace(history, layers=layers)


def final_squares(history: History) -> tuple[float, float]:
    """The predicted and the measured squared error of a trajectory that has ended."""
    unchecked = history.forecasts.unchecked_error() ** 2
    return history.predicted.square + unchecked, history.spent.square + unchecked

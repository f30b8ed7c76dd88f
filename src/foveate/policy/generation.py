"""The policy of generation: one budget of error, spent where it saves the most time.

Errors are counted as they reach the final latents, where their squares add up. `tolerance` sets
the budget, and with it a *price*: the squared error that the time of a whole dense video is worth.
Every choice minimises time plus error at that price. A request that has spent more than its share
of the budget so far lowers the price.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from foveate.ops.order import STRETCHES
from foveate.policy import attention
from foveate.policy.attention import Layers
from foveate.policy.config import allowed_error
from foveate.policy.forecasts import Forecasts
from foveate.policy.noise import distance, sensitivity
from foveate.policy.plans import Array, Measurements, Setup, StepInfo, StepPlan
from foveate.policy.training import obstacle

_PRICE, _PRICE_POWER = 0.06, 2.5  # at a tolerance of 0.07, and how it grows with the tolerance
_ATTENTION_GAIN = 1.0  # the error of the model's output, over that of its attention
_EARLY = 0.5  # attention errs in coarse structure, which grows by this further power
_HELD_GAIN = 0.6
_USUAL_ATTENTION = 0.4  # its time in a computed step, where it may be sparse
_CAP = 1.0


@dataclass(frozen=True)
class History:
    """What the policy knows of one trajectory.

    Attributes:
        start: the noise level of its first step.
        predicted: the squared error that was expected of the steps that have been measured.
        spent: what they were measured to have.
    """

    stretch: float
    layers: Layers
    start: float
    forecasts: Forecasts = field(default_factory=Forecasts)
    predicted: float = 0.0
    spent: float = 0.0

    @classmethod
    def begin(cls, setup: Setup, level: float) -> "History":
        layers = Layers.unknown(len(setup.learnt.budgets), setup.heads)
        return cls(setup.learnt.stretch, layers, level)


def _price(setup: Setup, history: History, step: StepInfo) -> float:
    """The squared error that it is worth to save the time of one dense step."""
    tolerance = allowed_error(setup.config)
    start, now = distance(np.array([history.start, step.levels[0]]))
    # Half of the budget is there from the start, since early errors weigh most.
    allowed = (_CAP * tolerance) ** 2 * (1 - now / max(start, 1e-9) / 2)
    overrun = max(1.0, history.spent / allowed)
    return _PRICE * (tolerance / 0.07) ** _PRICE_POWER / overrun**2 / step.steps


def _spans(levels: Array, computed: list[int], forecasts: Forecasts) -> Array:
    """The length of the trajectory that each computed output decides."""
    at = distance(levels[computed])
    own = at - distance(np.append(levels, 0)[np.array(computed) + 1])
    # Each shares the forecast steps on either side with its neighbour.
    gaps = -np.diff(at, append=0.0) - own
    return own + (gaps + np.append(forecasts.exposed, gaps[:-1])) / 2 + gaps * (at == at[-1]) / 2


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
        forecasts = forecasts.computing(step.levels[0], may_forecast and rules.corrections)
    until = next((step.levels[index] for index in computed if index), 0.0)
    forecasts, blend = forecasts.answering(step.levels[0], (*step.levels, 0.0)[1], until)
    history = replace(history, forecasts=forecasts)
    if not computes:
        return StepPlan((), history.stretch, blend), history

    spans = _spans(levels, computed, forecasts)
    weights = _ATTENTION_GAIN * spans * (sensitivity(levels[computed]) / 10) ** _EARLY
    if not rules.weighting:
        weights = np.full(len(computed), _ATTENTION_GAIN * distance(np.array(1.0)) / step.steps)
    prices = weights**2 * (costs.other + 1) / price
    layers = attention.plan_layers(setup, history.layers, step, distance(levels[computed]), prices)
    first = step.earlier == 0
    holds = may_forecast and rules.holding and setup.shares and not setup.storage.bands
    holds = holds and (_HELD_GAIN * spans[0] * forecasts.held_miss()) ** 2 < step_price / 2
    plan = StepPlan(
        layers,
        history.stretch,
        blend,
        holds=bool(holds),
        measures=True,
        # A model that was trained in one order keeps it.
        surveys=first and not any(setup.learnt.budgets),
        weight=float(weights[0]),
        storage=setup.storage,
    )
    return plan, history


def learn(history: History, plan: StepPlan, found: Measurements, calls: int) -> History:
    """The history with what a computed step measured, in its `calls` of the model."""
    forecasts = history.forecasts.learning(found.outputs, found.guidance, plan.holds)
    at = float(distance(np.array(forecasts.computed[-1])))
    layers, stretch = attention.learn(history.layers, plan, found, calls, at), history.stretch
    if plan.surveys and np.isfinite(found.orders).all() and found.orders.min() > 0:
        gain = found.orders.min() / found.orders[STRETCHES.index(stretch)]
        layers = replace(layers, sizes=layers.sizes * gain)
        stretch = STRETCHES[int(found.orders.argmin())]

    def square(errors: Array, of: Forecasts) -> float:
        return float(plan.weight**2 * np.mean(errors**2) + of.error() ** 2)

    expected = np.array([layer.error or 0.0 for layer in plan.layers])
    predicted = history.predicted + square(expected, history.forecasts)
    spent = history.spent + square(attention.guided_errors(plan, found), forecasts)
    return History(stretch, layers, history.start, forecasts, predicted, spent)


def final_squares(history: History) -> tuple[float, float]:
    """The predicted and the measured squared error of a trajectory that has ended."""
    unchecked = history.forecasts.unchecked_error() ** 2
    return history.predicted + unchecked, history.spent + unchecked

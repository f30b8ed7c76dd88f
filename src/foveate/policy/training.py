"""The policy of passes that measure nothing themselves: training, and forced dispatches."""

from dataclasses import replace
from statistics import fmean

from foveate.ops.attention import DEFAULT_KEEP
from foveate.policy.budget import LEAST_KEEP, Budget
from foveate.policy.config import Config, forces_sparse, is_dense
from foveate.policy.costs import Costs
from foveate.policy.plans import Action, LayerPlan, Learnt, StepPlan, all_dense, dense_layer
from foveate.policy.reasons import Reason

_FIRST_POWER = 0.3  # with which a keep ratio of 5% begins at 41%


def obstacle(config: Config, costs: Costs) -> Reason | None:
    """Why no layer can be sparse, whatever is learnt."""
    if is_dense(config):
        return Reason.DENSE_AS_ASKED
    if config.dispatch != "auto":
        return None
    if not costs.obstacle and (config.keep or LEAST_KEEP) > costs.break_even:
        return Reason.KEEP_TOO_HIGH
    return costs.obstacle


def plan_pass(config: Config, costs: Costs, learnt: Learnt, heads: int) -> StepPlan:
    """Each layer is sparse once its keep ratios are known and its predictors are ready."""
    if why := obstacle(config, costs):
        return all_dense(len(learnt.budgets), why, learnt.stretch)

    def layer(budget: Budget | None, why: Reason | None) -> LayerPlan:
        if forces_sparse(config) and config.selector != "learned":
            # With `mass`, the keep ratios are found on the device.
            budget = Budget((0.0 if config.mass else config.keep or DEFAULT_KEEP,) * heads, None)
        elif forces_sparse(config):
            budget = budget or Budget((config.keep or DEFAULT_KEEP,) * heads, None)
        if why or budget is None:
            return dense_layer(why or Reason.TOO_FEW_STEPS)
        if config.dispatch == "auto" and fmean(budget.keep) > costs.break_even:
            return dense_layer(Reason.TRAINING_TOO_INACCURATE)
        return LayerPlan(Action.SPARSE, budget.keep, error=budget.error)

    return StepPlan(tuple(map(layer, learnt.budgets, learnt.obstacles)), learnt.stretch)


def tapered(plan: StepPlan, step: int, steps: int) -> StepPlan:
    """`plan` with more keys, so that the keep ratios fall to their own over the first `steps`."""
    if step >= steps:
        return plan
    power = _FIRST_POWER + (1 - _FIRST_POWER) * step / steps
    layers = (replace(x, keep=tuple(keep**power for keep in x.keep)) for x in plan.layers)
    return replace(plan, layers=tuple(layers))

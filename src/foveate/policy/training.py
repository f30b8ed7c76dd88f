"""The policy of passes that measure nothing themselves: training, and forced dispatches."""

from dataclasses import replace
from statistics import fmean

from foveate.ops.attention import DEFAULT_KEEP
from foveate.policy.budget import LEAST_KEEP, Budget
from foveate.policy.config import Config, allowed_error, is_dense
from foveate.policy.costs import Costs
from foveate.policy.plans import Action, LayerPlan, Learnt, StepPlan, all_dense

_FIRST_POWER = 0.3  # with which a share of 5% begins at 41%


def obstacle(config: Config, costs: Costs) -> str | None:
    """Why no layer can be sparse, whatever is learnt."""
    if is_dense(config):
        return "as asked"
    if config.dispatch != "auto":
        return None
    if not costs.obstacle and (config.keep or LEAST_KEEP) > costs.break_even:
        return f"low sparsity: keep is above {costs.break_even:.0%}, where dense is faster"
    return costs.obstacle


def plan_pass(config: Config, costs: Costs, learnt: Learnt, heads: int) -> StepPlan:
    """Each layer is sparse once its shares of keys are known and its predictors are ready."""
    if why := obstacle(config, costs):
        return all_dense(len(learnt.budgets), why, learnt.stretch)

    def layer(budget: Budget | None, why: str | None) -> LayerPlan:
        if config.dispatch == "sparse" and config.selector != "learned":
            # With `mass`, the shares are found on the device.
            budget = Budget((0.0 if config.mass else config.keep or DEFAULT_KEEP,) * heads, None)
        elif config.dispatch == "sparse":
            budget = budget or Budget((config.keep or DEFAULT_KEEP,) * heads, None)
        if why or budget is None:
            return LayerPlan(Action.DENSE, reason=why or "first steps")
        if config.dispatch == "auto" and fmean(budget.keep) > (limit := costs.break_even):
            why = f"low sparsity: error above {allowed_error(config):g} with {limit:.0%} kept"
            return LayerPlan(Action.DENSE, reason=why)
        return LayerPlan(Action.SPARSE, budget.keep, error=budget.error)

    return StepPlan(tuple(map(layer, learnt.budgets, learnt.obstacles)), learnt.stretch)


def tapered(plan: StepPlan, step: int, steps: int) -> StepPlan:
    """`plan` with more keys, so that each head's share falls to its own over the first `steps`."""
    if step >= steps:
        return plan
    power = _FIRST_POWER + (1 - _FIRST_POWER) * step / steps
    layers = (replace(x, keep=tuple(share**power for share in x.keep)) for x in plan.layers)
    return replace(plan, layers=tuple(layers))

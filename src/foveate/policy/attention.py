"""What each layer's attention does at a computed step, and with how many keys.

Every option has a *cost*: its time plus the price of its squared error, both as multiples of the
time of dense attention. An anchor costs more now and less later, so a dynamic program finds each
layer's cheapest sequence of actions over the next computed steps. The layer takes the first action
of that sequence, and the next step plans again.

In the shapes below, `steps` counts those computed steps, of which the present one is the first.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.ops.attention import DEFAULT_KEEP
from foveate.policy import transfers
from foveate.policy.budget import LEAST_KEEP
from foveate.policy.costs import Costs
from foveate.policy.fitted import ERROR_DECAY, PROBES_APART
from foveate.policy.layer_history import PROBE_KEEP, LayerHistory, mse_at, relative
from foveate.policy.plans import Action, LayerPlan, StepPlan, dense_layer
from foveate.policy.reasons import Reason
from foveate.policy.setup import CallRole, Setup, has_followers, leading_share
from foveate.policy.shapes import Array

HORIZON = 12
"""Computed steps that are looked ahead."""

_NEVER = 1e30  # a price at which no error is worth any time
_DECIDING = 2.5  # a probe that decides takes so many others' time, since the GPU waits for it
_ACTIONS = Action.DENSE, Action.SPARSE, Action.ANCHOR, Action.REUSE


class Outlook(NamedTuple):
    """The present step, and the computed ones after it.

    Attributes:
        positions: `[steps]`, in `sigmas.distance`.
        prices: `[steps]`, the cost of a squared error of 1 in one layer.
        earlier_steps: how many computed steps this video has had.
        calls: of the model in a step, as far as they are known.
        smooth: the latents have moved little since the last step, so stored results may be used.
        spare_time: what probes may take in a mean layer, to see whether it can be sparse.
    """

    positions: Array
    prices: Array
    earlier_steps: int
    calls: tuple[CallRole, ...]
    smooth: bool
    spare_time: float = math.inf


class _Option(NamedTuple):
    """The `cost` `[..., layers]` of an action, at its best `keep` ratios `[..., layers, heads]`."""

    cost: Array
    keep: Array


def plan_layers(setup: Setup, history: LayerHistory, outlook: Outlook) -> tuple[LayerPlan, ...]:
    """Each layer's plan for the present step."""
    outlook = outlook._replace(
        positions=outlook.positions[:HORIZON], prices=outlook.prices[:HORIZON]
    )
    if reason := setup.sparse_obstacle:
        plans = [dense_layer(reason)] * history.layers
    else:
        plans = _cheapest_plans(setup, history, outlook)
    position, price = outlook.positions[0], outlook.prices[0]
    for layer, plan in enumerate(plans):
        if outlook.earlier_steps:  # the first step measures the error of INT8
            plan = transfers.with_int8(setup, plan, history.int8_mse[layer], price)
        if outlook.smooth and layer < setup.storage.layers and setup.storage.bands:
            plan = transfers.with_far_groups(setup, history, layer, plan, position, price)
        plans[layer] = plan
    return tuple(plans)


def _best_keep_ratios(setup: Setup, head_mse: Array, price_in_keys: Array) -> tuple[Array, Array]:
    """The keep ratios `[..., layers, heads]` at which more keys cost as much as they save.

    `price_in_keys` `[..., layers]` is the cost of a `head_mse` of 1, over the time for all keys.
    The second result `[..., layers]` is the sum of `head_mse` at those keep ratios.
    """
    config, most = setup.config, 1.0
    least = np.full(head_mse.shape, config.keep or LEAST_KEEP)
    if config.dispatch == "sparse":
        least[:] = most = config.keep or DEFAULT_KEEP
    elif config.mass and config.selector == "learned":
        for row, learnt in zip(least, setup.learnt.budgets, strict=False):
            np.maximum(row, learnt.keep if learnt else 0, out=row)
    even = np.broadcast_to(head_mse.mean(-1, keepdims=True), head_mse.shape)
    assumed = head_mse if setup.rules.uneven_heads else even
    # A keep ratio is a head's factor times a price's. Powers are taken of those, not of the much
    # larger array of their products.
    root, slope = 1 / (1 + ERROR_DECAY), ERROR_DECAY * PROBE_KEEP**ERROR_DECAY * setup.heads
    by_head, by_price = (slope * assumed) ** root, price_in_keys[..., None] ** root
    keep = by_head * by_price
    decayed = by_head**ERROR_DECAY * by_price**ERROR_DECAY
    keep.clip(least, most, out=keep)
    decayed.clip(least**ERROR_DECAY, most**ERROR_DECAY, out=decayed)
    return keep, np.divide(head_mse, decayed, out=decayed).sum(-1) * PROBE_KEEP**ERROR_DECAY


def _in_best_precision(
    setup: Setup, costs: Costs, head_mse: Array, int8_mse: Array, prices: Array, gain: Array
) -> _Option:
    """Sparse attention at `prices` `[steps, 1]`, in 16 bits or in INT8, whichever costs less.

    `int8_mse` and the `gain` on `head_mse` are `[layers]`, and the cost is `[steps, layers]`.
    """

    def option(costs: Costs, added_mse: Array | float) -> _Option:
        keep, mse = _best_keep_ratios(setup, head_mse, prices * gain / costs.per_key)
        return _Option(costs.sparse(keep.mean(-1)) + prices * (gain * mse + added_mse), keep)

    plain = option(costs, 0.0)
    if not setup.int8:
        return plain
    int8 = option(costs.in_int8, int8_mse)
    is_better = int8.cost < plain.cost
    keep = np.where(is_better[..., None], int8.keep, plain.keep)
    return _Option(np.minimum(int8.cost, plain.cost), keep)


def _anchor_gain(setup: Setup, history: LayerHistory, age: Array) -> Array:
    """The squared error over `head_mse`, in a step that uses an anchor of this `age`."""
    return history.shared_cfg_gain * setup.share_across_cfg + history.drift * age


def _price_of_reuse(
    setup: Setup, history: LayerHistory, outlook: Outlook, anchored_at: Array | float
) -> Array:
    """`[last step, layers]`: the cost of a `head_mse` of 1, summed over the steps served."""
    age = anchored_at - outlook.positions[:, None]
    return (outlook.prices[:, None] * _anchor_gain(setup, history, age) * (age >= 0)).cumsum(0)


def _new_anchor_option(
    setup: Setup, costs: Costs, history: LayerHistory, outlook: Outlook, step: int
) -> _Option:
    """An anchor at `step`, and its reuse.

    The cost is `[steps - step, layers]`, by the last step that it serves.
    """
    price = _price_of_reuse(setup, history, outlook, outlook.positions[step])[step:]
    served = np.arange(1, len(price) + 1)[:, None]
    keep, mse = _best_keep_ratios(setup, history.head_mse, price / (served * costs.per_key))
    anchoring = costs.anchoring * (leading_share(outlook.calls) if setup.share_across_cfg else 1)
    fetching = setup.far_cost * setup.storage.far / 2
    time = anchoring + fetching + served * costs.attending(keep.mean(-1))
    return _Option(time + price * mse, keep)


def _stored_anchor_cost(
    setup: Setup, costs: Costs, history: LayerHistory, outlook: Outlook
) -> Array:
    """`[the last step that it serves, layers]`: reusing the stored anchor from now on."""
    served = np.arange(1, len(outlook.positions) + 1)[:, None]
    time = served * costs.attending(history.anchor_keep.mean(-1))
    price = _price_of_reuse(setup, history, outlook, history.anchored_at)
    cost = time + price * history.mse_at(history.anchor_keep)
    return np.where(np.isnan(history.anchored_at), np.inf, cost)


def _cost_to_finish(without_anchor: Array, with_anchor: Sequence[Array]) -> Array:
    """`[steps + 1, layers]`: the least cost from each step on, with no anchor stored before it.

    `without_anchor` is `[steps, layers]`, and `with_anchor` has each step's `_new_anchor_option`.
    """
    steps, layers = without_anchor.shape
    rest = np.zeros((steps + 1, layers))
    for step in reversed(range(steps)):
        anchored = (with_anchor[step] + rest[step + 1 :]).min(0)
        rest[step] = np.minimum(without_anchor[step] + rest[step + 1], anchored)
    return rest


def _cheapest_actions(
    setup: Setup, history: LayerHistory, outlook: Outlook
) -> tuple[NDArray[np.intp], Array]:
    """Each layer's index into `_ACTIONS`, and the keep ratios `[actions, layers, heads]`."""
    costs, forced, layers = (
        setup.costs,
        setup.config.dispatch == "sparse",
        np.arange(history.layers),
    )
    if forced:  # the GPU's speed is not consulted
        costs = costs._replace(select=0.03, fixed=0.03, per_key=0.9)
    may_anchor = (layers < setup.storage.layers) & (setup.rules.anchors and outlook.smooth)

    dense = np.where(forced & ~may_anchor, np.inf, costs.dense)
    sparse, sparse_keep = _in_best_precision(
        setup, costs, history.head_mse, history.int8_mse, outlook.prices[:, None], history.cfg_gain
    )
    if setup.storage.bands:  # sparse attention with no anchor would fetch every far group
        sparse = np.where(may_anchor, np.inf, sparse)
    anchors = [_new_anchor_option(setup, costs, history, outlook, n) for n in range(len(sparse))]
    new_anchor = [np.where(may_anchor, option.cost, np.inf) for option in anchors]
    stored = np.where(may_anchor, _stored_anchor_cost(setup, costs, history, outlook), np.inf)

    later = _cost_to_finish(np.minimum(dense, sparse), new_anchor)[1:]
    anchor_now = new_anchor[0] + later
    totals = dense + later[0], sparse[0] + later[0], anchor_now.min(0), (stored + later).min(0)
    anchor_keep = anchors[0].keep[anchor_now.argmin(0), layers]
    keep = np.ones_like(anchor_keep), sparse_keep[0], anchor_keep, history.anchor_keep
    return np.stack(totals).argmin(0), np.stack(keep)


def _cheapest_plans(setup: Setup, history: LayerHistory, outlook: Outlook) -> list[LayerPlan]:
    choices, keep = _cheapest_actions(setup, history, outlook)
    position, prices = outlook.positions[0], outlook.prices.tolist()
    ages = np.zeros(history.layers), history.anchored_at - position
    gains = ages[0], history.cfg_gain, *(_anchor_gain(setup, history, age) for age in ages)
    errors = np.sqrt(np.stack(gains) * history.mse_at(keep))

    # The first step's probes share their selection, on the assumption that a cache will allow it.
    may_get_cache = setup.cache_obstacle is None and not setup.trusts_prior
    probes_share = may_get_cache and outlook.earlier_steps == 0 and setup.rules.sharing
    probes_shared = may_get_cache and outlook.earlier_steps == 1 and has_followers(outlook.calls)
    sharing_layers = setup.storage.layers + setup.storage.selection_layers
    may_probe = (len(outlook.positions) > 1 or setup.records) and not setup.trusts_prior
    has_time = outlook.spare_time >= setup.costs.probing
    # With no time for every probe, layers probe in turn for as long as the results are promising.
    probes_in_turn = setup.may_decide_in_layer and may_probe and not has_time
    # Between nodes, a probe sends several times the bytes of the attention itself.
    may_probe_again = has_time and not (setup.exchange_cost or setup.storage.far)

    plans = []
    for layer, choice in enumerate(choices.tolist()):
        shares = probes_share or (setup.share_across_cfg and layer < sharing_layers)
        needs_reprobe = probes_shared and not shares and setup.config.dispatch != "sparse"
        unmeasured = needs_reprobe or bool(np.isnan(history.measured_at[layer]))
        action = _ACTIONS[choice]
        if unmeasured and setup.probe_before_first_step:
            plan = LayerPlan(Action.PROBE_THEN_DECIDE, probes_sparse=True, prices=tuple(prices))
        elif unmeasured and probes_in_turn:
            later = _NEVER, *prices[1:]  # what CFG makes of its error is not known yet
            plan = LayerPlan(
                Action.PROBE_THEN_DECIDE, probes_sparse=True, shares_selection=shares, prices=later
            )
        elif unmeasured or action == Action.DENSE:
            is_stale = bool(history.measured_at[layer] - position > PROBES_APART)
            plan = LayerPlan(
                Action.DENSE,
                reason=Reason.TOO_FEW_STEPS if unmeasured else Reason.TOO_INACCURATE,
                probes_sparse=(unmeasured or (is_stale and may_probe_again)) and may_probe,
                shares_selection=shares,
            )
        else:
            plan = LayerPlan(
                action,
                tuple(keep[choice, layer].tolist()),
                Reason.ANCHOR if action == Action.ANCHOR else None,
                float(errors[choice, layer]),
                shares_selection=shares,
            )
            plan = _with_int8(setup, plan, history.int8_mse[layer], prices[0])
        plans.append(plan)
    return plans


def _with_int8(setup: Setup, plan: LayerPlan, int8_mse: float, price: float) -> LayerPlan:
    """`plan` in INT8, if that saves more than it errs. An anchor would store that error."""
    if not setup.int8 or plan.action == Action.ANCHOR:
        return plan
    if setup.costs.saved_by_int8(plan.mean_keep) <= price * int8_mse:
        return plan
    return replace(plan, int8=True, error=math.hypot(plan.error or 0, int8_mse**0.5))


def has_time_to_probe(setup: Setup, step: StepPlan, earlier: Iterable[LayerPlan]) -> bool:
    """Whether a `PROBE_THEN_DECIDE` layer may probe, given what the `earlier` layers have run."""
    costs = setup.costs._replace(probing=_DECIDING * setup.costs.probing)
    saved = (costs.dense - costs.of_plan(ran) + ran.later_saving for ran in earlier)
    return step.spare_time + sum(saved) > 0


def decide_layer(setup: Setup, plan: LayerPlan, squares: Array) -> LayerPlan:
    """The plan of a `PROBE_THEN_DECIDE` layer, once its probe has run.

    `squares` `[videos, 2 or 3, heads]` has the squared norms of the exact output, of the error of
    sparse attention and, if it was tried, of what INT8 adds. The worst video decides.
    """
    by_video = relative(squares, squares[:, :1].sum(2, keepdims=True))
    _, head_mse, *int8_mse = by_video[by_video[:, 1].sum(1).argmax()]
    costs, prices = setup.costs, np.array(plan.prices)
    int8_error = np.sum(int8_mse, keepdims=True).ravel()
    option = _in_best_precision(
        setup, costs, head_mse[None], int8_error, prices[:, None], np.ones(1)
    )
    cost, keep = option.cost[:, 0], option.keep[:, 0]  # by step
    savings = costs.dense - costs.sparse(keep.mean(-1))
    cost[0] -= costs.ordering * setup.by_content  # the probe has already ordered the keys
    gains = cost < costs.dense
    decided = replace(plan, prices=(), later_saving=float(savings[1:].clip(0) @ gains[1:]))
    if plan.prices[0] == _NEVER:
        return replace(decided, action=Action.DENSE, reason=Reason.TOO_FEW_STEPS)
    if not gains[0]:
        return replace(decided, action=Action.DENSE, reason=Reason.TOO_INACCURATE)
    ratios, error = tuple(keep[0].tolist()), math.sqrt(mse_at(head_mse, keep[0]))
    probed = tuple(head_mse.tolist())
    sparse = replace(decided, action=Action.SPARSE, keep=ratios, error=error, probed_mse=probed)
    return _with_int8(setup, sparse, float(int8_error[0]), plan.prices[0])

"""What each layer's attention does at a computed step, and with how many keys.

A head's *size* is the squared error of sparse attention in one guidance branch, relative to its
layer's output. It falls with a power of the share of keys. Every other error is a measured multiple
of it. Each layer takes the action that begins its cheapest way through the next computed steps,
where a way costs its time plus the price of its errors.
"""

import math
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from foveate.ops.attention import DEFAULT_KEEP
from foveate.policy import transfers
from foveate.policy.budget import LEAST_KEEP
from foveate.policy.plans import Action, Array, LayerPlan, Measurements, Setup, StepInfo, StepPlan
from foveate.policy.training import obstacle

TRIAL_KEEP = 0.15
"""The share of keys at which sizes are stated, and at which dense layers try sparse attention."""

HORIZON = 12
"""Computed steps that are looked ahead."""

_FALL = 1.4  # the power of the share of keys with which a size falls
_TRIALS_APART = 0.35  # in `noise.distance`
_FIRST_DRIFT, _FIRST_FAR = 1.0, 3.0  # until they are measured
_STORING = 0.02  # the time to store an anchor, over dense attention's
_HUGE = 1e12
_TOO_WRONG = "sparse attention would err too much"


@dataclass(frozen=True)
class Layers:
    """The history of all layers. Positions are in `noise.distance`, and NaN where there is none.

    Attributes:
        sizes: `[layers, heads]`, and `measured` the position of each layer's last measurement.
        alone: the guided error of sparse attention, over the size.
        shared: the same where the other branches take the first one's residual at that step.
        rounding: the guided squared error that eight bits add, relative to the layer's output.
        drift: what a residual adds to that for a unit of distance from its anchor.
        anchored: the position of the anchor, and `keep` `[layers, heads]` its shares.
        far: `[layers, far groups]`, each one's part of the output.
        fetched: where each was last computed.
        far_drift: the squared error of a stored part, over its square, a unit of distance later.
    """

    sizes: Array
    measured: Array
    alone: Array
    shared: Array
    rounding: Array
    drift: Array
    anchored: Array
    keep: Array
    far: Array
    fetched: Array
    far_drift: Array

    @classmethod
    def unknown(cls, layers: int, heads: int) -> "Layers":
        def each(value: float, *shape: int) -> Array:
            return np.full((layers, *shape), value, dtype=float)

        first = each(_HUGE, heads), each(np.nan), each(1.0), each(0.0), each(_HUGE)
        anchors = each(_FIRST_DRIFT), each(np.nan), each(1.0, heads)
        return cls(*first, *anchors, each(0, 0), each(0, 0), each(_FIRST_FAR))

    def squares(self, keep: Array) -> Array:
        """`[..., layers]`: the sum of each layer's sizes at the shares `keep`."""
        return (self.sizes * (keep / TRIAL_KEEP) ** -_FALL).sum(-1)


def _shares(setup: Setup, sizes: Array, worth: Array) -> Array:
    """`[..., layers, heads]`: the best shares, if a size of 1 costs `worth` times all keys."""
    config = setup.config
    if config.dispatch == "sparse":
        return np.full((*worth.shape, setup.heads), config.keep or DEFAULT_KEEP)
    least = np.full(sizes.shape, config.keep or LEAST_KEEP)
    for row, learnt in zip(least, setup.learnt.budgets, strict=False):
        if learnt and config.mass and config.selector == "learned":
            np.maximum(row, learnt.keep, out=row)
    if not setup.rules.uneven_heads:
        sizes = np.full(sizes.shape, sizes.mean())
    gain = _FALL * TRIAL_KEEP**_FALL * setup.heads * sizes * worth[..., None]
    return (gain ** (1 / (1 + _FALL))).clip(least, 1)


def plan_layers(
    setup: Setup, known: Layers, step: StepInfo, at: Array, prices: Array
) -> tuple[LayerPlan, ...]:
    """`at` has the positions of the computed steps from this one on.

    `prices` says for each how many times a layer's dense attention a squared error of 1 costs.
    """
    count = len(known.sizes)
    if why := obstacle(setup.config, setup.costs):
        plans = [LayerPlan(Action.DENSE, reason=why)] * count
    else:
        plans = _choose(setup, known, step, at[:HORIZON], prices[:HORIZON])
    for layer, plan in enumerate(plans):
        if step.earlier:  # the first step shows what rounding does
            plan = transfers.with_rounding(setup, plan, known.rounding[layer], prices[0])
        if step.smooth and layer < setup.storage.layers and setup.storage.bands:
            plan = transfers.with_far_groups(setup, known, layer, plan, at[0], prices[0])
        plans[layer] = plan
    return tuple(plans)


def _choose(
    setup: Setup, known: Layers, step: StepInfo, at: Array, prices: Array
) -> list[LayerPlan]:
    costs, count, forced = setup.costs, len(at), setup.config.dispatch == "sparse"
    if forced:  # the card's speed is not consulted
        costs = costs._replace(select=0.03, fixed=0.03, per_key=0.9)
    cached = np.arange(len(known.sizes)) < setup.storage.layers * setup.rules.anchors * step.smooth
    anchoring = 1 / step.calls if setup.shares else 1.0  # of the calls at an anchor's step
    shared = known.shared * setup.shares

    def time(keep: Array) -> Array:
        return costs.fixed + costs.per_key * keep.mean(-1)

    # Sparse attention alone, `[step, layer]`.
    worth = prices[:, None] * known.alone
    own_keep = _shares(setup, known.sizes, worth / costs.per_key)
    alone = costs.select + time(own_keep) + worth * known.squares(own_keep)
    dense = np.where(forced & ~cached, np.inf, 1.0)
    if setup.storage.bands:  # it would fetch every far group
        alone = np.where(cached, np.inf, alone)

    def through(anchor: Array) -> Array:
        """`[..., last step, layer]`: the price of a size of 1, in steps that use this anchor."""
        stale = shared + known.drift * (anchor[..., None, :] - at[:, None])
        used = anchor[..., None, :] >= at[:, None]
        return (prices[:, None] * stale * used).cumsum(-2)

    # A new anchor, `[its step, the last step that it serves, layer]`.
    worth = through(at[:, None] + np.zeros(len(cached)))
    served = (np.arange(count) - np.arange(count)[:, None] + 1).clip(1)[..., None]
    new_keep = _shares(setup, known.sizes, worth / (served * costs.per_key))
    fetching = setup.far_cost * setup.storage.far / 2
    anchor = anchoring * (1 + costs.select + _STORING) + fetching + served * time(new_keep)
    anchor = np.where(cached, anchor + worth * known.squares(new_keep), np.inf)

    rest = np.zeros((count + 1, len(cached)))
    for k in reversed(range(count)):
        plain = np.minimum(dense, alone[k]) + rest[k + 1]
        rest[k] = np.minimum(plain, (anchor[k, k:] + rest[k + 1 :]).min(0))

    # The present anchor, `[the last step that it serves, layer]`.
    old = served[0] * time(known.keep) + through(known.anchored) * known.squares(known.keep)
    old = np.where(cached & ~np.isnan(known.anchored), old + rest[1:], np.inf)
    new = anchor[0] + rest[1:]
    totals = np.stack([dense + rest[1], alone[0] + rest[1], new.min(0), old.min(0)])

    plans, hopes = [], setup.stores and not setup.trusted
    for layer, choice in enumerate(totals.argmin(0).tolist()):
        # The first step's trials are lent in the hope of room for that.
        lends = setup.shares and layer < setup.storage.layers + setup.storage.lending
        lends = lends or (hopes and step.earlier == 0 and setup.rules.sharing)
        misled = step.earlier == 1 and step.calls > 1 and hopes and not (lends or forced)
        unknown = misled or np.isnan(known.measured[layer])
        if unknown and setup.hurries:
            plans.append(LayerPlan(Action.DENSE, trial=True, price=float(prices[0])))
        elif unknown or choice == 0:
            due = unknown or known.measured[layer] - at[0] > _TRIALS_APART
            why = "first steps" if unknown else _TOO_WRONG
            trial = bool(due) and (count > 1 or setup.records) and not setup.trusted
            plans.append(LayerPlan(Action.DENSE, reason=why, trial=trial, lends=lends))
        else:
            age = known.anchored[layer] - at[0]
            action, keep, multiple = (
                (Action.SPARSE, own_keep[0], known.alone[layer]),
                (Action.ANCHOR, new_keep[0, new[:, layer].argmin()], shared[layer]),
                (Action.REUSE, known.keep, shared[layer] + known.drift[layer] * age),
            )[choice - 1]
            error = float(multiple * known.squares(keep)[layer]) ** 0.5
            plan = LayerPlan(action, tuple(keep[layer].tolist()), "anchors", error, lends=lends)
            plans.append(_with_int8(setup, plan, known.rounding[layer], prices[0]))
    return plans


def _with_int8(setup: Setup, plan: LayerPlan, rounding: float, price: float) -> LayerPlan:
    """`plan` in eight bits, if they save more than they err. An anchor would store their error."""
    saved = setup.costs.saved_by_int8(fmean(plan.keep))
    if not setup.int8 or plan.action == Action.ANCHOR or saved <= price * rounding:
        return plan
    return replace(plan, int8=True, error=math.hypot(plan.error or 0, rounding**0.5))


def settled(setup: Setup, plan: LayerPlan, squares: Array) -> LayerPlan:
    """The plan of a layer that has a `price`, once its trial has run.

    `squares` `[2 or 3, heads]` are of the exact output, of the error, and of what eight bits add.
    """
    costs, price, relative = setup.costs, plan.price or 0.0, _relative(squares, squares[0].sum())
    keep = _shares(setup, relative[1:2], np.array([price / costs.per_key]))[0]
    square = float(relative[1] @ (keep / TRIAL_KEEP) ** -_FALL)
    # The trial has already ordered the keys.
    time = costs.select - costs.ordering * setup.by_content + costs.per_key * keep.mean()
    if costs.fixed + time + price * square >= 1:
        return LayerPlan(Action.DENSE, reason=_TOO_WRONG, trial=True)
    sparse = LayerPlan(Action.SPARSE, tuple(keep.tolist()), error=square**0.5, trial=True)
    return _with_int8(setup, sparse, float(relative[2:].sum()), price)


def guided_errors(plan: StepPlan, found: Measurements) -> Array:
    """`[layers]`: the relative error that each layer made in a step, as guidance magnifies it."""
    squares = np.einsum("lhab,a,b->l", found.errors, found.guidance, found.guidance)
    erred = [layer.error is not None for layer in plan.layers]
    return np.sqrt(_relative(squares, found.norms) * erred)


def _relative(squares: Array, norms: Array) -> Array:
    with np.errstate(all="ignore"):
        ratios = np.where(squares == 0, 0, squares / norms)
    return np.nan_to_num(ratios, nan=_HUGE).clip(0, _HUGE)


def learn(known: Layers, plan: StepPlan, found: Measurements, calls: int, at: float) -> Layers:
    """The history after a step at the position `at`, which had `calls` of the model."""
    new = replace(known, **{name: value.copy() for name, value in vars(known).items()})
    if (groups := found.far.shape[1]) != known.far.shape[1]:
        blank = np.full((len(known.sizes), groups), np.nan)
        new = replace(new, far=blank, fetched=blank.copy())
    errors = _relative(np.abs(found.errors), found.norms[:, None, None, None])
    errors *= np.sign(np.nan_to_num(found.errors, nan=1))
    by_call = found.guidance.reshape(calls, -1)
    borrowing = np.concatenate([by_call[:1] - by_call.sum(0), by_call[1:]]).ravel()
    guided, borrowed = (
        np.einsum("lhab,a,b->l", errors, w, w).clip(0) for w in (found.guidance, borrowing)
    )
    residuals = _relative(found.residuals, found.norms[:, None])
    # Each branch is rounded on its own, so guidance magnifies all of that error.
    rounding = found.rounding * (found.guidance @ found.guidance)
    np.copyto(new.rounding, rounding.clip(1 / _HUGE, _HUGE), where=~np.isnan(rounding))
    far = np.sqrt(np.nan_to_num(found.far, nan=1))

    for layer, done in enumerate(plan.layers):
        keep = np.array(done.keep or [TRIAL_KEEP])
        if found.probed[layer] and (done.trial or done.action in (Action.SPARSE, Action.ANCHOR)):
            squares = residuals[layer] if done.action == Action.ANCHOR else errors[layer, :, 0, 0]
            new.sizes[layer], new.measured[layer] = squares * (keep / TRIAL_KEEP) ** _FALL, at
            total = max(float(squares.sum()), 1 / _HUGE)
            if done.trial:
                new.alone[layer] = guided[layer] / total
                new.shared[layer] = borrowed[layer] / total
            else:
                multiples = new.alone if done.action == Action.SPARSE else new.shared
                multiples[layer] = guided[layer] / total
        if done.action == Action.REUSE or done.stale:
            _correct(new, layer, done, float(guided[layer]))
        if done.action == Action.ANCHOR and found.probed[layer]:
            new.anchored[layer], new.keep[layer] = at, keep
        elif done.action != Action.REUSE:
            new.anchored[layer] = np.nan
        fresh = np.ones(groups, dtype=bool)
        fresh[[offset - 1 for band in done.stale for offset in band]] = False
        stores = layer < plan.storage.layers and done.action != Action.SPARSE
        new.fetched[layer, fresh] = at if stores else np.nan
        new.far[layer, fresh] = far[layer, fresh]
    return new


def _correct(new: Layers, layer: int, done: LayerPlan, square: float) -> None:
    """Scale the drifts that predicted `done.error`, so that they would have given `square`."""
    reuses = done.action == Action.REUSE
    steady = reuses * done.lends * new.shared[layer] * new.squares(new.keep)[layer]
    if (predicted := (done.error or 0) ** 2 - steady) > 1 / _HUGE:
        ratio = max(max(square - steady, square / 10) / predicted, 0.25)
        for drifts, used in ((new.drift, reuses), (new.far_drift, bool(done.stale))):
            drifts[layer] = np.clip(drifts[layer] * ratio**used, 1e-3, _HUGE)

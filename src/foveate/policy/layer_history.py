"""What a request has measured of each layer's attention, and how a computed step updates that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from foveate.ops.order import STRETCHES
from foveate.policy import fitted
from foveate.policy.plans import Action, LayerPlan, StepPlan
from foveate.policy.priors import Prior
from foveate.policy.setup import CallRole, Setup
from foveate.policy.shapes import Array
from foveate.policy.sigmas import distance

PROBE_KEEP = 0.15
"""The keep ratio at which errors are stated, and at which dense layers try sparse attention."""

_HUGE = 1e12
_NEGLIGIBLE_MSE = 1e-7


class Measurements(NamedTuple):
    """What the layers measured on a few queries in a computed step.

    A *branch* is a CFG branch, batched or not. Of several videos, each layer reports the one in
    which it erred most.

    Attributes:
        guidance: `[branches]`, the weights by which the sampler adds the branches up.
        norms: `[layers]`, the squared norm of exact attention.
        residuals: `[layers, heads]`, the squared norm of what an anchor stored.
        int8_mse: `[layers]`, the relative squared error of INT8, or NaN if it was not tried.
        errors: `[layers, heads, branches, branches]`, the products of the branches' errors.
        far: `[layers, far groups]`, the squared size of each one's part, relative to the output.
        token_orders: the squared error of sparse attention in each order, if they were tried.
        probed: `[layers]`, zero where the first branch measured nothing, as if it was left out.
        stream_gains: `[layers]`, the part of those in `importance` that the errors do not hold.
    """

    guidance: Array
    norms: Array
    residuals: Array
    int8_mse: Array
    errors: Array
    far: Array
    token_orders: Array
    probed: Array
    stream_gains: Array


@dataclass(frozen=True)
class LayerHistory:
    """The history of all layers. Arrays are `[layers]` unless their shape is given.

    Positions (`..._at`) are in `sigmas.distance`, and NaN where there is none.

    Attributes:
        stretch: the token order.
        head_mse: `[layers, heads]`, the squared error of sparse attention at `PROBE_KEEP` in one
            CFG branch, relative to the layer's output. Other errors are multiples of it.
        cfg_gain: the squared error after guidance, over the layer's sum of `head_mse`.
        shared_cfg_gain: the same where the other branches take their leader's residual.
        int8_mse: the squared error that INT8 adds after guidance, relative to the output.
        drift: what a stored residual adds to `shared_cfg_gain` for a unit of distance.
        anchor_keep: `[layers, heads]`, the keep ratios of the stored anchor.
        far_weight: `[layers, far groups]`, each far group's part of the output.
        fetched_at: `[layers, far groups]`, where each was last computed.
        far_drift: the relative squared error of a stored part, a unit of distance later.
    """

    stretch: float
    head_mse: Array
    measured_at: Array
    cfg_gain: Array
    shared_cfg_gain: Array
    int8_mse: Array
    drift: Array
    anchored_at: Array
    anchor_keep: Array
    far_weight: Array
    fetched_at: Array
    far_drift: Array

    @classmethod
    def unknown(cls, layers: int, heads: int, stretch: float = 1.0) -> "LayerHistory":
        def filled(value: float, *shape: int) -> Array:
            return np.full((layers, *shape), value, dtype=float)

        return cls(
            stretch,
            head_mse=filled(_HUGE, heads),
            measured_at=filled(np.nan),
            cfg_gain=filled(1.0),
            shared_cfg_gain=filled(0.0),
            int8_mse=filled(_HUGE),
            drift=filled(fitted.FIRST_DRIFT),
            anchored_at=filled(np.nan),
            anchor_keep=filled(1.0, heads),
            far_weight=filled(0, 0),
            fetched_at=filled(0, 0),
            far_drift=filled(fitted.FIRST_FAR_DRIFT),
        )

    @classmethod
    def begin(cls, setup: Setup, sigma: float) -> "LayerHistory":
        """Before a first step at `sigma`. Only a trusted calibration knows anything by then."""
        history = cls.unknown(len(setup.learnt.budgets), setup.heads, setup.learnt.stretch)
        if setup.prior is None or not setup.trusts_prior:
            return history
        known = setup.prior.at(sigma)._asdict()
        del known["sigma"]
        return replace(history, **known, measured_at=distance(np.full(history.layers, sigma)))

    @property
    def layers(self) -> int:
        return len(self.head_mse)

    def mse_at(self, keep: Array) -> Array:
        """`[..., layers]`: the sum of `head_mse` at the keep ratios `[..., layers, heads]`."""
        return mse_at(self.head_mse, keep)

    def following(self, prior: Prior, previous_sigma: float, sigma: float) -> "LayerHistory":
        """With `head_mse` changed between two sigmas as it did in a calibration."""
        before, now = (prior.at(x).head_mse + _NEGLIGIBLE_MSE for x in (previous_sigma, sigma))
        return replace(self, head_mse=self.head_mse * (now / before))

    def without_cache(self) -> "LayerHistory":
        """Once all that the layers stored is gone."""
        return replace(
            self, anchored_at=self.anchored_at * np.nan, fetched_at=self.fetched_at * np.nan
        )


def mse_at(head_mse: Array, keep: Array) -> Array:
    """The sum of `head_mse` over the heads, at these keep ratios."""
    return (head_mse * (keep / PROBE_KEEP) ** -fitted.ERROR_DECAY).sum(-1)


def relative(squares: Array, norms: Array) -> Array:
    """`squares / norms`, which is huge and not NaN where either is not finite."""
    with np.errstate(all="ignore"):
        ratios = np.where(squares == 0, 0, squares / norms)
    return np.nan_to_num(ratios, nan=_HUGE).clip(0, _HUGE)


def _combined(errors: Array, weights: Array) -> Array:
    """`[layers]`: the squared norm of the branches' errors, added up with these weights."""
    return np.einsum("lhab,a,b->l", errors, weights, weights)


def guided_errors(plan: StepPlan, found: Measurements) -> Array:
    """`[layers]`: the relative error that each layer made in a step, as guidance magnifies it."""
    approximated = [layer.error is not None for layer in plan.layers]
    return np.sqrt(relative(_combined(found.errors, found.guidance), found.norms) * approximated)


def _weights_when_sharing(guidance: Array, calls: Sequence[CallRole]) -> Array:
    """The weight of each branch's sparse error, if every call takes its leader's residual.

    A leader is then exact, and a follower errs by its own error less its leader's.
    """
    by_call = np.split(guidance, np.cumsum([call.branches for call in calls])[:-1])
    weights = [each.copy() for each in by_call]
    for call, own in zip(calls, by_call, strict=True):
        weights[call.leader] -= own
    return np.concatenate(weights)


def learn(
    history: LayerHistory,
    plan: StepPlan,
    found: Measurements,
    calls: Sequence[CallRole],
    position: float,
) -> LayerHistory:
    """The history after a computed step at `position`, which ran by `plan`."""
    arrays = {name: x.copy() for name, x in vars(history).items() if isinstance(x, np.ndarray)}
    if found.far.shape != history.far_weight.shape:
        arrays |= {name: np.full(found.far.shape, np.nan) for name in ("far_weight", "fetched_at")}
    new = LayerHistory(history.stretch, **arrays)

    errors = relative(np.abs(found.errors), found.norms[:, None, None, None])
    errors *= np.sign(np.nan_to_num(found.errors, nan=1))
    guided = _combined(errors, found.guidance).clip(0)
    shared = _combined(errors, _weights_when_sharing(found.guidance, calls)).clip(0)
    residuals = relative(found.residuals, found.norms[:, None])
    # Each branch is rounded on its own, so guidance magnifies all of that error.
    int8_mse = found.int8_mse * (found.guidance @ found.guidance)
    np.copyto(new.int8_mse, int8_mse.clip(1 / _HUGE, _HUGE), where=~np.isnan(int8_mse))
    far_weight = np.sqrt(np.nan_to_num(found.far, nan=1))

    for layer, ran in enumerate(plan.layers):
        if found.probed[layer] and (ran.probes_sparse or ran.selects):
            by_head = residuals[layer] if ran.action == Action.ANCHOR else errors[layer, :, 0, 0]
            _update_errors(new, layer, ran, by_head, guided[layer], shared[layer])
            new.measured_at[layer] = position
        if ran.action == Action.REUSE or ran.reused_groups:
            _update_drift(new, layer, ran, float(guided[layer]))
        if ran.action == Action.ANCHOR and found.probed[layer]:
            new.anchored_at[layer], new.anchor_keep[layer] = position, ran.keep
        elif ran.action != Action.REUSE:
            new.anchored_at[layer] = np.nan
        fetched = np.ones(far_weight.shape[1], dtype=bool)
        fetched[[offset - 1 for band in ran.reused_groups for offset in band]] = False
        stored = layer < plan.storage.layers and ran.action != Action.SPARSE
        new.fetched_at[layer, fetched] = position if stored else np.nan
        new.far_weight[layer, fetched] = far_weight[layer, fetched]
    return _in_best_token_order(new, found.token_orders) if plan.tries_token_orders else new


def _update_errors(
    new: LayerHistory, layer: int, ran: LayerPlan, by_head: Array, guided: float, shared: float
) -> None:
    """`by_head` is the first branch's squared error, and the other two are after guidance."""
    keep = np.array(ran.keep or [PROBE_KEEP])
    measured = by_head * (keep / PROBE_KEEP) ** fitted.ERROR_DECAY
    least = _least_credible(np.array(ran.probed_mse or new.head_mse[layer])) if ran.keep else 0
    new.head_mse[layer] = np.maximum(measured, least)
    total = max(float(by_head.sum()), 1 / _HUGE)
    if ran.probes_sparse:
        new.cfg_gain[layer], new.shared_cfg_gain[layer] = guided / total, shared / total
    elif ran.action == Action.SPARSE:
        new.cfg_gain[layer] = guided / total
    else:
        new.shared_cfg_gain[layer] = guided / total


def _least_credible(expected: Array) -> Array:
    """The lowest `head_mse` to conclude from a sparse call, given what was `expected` of it.

    A head with sharp attention hardly errs until a key that it needs is left out. A small error
    therefore says little about a much smaller keep ratio, which is approached over several steps.
    """
    return np.where(expected < 1, expected / fitted.LARGEST_FALL, 0)  # more means unmeasured


def _update_drift(new: LayerHistory, layer: int, ran: LayerPlan, measured: float) -> None:
    """Scale the drifts that predicted `ran.error`, so that they give the `measured` square."""
    reused_anchor, without_drift = ran.action == Action.REUSE, 0.0
    if reused_anchor and ran.shares_selection:
        by_head = new.head_mse[layer] * (new.anchor_keep[layer] / PROBE_KEEP) ** -fitted.ERROR_DECAY
        without_drift = new.shared_cfg_gain[layer] * by_head.sum()
    if (predicted := (ran.error or 0) ** 2 - without_drift) > 1 / _HUGE:
        ratio = max(max(measured - without_drift, measured / 10) / predicted, 0.25)
        for drifts, used in ((new.drift, reused_anchor), (new.far_drift, bool(ran.reused_groups))):
            drifts[layer] = np.clip(drifts[layer] * ratio**used, 1e-3, _HUGE)


def _in_best_token_order(history: LayerHistory, errors: Array) -> LayerHistory:
    if not (np.isfinite(errors).all() and errors.min() > 0):
        return history
    gain = errors.min() / errors[STRETCHES.index(history.stretch)]
    return replace(
        history, stretch=STRETCHES[int(errors.argmin())], head_mse=history.head_mse * gain
    )

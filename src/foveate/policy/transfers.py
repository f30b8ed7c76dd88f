"""What a layer sends between nodes: in which precision, and which far groups it does not fetch."""

import math
from dataclasses import replace

import numpy as np

from foveate.ops.rounding import PARCEL_SHARE
from foveate.policy import fitted
from foveate.policy.layer_history import LayerHistory
from foveate.policy.plans import Action, LayerPlan
from foveate.policy.setup import Setup
from foveate.policy.storage import Band


def with_int8(setup: Setup, plan: LayerPlan, mse: float, price: float) -> LayerPlan:
    """`plan` with its transfers in INT8, if that saves more than its squared error `mse`."""
    error = fitted.CANCELLED * math.sqrt(mse)
    saved = (1 - PARCEL_SHARE) * (setup.exchange_cost + setup.far_cost * setup.storage.far)
    pays = setup.int8_transfers and price * error**2 < saved
    return replace(plan, transfer_error=error) if pays else plan


def _far_error(
    history: LayerHistory, layer: int, reused: tuple[Band, ...], position: float
) -> float:
    """The errors of far groups are alike, so they add up before they are squared."""
    groups = [offset - 1 for band in reused for offset in band]
    ages = (history.fetched_at[layer, groups] - position).clip(0)
    return float(history.far_weight[layer, groups] @ ages * history.far_drift[layer] ** 0.5)


def with_far_groups(
    setup: Setup, history: LayerHistory, layer: int, plan: LayerPlan, position: float, price: float
) -> LayerPlan:
    """`plan`, with those far groups taken from the cache that together save most."""
    # Stored states are over the keys of the action that made them.
    continues = Action.DENSE if np.isnan(history.anchored_at[layer]) else Action.REUSE
    if plan.action != continues or not np.isfinite(history.fetched_at[layer].sum() or np.nan):
        return plan
    bands = sorted(
        setup.storage.bands, key=lambda b: _far_error(history, layer, (b,), position) / len(b)
    )
    work = setup.costs.per_key * plan.mean_keep if plan.keep else 1.0
    transfer = setup.far_cost * (PARCEL_SHARE if plan.transfer_error else 1)
    each = max(transfer, work / (1 + history.far_weight.shape[1]))

    def cost(reused: tuple[Band, ...]) -> float:
        return price * _far_error(history, layer, reused, position) ** 2 - each * sum(
            map(len, reused)
        )

    if not (reused := min((tuple(bands[:n]) for n in range(len(bands) + 1)), key=cost)):
        return plan
    error = math.hypot(plan.error or 0, _far_error(history, layer, reused, position))
    return replace(plan, reused_groups=reused, error=error, probes_sparse=False)

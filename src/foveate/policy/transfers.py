"""What a layer sends between nodes: in how many bits, and which far groups it does not fetch."""

import math
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from foveate.ops.rounding import PARCEL_SHARE
from foveate.policy.plans import Action, LayerPlan, Setup
from foveate.policy.storage import Band

if TYPE_CHECKING:
    from foveate.policy.attention import Layers

_CANCELLED = 0.2  # rounding is random, so this share of it weighs as much as other errors


def with_rounding(setup: Setup, plan: LayerPlan, square: float, price: float) -> LayerPlan:
    """`plan` with its transfers in eight bits, if that saves more than their `square`d error."""
    error = _CANCELLED * math.sqrt(square)
    saved = (1 - PARCEL_SHARE) * (setup.exchange_cost + setup.far_cost * setup.storage.far)
    pays = setup.int8_transfers and price * error**2 < saved
    return replace(plan, rounding=error) if pays else plan


def _far_error(known: "Layers", layer: int, stale: tuple[Band, ...], at: float) -> float:
    """The errors of far groups are alike, so they add up before they are squared."""
    groups = [offset - 1 for band in stale for offset in band]
    ages = (known.fetched[layer, groups] - at).clip(0)
    return float(known.far[layer, groups] @ ages * known.far_drift[layer] ** 0.5)


def with_far_groups(
    setup: Setup, known: "Layers", layer: int, plan: LayerPlan, at: float, price: float
) -> LayerPlan:
    """`plan`, with those far groups taken from the cache that together save most."""
    # Stored states are over the keys of the action that made them.
    continues = Action.DENSE if np.isnan(known.anchored[layer]) else Action.REUSE
    if plan.action != continues or not np.isfinite(known.fetched[layer].sum() or np.nan):
        return plan
    bands = sorted(setup.storage.bands, key=lambda b: _far_error(known, layer, (b,), at) / len(b))
    work = setup.costs.per_key * fmean(plan.keep) if plan.keep else 1.0
    transfer = setup.far_cost * (PARCEL_SHARE if plan.rounding else 1)
    each = max(transfer, work / (1 + known.far.shape[1]))

    def cost(stale: tuple[Band, ...]) -> float:
        return price * _far_error(known, layer, stale, at) ** 2 - each * sum(map(len, stale))

    if not (stale := min((tuple(bands[:n]) for n in range(len(bands) + 1)), key=cost)):
        return plan
    error = math.hypot(plan.error or 0, _far_error(known, layer, stale, at))
    return replace(plan, stale=stale, error=error, trial=False)

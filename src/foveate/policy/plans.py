"""What the policy is told, and what it answers."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foveate.policy.budget import Budget
from foveate.policy.config import Config
from foveate.policy.costs import Costs
from foveate.policy.priors import Prior
from foveate.policy.storage import Band, Storage

Array = NDArray[np.float64]


class Action(StrEnum):
    """What a layer's attention does."""

    DENSE = "dense"
    ANCHOR = "anchor"  # dense; it also selects keys, and stores what sparse attention misses
    REUSE = "reuse"  # sparse over stored keys, plus what their anchor missed
    SPARSE = "sparse"  # sparse over keys that it selects now


@dataclass(frozen=True)
class LayerPlan:
    """One layer's attention in one step.

    Attributes:
        keep: each head's share of the keys, unless it is dense.
        reason: why it is dense.
        error: the relative error that is expected of it, if any is known.
        trial: though dense, it tries sparse attention on a few queries.
        lends: only the first guidance branch selects and anchors; the others reuse that.
        stale: the far groups of ranks whose stored states it uses.
        int8: its sparse attention has q and k in eight bits.
        rounding: if not 0, it sends eight bits between nodes, and this counts as their error.
        price: if it has one, its trial comes first, and `attention.settled` then plans it.
    """

    action: Action
    keep: tuple[float, ...] = ()
    reason: str = ""
    error: float | None = None
    trial: bool = False
    lends: bool = False
    stale: tuple[Band, ...] = ()
    int8: bool = False
    rounding: float = 0.0
    price: float | None = None


@dataclass(frozen=True)
class StepPlan:
    """One step, for all of its guidance branches.

    Attributes:
        layers: empty if the step is forecast, and the model does not run.
        stretch: the token order.
        blend: the step's output, as weights on the last outputs that the model computed, this
            step's included. Empty for the model's own output.
        measures: the layers measure their errors.
        by_content, repairs: as in `Setup`.
        surveys: they also try every token order.
        weight: what a relative error of attention at this step does to the final latents.
    """

    layers: tuple[LayerPlan, ...]
    stretch: float = 1.0
    blend: tuple[float, ...] = ()
    measures: bool = False
    by_content: bool = False
    repairs: bool = False
    surveys: bool = False
    weight: float = 0.0
    storage: Storage = field(default_factory=Storage)

    def with_layer(self, layer: int, plan: LayerPlan) -> "StepPlan":
        return replace(self, layers=(*self.layers[:layer], plan, *self.layers[layer + 1 :]))

    def for_branch(self, branch: int) -> "StepPlan":
        """The plan as one branch follows it."""
        if branch == 0:
            return self
        layers = tuple(
            replace(plan, action=Action.REUSE) if plan.lends and plan.keep else plan
            for plan in self.layers
        )
        return replace(self, layers=layers, surveys=False)


def all_dense(layers: int, reason: str, stretch: float) -> StepPlan:
    return StepPlan((LayerPlan(Action.DENSE, reason=reason),) * layers, stretch)


class Learnt(NamedTuple):
    """What training has found: a token order and, for each layer, its shares of keys.

    `obstacles` says why a layer's predictors cannot be used.
    """

    stretch: float
    budgets: tuple[Budget | None, ...]
    obstacles: tuple[str | None, ...]


@dataclass(frozen=True)
class Rules:
    """The choices that the policy may make. The benchmark leaves each out to show its worth."""

    forecasts: bool = True
    corrections: bool = True
    anchors: bool = True
    sharing: bool = True
    uneven_heads: bool = True
    weighting: bool = True
    order_by_content: bool = True
    eight_bits: bool = True
    repair: bool = True


class Setup(NamedTuple):
    """What stays the same through a request.

    Attributes:
        reuses: results of earlier steps may be used.
        stores: there may be a cache, if only for what the guidance branches share in a step.
        shares: the guidance branches can use one anchor.
        far_cost: the time to fetch one far group's keys, as `Costs` counts it.
        exchange_cost: the same for the exchange of heads with other nodes.
        prior: a calibration's measurements. If they are `trusted`, the request need not try
            sparse attention before it uses it.
        records: the measurements are wanted for their own sake, as by a calibration.
        by_content: sparse attention takes its keys in their order by content.
        repairs: its systematic error is fitted on exact queries, and taken off.
        int8: it may use eight bits.
        int8_transfers: so may transfers between nodes.
        hurries: the steps are few and have one branch, so none can be spent on trials alone.
    """

    config: Config
    rules: Rules
    costs: Costs
    learnt: Learnt
    heads: int
    reuses: bool
    stores: bool
    storage: Storage = Storage()
    shares: bool = False
    far_cost: float = 0.0
    exchange_cost: float = 0.0
    prior: Prior | None = None
    trusted: bool = False
    records: bool = False
    by_content: bool = False
    repairs: bool = False
    int8: bool = False
    int8_transfers: bool = False
    hurries: bool = False


class StepInfo(NamedTuple):
    """A denoising step, as it is known before it runs.

    Attributes:
        levels: its noise level, and those of the steps to come.
        steps: in the whole schedule.
        calls: of the model in the step before: one for each guidance branch, unless batched.
        smooth: the latents have moved little since then.
        follows: the sampler moved them by the model's outputs, and added no noise.
        earlier: how many steps its trajectory has had.
    """

    levels: tuple[float, ...]
    steps: int
    calls: int = 1
    smooth: bool = False
    follows: bool = False
    earlier: int = 0


class Measurements(NamedTuple):
    """What a computed step showed. A *branch* is a guidance branch, batched or not.

    Attributes:
        guidance: `[branches]`, the weights by which the sampler adds them up.
        outputs: `[steps, branches, steps, branches]`, mean products of the last computed outputs.
        norms: `[layers]`, the squared norm of exact attention on the probed queries.
        residuals: `[layers, heads]`, there, of what an anchor stored.
        rounding: `[layers]`, the relative squared error of eight bits, or NaN if none were tried.
        errors: `[layers, heads, branches, branches]`, there, products of the branches' errors.
        far: `[layers, far groups]`, the squared size of each one's part, relative to the output.
        orders: the squared error of sparse attention in each token order, after a survey.
        probed: `[layers]`, zero where the first branch measured nothing, as if it was left out.
    """

    guidance: Array
    outputs: Array
    norms: Array
    residuals: Array
    rounding: Array
    errors: Array
    far: Array
    orders: Array
    probed: Array

"""What the policy answers: frozen plans for a step and for each of its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from foveate.policy.budget import Budget
from foveate.policy.reasons import Reason
from foveate.policy.storage import Band, Storage


class Action(StrEnum):
    """What a layer's attention does."""

    DENSE = "dense"
    SPARSE = "sparse"  # sparse over keys that it selects now
    ANCHOR = "anchor"  # dense; it also selects keys, and stores what sparse attention misses
    REUSE = "reuse"  # sparse over an anchor's keys, plus what that anchor stored
    PROBE_THEN_DECIDE = "probe"  # tries sparse attention on a few queries, and is then planned


@dataclass(frozen=True)
class LayerPlan:
    """One layer's attention in one step.

    Attributes:
        keep: each head's keep ratio. It is empty for a dense layer.
        reason: why the layer attends to all keys, if it does.
        error: the relative error that is expected of it, if any is known.
        probes_sparse: it also tries sparse attention on a few queries, to measure that error.
        shares_selection: only the leading CFG branch selects and anchors; the others reuse that.
        reused_groups: the far groups of ranks whose stored states it uses, and does not fetch.
        int8: its sparse attention has q and k in INT8.
        transfer_error: if not 0, it sends INT8 between nodes, and this counts as the error of that.
        prices: for `PROBE_THEN_DECIDE`, the time that a squared error of 1 is worth, in this step
            and in each later one.
        later_saving: the time that such a layer, once it has decided, expects to save in those.
        probed_mse: each head's squared error in the probe by which such a layer has decided.
    """

    action: Action
    keep: tuple[float, ...] = ()
    reason: Reason | None = None
    error: float | None = None
    probes_sparse: bool = False
    shares_selection: bool = False
    reused_groups: tuple[Band, ...] = ()
    int8: bool = False
    transfer_error: float = 0.0
    prices: tuple[float, ...] = ()
    later_saving: float = 0.0
    probed_mse: tuple[float, ...] = ()

    @property
    def mean_keep(self) -> float:
        return fmean(self.keep or [1.0])

    @property
    def selects(self) -> bool:
        return self.action in (Action.SPARSE, Action.ANCHOR)

    @property
    def is_exact(self) -> bool:
        """Whether its output is that of dense attention."""
        return self.action in (Action.DENSE, Action.ANCHOR) and not self.reused_groups


def dense_layer(reason: Reason) -> LayerPlan:
    return LayerPlan(Action.DENSE, reason=reason)


@dataclass(frozen=True)
class StepPlan:
    """The attention of one computed step, for all of its CFG branches.

    Attributes:
        stretch: the token order.
        measures: the layers measure any errors, and may use the request's cache.
        by_content, repairs: as in `Setup`.
        tries_token_orders: a few layers also try every token order.
        error_weight: what a relative error of attention at this step does to the final latents.
        spare_time: what its probes may take beyond what they save, summed over the layers.
    """

    layers: tuple[LayerPlan, ...]
    stretch: float = 1.0
    measures: bool = False
    by_content: bool = False
    repairs: bool = False
    tries_token_orders: bool = False
    error_weight: float = 0.0
    spare_time: float = 0.0
    storage: Storage = field(default_factory=Storage)

    def with_layers(self, changed: Mapping[int, LayerPlan]) -> "StepPlan":
        layers = (changed.get(index, plan) for index, plan in enumerate(self.layers))
        return replace(self, layers=tuple(layers))

    def for_later_call(self, follows: bool, repeats: bool) -> "StepPlan":
        """The plan for any call of the step but its first.

        Args:
            follows: another CFG branch has led, and has stored what the two may share.
            repeats: this branch has run in this step already, as under Heun's sampler.
        """

        def layer(plan: LayerPlan) -> LayerPlan:
            shared = follows and plan.shares_selection and plan.keep
            if shared or (repeats and plan.action == Action.ANCHOR):
                plan = replace(plan, action=Action.REUSE)
            return replace(plan, probes_sparse=False) if repeats else plan

        return replace(self, layers=tuple(map(layer, self.layers)), tries_token_orders=False)


def all_dense(layers: int, reason: Reason, stretch: float) -> StepPlan:
    return StepPlan((dense_layer(reason),) * layers, stretch)


class Learnt(NamedTuple):
    """What training has found: a token order and, for each layer, its keep ratios.

    `obstacles` says why a layer's predictors cannot be used.
    """

    stretch: float
    budgets: tuple[Budget | None, ...]
    obstacles: tuple[Reason | None, ...]

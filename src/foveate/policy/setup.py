"""What a request may use. It follows from the settings and the host, and lasts for all steps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from foveate.policy import costs, fitted, training
from foveate.policy.config import Config, error_budget, is_dense
from foveate.policy.costs import Costs
from foveate.policy.plans import Learnt
from foveate.policy.priors import Prior
from foveate.policy.reasons import Reason
from foveate.policy.shapes import CallShape, Device
from foveate.policy.storage import Needs, ResidentBytes, Room, Storage, plan_storage, room_for


@dataclass(frozen=True)
class Rules:
    """The choices that the policy may make. The benchmark leaves each out to show its worth."""

    forecasts: bool = True
    corrections: bool = True
    last_step: bool = True
    anchors: bool = True
    sharing: bool = True
    uneven_heads: bool = True
    weighting: bool = True
    order_by_content: bool = True
    order_by_head: bool = True
    int8: bool = True
    repair: bool = True


class Host(NamedTuple):
    """The circumstances in which a model is called.

    Attributes:
        in_request: the calls have a known end, at which stored results can be freed.
        other_cache: another library's step cache is on.
        nodes: how many share the video, or 0 without a process group.
        guided: a step may have several CFG branches.
        selects_single_keys: as in the `AttentionBackend` that it has.
    """

    in_request: bool
    gradients: bool
    other_cache: bool
    nodes: int
    guided: bool
    selects_single_keys: bool = True


class CallRole(NamedTuple):
    """One of the model calls of a step.

    Attributes:
        branches: the CFG branches in its batch.
        leader: the index of the first call that it may share attention with, or its own index.
    """

    branches: int
    leader: int


class RankLoad(NamedTuple):
    """The most that a rank attends for, and the count of `far` groups of ranks in other nodes.

    The costs are as in `Setup`.
    """

    tokens: int
    heads: int
    far: int = 0
    far_cost: float = 0.0
    exchange_cost: float = 0.0


class Setup(NamedTuple):
    """What stays the same through a request, for one model and size of video.

    Attributes:
        reuse_obstacle: why results of earlier steps may not be used.
        cache_obstacle: why nothing may be stored, not even for the other CFG branches of a step.
        share_across_cfg: some CFG branches can use the anchor of another.
        far_cost: the time to fetch one far group's keys, as `Costs` counts it.
        exchange_cost: the same for the exchange of heads with other nodes.
        prior: a calibration's measurements. If the request `trusts_prior`, it need not try
            sparse attention before it uses it.
        records: the measurements are wanted for their own sake, as by a calibration.
        by_content: sparse attention takes its keys in their order by content, and makes the
            weighted selection among them. If the `rules` allow, each head has its own token order.
        repairs: its systematic error is fitted on exact queries, and taken off.
        int8: it may have q and k in INT8.
        int8_transfers: transfers between nodes may be in INT8.
        may_decide_in_layer: a layer may wait for its probe, and be planned by the result.
        probe_before_first_step: no CFG magnifies what a probe finds, so a layer may use its probe
            to be sparse in the first step.
        left_out: why the `rules` leave any choice out.
        forced_steps: for a benchmark, the steps to compute whatever their errors.
    """

    config: Config
    rules: Rules
    costs: Costs
    learnt: Learnt
    heads: int
    reuse_obstacle: Reason | None = None
    cache_obstacle: Reason | None = None
    storage: Storage = Storage()
    share_across_cfg: bool = False
    far_cost: float = 0.0
    exchange_cost: float = 0.0
    prior: Prior | None = None
    trusts_prior: bool = False
    records: bool = False
    by_content: bool = False
    repairs: bool = False
    int8: bool = False
    int8_transfers: bool = False
    may_decide_in_layer: bool = False
    probe_before_first_step: bool = False
    left_out: Reason = Reason.DISABLED_BY_RULES
    forced_steps: frozenset[int] | None = None

    @property
    def reuses(self) -> bool:
        return self.reuse_obstacle is None

    @property
    def sparse_obstacle(self) -> Reason | None:
        return training.obstacle(self.config, self.costs)

    @property
    def has_fixed_plan(self) -> bool:
        """Whether every step attends alike, so that nothing needs to be measured."""
        if self.config.dispatch == "trained":
            return True
        return not self.reuses and (self.config.dispatch != "auto" or bool(self.sparse_obstacle))

    @property
    def may_share_as_trained(self) -> bool:
        """Whether the CFG branches of a model that was trained sparse may select their keys once.

        CFG magnifies what the branches' selections differ by, so sharing one brings the video
        nearer to that of dense attention. It does change the video, which the tolerance must allow.
        """
        allowed = self.reuses and error_budget(self.config) >= fitted.TRAINED_SHARING
        is_trained = self.config.dispatch == "trained" and self.sparse_obstacle is None
        return is_trained and allowed and self.rules.sharing


def plans_by_step(config: Config, in_request: bool) -> bool:
    """Whether a call without training counts as a denoising step. If not, its plan is fixed."""
    return in_request or (config.dispatch == "auto" and not is_dense(config))


def storing_obstacle(in_request: bool, gradients: bool, other_cache: bool) -> Reason | None:
    """Why no result may outlive its call. The arguments are as in `Host`."""
    if not in_request:
        return Reason.NO_REQUEST
    if gradients:
        return Reason.GRADIENTS_ENABLED
    return Reason.OTHER_CACHE if other_cache else None


def reuse_setting_obstacle(config: Config, tokens: int | None = None) -> Reason | None:
    """Why the settings rule reuse out. `tokens` is None if the host itself asks for forecasts."""
    if config.reuse is not None:
        return None if config.reuse else Reason.REUSE_OFF
    is_automatic = config.dispatch == "auto" and config.mass is None
    if not (is_automatic or config.dispatch == "trained") or is_dense(config):
        return Reason.REUSE_OFF
    return Reason.SEQUENCE_TOO_SHORT if tokens is not None and tokens < costs.SHORTEST else None


def decide_setup(
    config: Config, rules: Rules, shape: CallShape, plain_costs: Costs, learnt: Learnt, host: Host
) -> Setup:
    """The setup before there is a cache, which `with_cache` adds once a step's calls are known."""
    left_out = Reason.DISABLED_BY_RULES
    if not host.selects_single_keys:
        lacking = "anchors", "sharing", "uneven_heads", "order_by_content"
        rules, left_out = replace(rules, **dict.fromkeys(lacking, False)), Reason.BLOCK_KERNEL
    cache_obstacle = storing_obstacle(host.in_request, host.gradients, host.other_cache)
    by_settings = reuse_setting_obstacle(config, shape.tokens)
    reuse_obstacle = by_settings or cache_obstacle
    # Ranks select among keys that lie apart, and without reuse one process must equal them.
    refines = config.dispatch == "auto" and not (host.nodes or by_settings or host.gradients)
    # A model that was trained with the tail has learnt it in cubes.
    by_content = refines and rules.order_by_content and not any(learnt.budgets)
    repairs = refines and rules.repair
    return Setup(
        config,
        rules,
        plain_costs.including(by_content, repairs),
        learnt,
        shape.heads,
        reuse_obstacle,
        cache_obstacle,
        by_content=by_content,
        repairs=repairs,
        int8=refines and rules.int8 and plain_costs.saved_by_int8(1) > 0,
        int8_transfers=reuse_obstacle is None and rules.int8 and host.nodes > 1,
        may_decide_in_layer=refines,
        probe_before_first_step=refines and not host.guided,
        left_out=left_out,
    )


def has_followers(calls: Sequence[CallRole]) -> bool:
    return any(call.leader != index for index, call in enumerate(calls))


def leading_share(calls: Sequence[CallRole]) -> float:
    """The share of a step's CFG branches that are in leading calls."""
    leading = (call.branches for index, call in enumerate(calls) if call.leader == index)
    return sum(leading) / sum(call.branches for call in calls)


def with_cache(
    setup: Setup,
    shape: CallShape,
    device: Device,
    calls: Sequence[CallRole],
    load: RankLoad,
    resident: ResidentBytes,
    other_caches: Iterable[Storage],
) -> Setup:
    """`setup`, with a cache for the `calls` that a rank runs one after another in a step.

    `shape` is that of the first call. The cache gets what the `resident` models and the request's
    `other_caches` leave.
    """
    share_across_cfg = setup.rules.sharing and has_followers(calls)
    may_be_sparse = setup.sparse_obstacle is None
    batches = sum(call.branches for call in calls) / calls[0].branches
    anchors = batches * leading_share(calls) if share_across_cfg else batches
    rows, stores = shape.batch * load.heads * load.tokens, setup.reuses and not setup.has_fixed_plan
    orders = (4 * rows + 8 * load.heads) * setup.by_content
    needs = Needs(
        rows,
        shape.head_dim,
        shape.itemsize,
        selection=shape.selection_bytes(load.heads, load.tokens) + orders,
        anchors=anchors if may_be_sparse and setup.rules.anchors and stores else 0,
        branches=len(calls),
        far=load.far if stores else 0,
        shares_selection=may_be_sparse and share_across_cfg,
    )
    room = room_for(setup.config, device, shape, resident)
    for other in other_caches:
        room = Room(room.device - other.used.device, room.host - other.used.host)
    transfers = load.exchange_cost + load.far * load.far_cost
    before = setup.exchange_cost + load.far * setup.far_cost
    return setup._replace(
        costs=setup.costs._replace(other=setup.costs.other + transfers - before),
        storage=plan_storage(needs, shape.layers, room),
        share_across_cfg=share_across_cfg,
        far_cost=load.far_cost,
        exchange_cost=load.exchange_cost,
    )


def unused_storage(
    setup: Setup, calls: Sequence[CallRole], obstacle: Reason | None
) -> tuple[Reason | None, Reason | None]:
    """Why CFG branches share no attention, and why there is no cache. None where that is not so.

    `obstacle` says why no cache was fitted. A step with one branch has nothing to share.
    """
    storage, dense = setup.storage, setup.sparse_obstacle
    uncached = unshared = None
    if setup.config.dispatch == "trained" and not dense:
        uncached = Reason.AS_TRAINED
    elif not storage.layers:
        by_rules = None if setup.rules.anchors else setup.left_out
        uncached = dense or setup.reuse_obstacle or obstacle or by_rules or Reason.NO_ROOM
    if len(calls) > 1 and not (
        setup.share_across_cfg and (storage.layers or storage.selection_layers)
    ):
        by_rules = None if setup.rules.sharing else setup.left_out
        fixed = None
        if setup.has_fixed_plan and not setup.may_share_as_trained:
            fixed = setup.reuse_obstacle or by_rules or Reason.CHANGES_TRAINED_VIDEO
        differ = None if has_followers(calls) else Reason.BRANCHES_DIFFER
        unshared = dense or fixed or obstacle or by_rules or differ or Reason.NO_ROOM
    return unshared, uncached

"""The ranks that share one video, and how they agree on the layout of each pass."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from foveate.devices import Architecture
from foveate.distributed import agreement
from foveate.distributed.division import Division
from foveate.distributed.parts import Parts
from foveate.distributed.transport import Transport
from foveate.ops.attention import DEFAULT_KEEP
from foveate.ops.backends import HOPPER, TRITON
from foveate.ops.order import Grid
from foveate.ops.selector import Selector
from foveate.policy import layout_costs
from foveate.policy.balance import by_index, shard_sizes
from foveate.policy.cluster import Cluster
from foveate.policy.config import Config
from foveate.policy.layout_costs import Block, Job
from foveate.policy.layouts import Choice, choose
from foveate.policy.plans import StepPlan
from foveate.policy.priors import Digest
from foveate.policy.setup import RankLoad
from foveate.policy.shapes import CallShape, Device
from foveate.policy.splits import Split, named_splits
from foveate.policy.timings import NamedTimings

_MOVED = 0.02  # of the keys that are fetched; less is not worth a new plan


class Group:
    """The ranks that share a video.

    A *team* is the ranks that run one pass: all of them, or half for each CFG branch.
    """

    def __init__(self, group: dist.ProcessGroup | DeviceMesh | Transport, config: Config) -> None:
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if not isinstance(group, (dist.ProcessGroup, Transport)):
            raise TypeError(
                "group must be a process group that this rank is in, or a DeviceMesh of one "
                f"dimension, not {type(group).__name__}"
            )
        self.everyone = group.uncounted if isinstance(group, Transport) else Transport.of(group)
        self.layout = config.layout
        self.cluster = Cluster.load(config.cluster)
        self.nodes = self.cluster.nodes_of(self.everyone.global_ranks) or ()
        self.splits_guidance = config.split_guidance and self.everyone.count > 1
        for halved in {False, self.splits_guidance}:
            for members in self.teams(halved):
                named_splits(self.layout, len(members))
        self.last: Division | None = None
        self.cap = config.remote_keys or 1.0
        self._weakest: list[float] | None = None
        self._timings: str | None = None
        self._independent_groups: dict[int, dict[Split, float]] = {}

    def teams(self, halved: bool) -> tuple[tuple[int, ...], ...]:
        return by_index(self.everyone.count, 1 + halved)

    @property
    def half(self) -> int:
        """Which CFG branch this rank runs when the branches are split."""
        return int(self.everyone.rank not in self.teams(True)[0])

    def check_job(
        self, settings: str, inputs: Mapping[str, Tensor], weights: Digest, device: torch.device
    ) -> None:
        """Raise on every rank if any of them has other settings, shapes or weights."""
        agreement.same_job(self.everyone, settings, inputs, weights, device)

    def weakest(self, own: Device, device: torch.device) -> Device:
        """The least that any rank's GPU offers, so that all plan alike. `own` is this rank's."""
        if self._weakest is None:
            offered = own.architecture is Architecture.HOPPER, own.flops or 0, own.memory or 0
            nodes, self._weakest = agreement.surroundings(self.everyone, device, offered)
            self.nodes = self.nodes or nodes
            if (memory := self._weakest[2]) and "card" not in self.cluster.model_fields_set:
                known = self.cluster.card.model_copy(update={"memory_gib": memory / 2**30})
                self.cluster = self.cluster.model_copy(update={"card": known})
        all_hopper, flops, memory = self._weakest
        backend = TRITON if own.backend is HOPPER and not all_hopper else own.backend
        architecture = Architecture.HOPPER if all_hopper else Architecture.OTHER
        return Device(backend, flops or None, memory or None, architecture)

    def first_timings(self, own: NamedTimings | None, device: torch.device) -> NamedTimings | None:
        """The first rank's kernel times, so that all ranks make the same plans."""
        if self._timings is None:
            self._timings = agreement.first_text(
                self.everyone, own.as_text() if own else "", device
            )
        return NamedTimings.from_text(self._timings) if self._timings else None

    def _job(self, shape: CallShape, unit: int, members: Sequence[int], backward: bool) -> Job:
        nodes = tuple(self.nodes[rank] for rank in members)
        shards = shard_sizes(shape.tokens, len(members), unit)
        sizes = shape.batch, shape.head_dim, shape.itemsize, shape.text
        return Job(self.cluster, nodes, shards, *sizes, backward=backward)

    def _choose(self, job: Job, block: Block) -> Choice:
        return choose(job, block, named_splits(self.layout, len(job.nodes)))

    def largest_load(
        self, shape: CallShape, groups: Sequence[int], halved: bool
    ) -> RankLoad | None:
        """The most that any rank attends for, in the layout of passes that use a cache.

        `groups` has each layer's number of queries in a group.

        None if the teams see different counts of far groups, and so could not follow one plan.
        """
        shares = []
        for members in self.teams(halved):
            job = self._job(shape, max(groups), members, False)
            split, owned, *_ = self._choose(job, layout_costs.reusing_block(shape.heads))
            rows = (split.row(part) for part in range(split.parts))
            tokens = max(sum(job.shards[rank] for rank in row) for row in rows)
            far = split.parts // split.ring(job.nodes) - 1
            costs = layout_costs.costs_between_nodes(job, split)
            shares.append(RankLoad(tokens, max(1, *map(len, owned)), far, *costs))
        return max(shares) if len({share.far for share in shares}) == 1 else None

    def divide(
        self,
        shape: CallShape,
        grid: Grid,
        plan: StepPlan,
        selectors: Sequence[Selector],
        halved: bool,
        backward: bool,
        inputs: Mapping[str, Tensor],
        device: torch.device,
    ) -> Division:
        """Lay out a pass. Every rank raises if any has another `plan` or other `inputs`."""
        teams, team = self.teams(halved), self.half if halved else 0
        blocks = [self._block(shape, plan, *each) for each in enumerate(selectors)]
        unit = max(selector.group for selector in selectors)
        job = self._job(shape, unit, teams[team], backward)
        choices = [self._choose(job, block) for block in blocks]

        fetches = self.last.fetches if self.last else ()
        counts = [n for each in fetches for n in (each.fetched, each.remote)]
        decided = [
            (x.action, x.probes_sparse, x.reused_groups, x.transfer_error > 0) for x in plan.layers
        ]
        digest = agreement.digest(repr([plan.stretch, decided, [each[:2] for each in choices]]))
        news = [digest, *(counts or [0] * 2 * len(blocks))]
        heard = agreement.same_inputs(self.everyone, inputs, news, device)
        if any(len(set(heard[list(members), 0].tolist())) > 1 for members in teams):
            raise ValueError("the ranks of a group made different plans; give all one cluster file")
        self._learn(heard[:, 1:].sum(0).view(-1, 2).tolist())
        widest = shard_sizes(shape.tokens, len(teams[-1]), unit)[0]
        shards = Parts.of_shards(grid, plan.stretch, job.shards)
        layers = blocks, choices, [layer.transfer_error > 0 for layer in plan.layers]
        division = Division(self.everyone, teams, team, job, shards, widest, *layers)
        if self.last is not None:
            division.expect_as(self.last)
        self.last = division
        return division

    def _block(self, shape: CallShape, plan: StepPlan, layer: int, selector: Selector) -> Block:
        if layer < plan.storage.layers:  # a cache is laid out as the ranks are, so they must stay
            return layout_costs.reusing_block(shape.heads)
        if not (keep := plan.layers[layer].keep):
            return Block(shape.heads)
        shares = tuple(share or DEFAULT_KEEP for share in keep)  # `mass` finds them on the device
        rank = None if selector.weights is None else selector.weights.shape[-1]
        # A shared selection needs one layout in all branches, whatever is learnt in between.
        independent = (
            ()
            if plan.layers[layer].shares_selection
            else tuple(self._independent_groups.get(layer, {}).items())
        )
        return Block(shape.heads, shares, selector.group, rank, self.cap, independent)

    def _learn(self, counts: list[list[float]]) -> None:
        """Tell later plans how many keys the last pass had to fetch."""
        if self.last is None:
            return
        layers = zip(self.last.blocks, self.last.choices, counts, strict=True)
        for layer, (block, choice, (fetched, remote)) in enumerate(layers):
            if remote and block.keep_ratios is not None:
                independent = self._independent_groups.setdefault(layer, {})
                found = layout_costs.independent_groups_for(block.keep_ratios, fetched / remote)
                known = independent.get(choice.split)
                if known is None or abs(found / known - 1) > _MOVED:
                    independent[choice.split] = found

    def sent(self) -> tuple[int, int]:
        """The bytes that this rank has sent around attention: in all, and to other nodes."""
        sent, own = self.everyone.sent, self.everyone.rank
        beyond = (count for rank, count in sent.items() if self.nodes[rank] != self.nodes[own])
        return sent.total(), sum(beyond)

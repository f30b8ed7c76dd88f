"""The ranks that share one video. For each pass it shards the tokens and plans every block."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from foveate.ops.attention import DEFAULT_KEEP
from foveate.parallel import agreement, costs
from foveate.parallel.balance import by_index, shard_sizes
from foveate.parallel.cluster import Cluster
from foveate.parallel.costs import Block, Job
from foveate.parallel.exchange import Exchange, OwnHeads, Route, route_for
from foveate.parallel.parts import Parts
from foveate.parallel.planner import Choice, choose
from foveate.parallel.sites import Fetches, HeadSite, PartSite
from foveate.parallel.splits import Split, named_splits
from foveate.parallel.wire import Wire, patiently
from foveate.sparsity import table
from foveate.sparsity.config import Config
from foveate.sparsity.dispatcher import Pass
from foveate.sparsity.visit import Visit

_MOVED = 0.02  # of the keys that are fetched; less is not worth a new plan


class Context:
    """A *team* is the ranks that run one pass: all of them, or half for each guidance branch."""

    def __init__(self, group: Any, config: Config, heads: int, head_dim: int) -> None:
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a process group that this rank is in, or a DeviceMesh of one "
                f"dimension, not {type(group).__name__}"
            )
        self.group, self.config, self.heads, self.head_dim = group, config, heads, head_dim
        self.everyone = Wire.of(group)
        self.cluster = Cluster.load(config.cluster)
        self.nodes = self.cluster.nodes_of(tuple(dist.get_process_group_ranks(group))) or ()
        for halved in {False, config.split_guidance and self.everyone.count > 1}:
            for members in self._teams(halved):
                self._splits(len(members))
        self.teams, self.team = self._teams(False), 0
        self.job: Job
        self.shards: Parts
        self.blocks: list[Block] = []
        self.choices: list[Choice] = []
        self._surveyed = False
        self._costs: dict[table.Work, table.Costs] = {}
        self._fetches: list[Fetches] = []
        self._crowds: dict[int, dict[Split, float]] = {}

    def _teams(self, halved: bool) -> tuple[tuple[int, ...], ...]:
        return by_index(self.everyone.count, 1 + halved)

    def _splits(self, ranks: int) -> tuple[Split, ...]:
        return named_splits(self.config.layout, ranks)

    @property
    def wire(self) -> Wire:
        return self.everyone.among(self.teams[self.team])

    @property
    def half(self) -> int:
        return int(self.everyone.rank not in self._teams(True)[0])

    def begin(self, settings: str, given: Mapping[str, Tensor], device: Any, halved: bool) -> None:
        """Start a pass. Every rank raises if any has other settings or shapes."""
        agreement.same_job(self.group, f"{settings}, {halved=}", given, device)
        if not self._surveyed:
            nodes, memory = agreement.surroundings(self.group, device)
            self.nodes, self._surveyed = self.nodes or nodes, True
            if memory and "card" not in self.cluster.model_fields_set:
                card = self.cluster.card.model_copy(update={"memory_gib": memory / 2**30})
                self.cluster = self.cluster.model_copy(update={"card": card})
        self.teams = self._teams(halved)
        self.team = self.half if halved else 0

    def costs(self, work: table.Work) -> table.Costs:
        """For a rank's share of the heads, and the worst that any rank measured."""
        work = work._replace(lanes=-(-work.lanes // len(self.teams[0])))
        if work not in self._costs:
            own = torch.tensor(table.costs(work), device=work.device)
            limit, fits, reused = agreement.gathered(self.group, own).amin(0).tolist()
            self._costs[work] = table.Costs(limit, bool(fits), reused)
        return self._costs[work]

    def add(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of `x` over this team, and over all ranks."""
        sums = x.new_zeros(len(self.teams), *x.shape)
        sums[self.team] = x
        with patiently():
            dist.all_reduce(sums, group=self.group)
        return sums[self.team], sums.sum(0)

    def _block(self, number: int, visit: Visit) -> Block:
        if visit.keep is None:
            return Block(self.heads)
        # With `mass`, the shares are found on the device.
        shares = tuple(share or DEFAULT_KEEP for share in visit.shares or ())
        weights, crowds = visit.selector.weights, tuple(self._crowds.get(number, {}).items())
        rank = None if weights is None else weights.shape[-1]
        cap = self.config.remote_keys or 1.0
        return Block(self.heads, shares, visit.selector.group, rank, cap, crowds)

    def arrange(
        self,
        now: Pass,
        stretch: float,
        visits: Sequence[Visit],
        given: Mapping[str, Tensor],
        blocks: Sequence[Block] | None = None,
    ) -> list[Route | None]:
        """Plan the pass, and move each visit to its site. Ranks with other inputs all raise.

        `blocks` describes the work, if the visits' own shares are not to decide.
        """
        wire, earlier = self.wire, list(zip(self.blocks, self.choices, strict=True))
        self.blocks = list(blocks or (self._block(*pair) for pair in enumerate(visits)))
        unit = max(visit.selector.group for visit in visits)
        shards = shard_sizes(math.prod(now.grid), wire.count, unit)
        self.shards = Parts.of_shards(now.grid, stretch, shards)
        self._unit, nodes = unit, tuple(self.nodes[rank] for rank in wire.members)
        text = 0 if now.text_mask is None else now.text_mask.shape[1]
        sizes = now.batch, self.head_dim, now.dtype.itemsize, text
        self.job = Job(self.cluster, nodes, shards, *sizes, backward=now.backward)
        self.choices = [choose(self.job, block, self._splits(wire.count)) for block in self.blocks]

        counts = [n for each in self._fetches for n in (each.fetched, each.remote)]
        counts = counts or [0] * 2 * len(visits)
        plan = agreement.digest(repr([choice[:2] for choice in self.choices]))
        heard = agreement.same_inputs(self.group, given, [plan, *counts], now.device)
        if any(len(set(heard[list(team), 0].tolist())) > 1 for team in self.teams):
            raise ValueError("the ranks of a group made different plans; give all one cluster file")
        self._learn(earlier, heard[:, 1:].sum(0).view(-1, 2).tolist())
        self._fetches = [Fetches() for _ in visits]
        routes = zip(visits, self.blocks, self.choices, self._fetches, strict=True)
        return [self._route(now, *each) for each in routes]

    def _learn(self, earlier: list[tuple[Block, Choice]], counts: list[list[float]]) -> None:
        """Tell later plans how many keys the last pass had to fetch."""
        for number, ((block, choice), (fetched, remote)) in enumerate(
            zip(earlier, counts, strict=False)
        ):
            if remote and block.shares is not None:
                crowds = self._crowds.setdefault(number, {})
                found, known = (
                    costs.crowd_for(block.shares, fetched / remote),
                    crowds.get(choice.split),
                )
                if known is None or abs(found / known - 1) > _MOVED:
                    crowds[choice.split] = found

    def _parts(self, split: Split) -> Parts:
        return self.shards.joined([split.row(part) for part in range(split.parts)])

    def _route(
        self, now: Pass, visit: Visit, block: Block, choice: Choice, fetches: Fetches
    ) -> Route | None:
        wire, split, job = self.wire, choice.split, self.job
        part, column = split.place(wire.rank)
        parts = self._parts(split)
        heads = OwnHeads(choice.owned[column], self.heads, part == 0, self.add)
        where = wire.among(split.column(column)), parts, heads, now.text_mask
        if split.parts == 1:
            visit.site = HeadSite(*where)
        else:
            visit.site = PartSite(*where, split.ring(job.nodes), block.cap, fetches)
        if split.columns == 1:
            return None
        shards = tuple(job.shards[rank] for rank in split.row(part))
        return route_for(Exchange(wire.among(split.row(part)), shards, choice.owned, job.text))

    def largest_share(self) -> tuple[int, int]:
        """The most tokens, and the most heads, that a rank attends for in the first block."""
        split, owned, *_ = self.choices[0]
        return max(self._parts(split).sizes), max(1, *map(len, owned))

    def sent(self) -> tuple[int, int]:
        """The bytes that this rank has sent around attention: in all, and to other nodes."""
        sent, own = self.everyone.sent, self.everyone.rank
        beyond = (count for rank, count in sent.items() if self.nodes[rank] != self.nodes[own])
        return sent.total(), sum(beyond)

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens, from all of them in raster order along `dim`."""
        return x.index_select(dim, self.shards.raster(self.wire.rank, x.device))

    def whole(self, x: Tensor) -> Tensor:
        """`[batch, tokens, width]` in raster order, from the team's shards."""
        widest = shard_sizes(math.prod(self.shards.grid), len(self.teams[-1]), self._unit)[0]
        padded = _Gathered.apply(pad(x, (0, 0, 0, widest - x.shape[1])), self.everyone)
        pairs = zip(self.wire.members, self.job.shards, strict=True)
        joined = torch.cat([padded[rank, :, :size] for rank, size in pairs], 1)
        return joined[:, self.shards.places(x.device)]

    def both_halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each team's `x`."""
        own, others = self.teams[self.team], self.teams[1 - self.team]
        place, x = own.index(self.everyone.rank), x.contiguous()
        takers, other = others[place :: len(own)], torch.empty_like(x)
        self.everyone.post([(r, x) for r in takers], [(others[place % len(others)], other)]).wait()
        return (other, x) if self.team else (x, other)


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wire: Wire) -> Tensor:
        ctx.wire = wire
        return agreement.gathered(wire.group, x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Each rank holds a part of every gradient, and DDP and FSDP take their mean, not their sum.
        return upstream[ctx.wire.rank] * ctx.wire.count, None

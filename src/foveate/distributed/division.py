"""One pass as it is laid out on the ranks: each rank's tokens, and each layer's exchange."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import pad

from foveate.distributed import agreement
from foveate.distributed.exchange import Exchange, OwnHeads
from foveate.distributed.parts import Parts
from foveate.distributed.placements import Fetches, HeadPlacement, PartPlacement
from foveate.distributed.transport import Transport
from foveate.ops.placement import Text
from foveate.policy.layout_costs import Block, Job
from foveate.policy.layouts import Choice


@dataclass(eq=False)
class Division:
    """How one pass is divided among the ranks.

    This rank is in `teams[team]`, and `widest` is the most tokens that any rank holds.

    `int8_layers` says for each layer whether it sends INT8 to other nodes.
    """

    everyone: Transport
    teams: tuple[tuple[int, ...], ...]
    team: int
    job: Job
    shards: Parts
    widest: int
    blocks: list[Block]
    choices: list[Choice]
    int8_layers: list[bool]

    def __post_init__(self) -> None:
        self.transport = self.everyone.among(self.teams[self.team])
        self.fetches = [Fetches() for _ in self.blocks]

    def expect_as(self, earlier: "Division") -> None:
        """Expect each layer whose layout is the same as `earlier` to fetch as many keys again."""
        if (earlier.teams, earlier.job.shards) == (self.teams, self.job.shards):
            layers = self.fetches, earlier.fetches, self.choices, earlier.choices
            for own, before, choice, chosen_before in zip(*layers, strict=True):
                own.counts = before.counts if choice[:2] == chosen_before[:2] else None

    @property
    def rows(self) -> int:
        """How many video tokens this rank holds. A rank with none holds one that is ignored."""
        return max(1, self.job.shards[self.transport.rank])

    def _carrier(self, layer: int) -> Transport:
        """The transport for a layer's q, k, v and output."""
        if not self.int8_layers[layer]:
            return self.transport
        node_of = dict(zip(self.transport.members, self.job.nodes, strict=True))
        far = (rank for rank, node in node_of.items() if node != node_of[self.transport.own])
        return replace(self.transport, int8_members=frozenset(far))

    def exchange(self, layer: int, text: int) -> Exchange:
        split, owned, *_ = self.choices[layer]
        row = split.row(split.place(self.transport.rank)[0])
        shards = tuple(self.job.shards[rank] for rank in row)
        return Exchange(self._carrier(layer).among(row), shards, owned, text)

    def _parts(self, layer: int) -> Parts:
        split = self.choices[layer].split
        return self.shards.joined([split.row(part) for part in range(split.parts)])

    def gathered_rows(self, layer: int) -> int:
        """This rank's rows of video after a layer's exchange."""
        part = self.choices[layer].split.place(self.transport.rank)[0]
        return max(1, self._parts(layer).sizes[part])

    def placement(self, layer: int, text: Text | None, device: torch.device) -> HeadPlacement:
        """Where a layer's q, k and v are after its exchange."""
        (split, owned, *_), block = self.choices[layer], self.blocks[layer]
        part, column = split.place(self.transport.rank)
        heads = OwnHeads(owned[column], block.heads, part == 0, self._team_sum)
        where = self.transport.among(split.column(column)), self._parts(layer), heads, text, device
        if split.parts == 1:
            return HeadPlacement(*where)
        keys = self._carrier(layer).among(split.column(column)), split.ring(self.job.nodes)
        return PartPlacement(*where, *keys, block.cap, self.fetches[layer])

    def loads(self, layer: int) -> tuple[float, ...]:
        """The seconds that each rank of the team was planned to take."""
        split, _, loads, _ = self.choices[layer]
        return tuple(loads[split.place(rank)[1]] for rank in range(self.transport.count))

    def total(self, x: Tensor) -> Tensor:
        """Replace `x` by its sum over all ranks of all teams."""
        return x.copy_(agreement.gathered(self.everyone, x).sum(0))

    def _team_sum(self, x: Tensor) -> Tensor:
        sums = x.new_zeros(len(self.teams), *x.shape)
        sums[self.team] = x
        return self.total(sums)[self.team]

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens, from all of them in raster order along `dim`."""
        return x.index_select(dim, self.shards.raster(self.transport.rank, x.device))

    def whole(self, x: Tensor, partial: bool = False) -> Tensor:
        """`[batch, tokens, width]` in raster order, from the team's shards.

        `partial` says that the ranks may go on to use it differently, as inside a model.
        """
        own = pad(x, (0, 0, 0, self.widest - x.shape[1]))
        padded = _Gathered.apply(own, self.everyone, partial)
        pairs = zip(self.transport.members, self.job.shards, strict=True)
        joined = torch.cat([padded[rank, :, :size] for rank, size in pairs], 1)
        return joined[:, self.shards.places(x.device)]

    def both_halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The `x` of each of the two teams that divide the CFG branches."""
        own, others = self.teams[self.team], self.teams[1 - self.team]
        place, x = own.index(self.everyone.rank), x.contiguous()
        takers, other = others[place :: len(own)], torch.empty_like(x)
        self.everyone.post([(r, x) for r in takers], [(others[place % len(others)], other)]).wait()
        return (other, x) if self.team else (x, other)


class _Context(FunctionCtx):
    transport: Transport
    partial: bool


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, transport: Transport, partial: bool) -> Tensor:
        ctx.transport, ctx.partial = transport, partial
        return agreement.gathered(transport, x)

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor, None, None]:
        # Each rank holds a part of every gradient, and DDP and FSDP take their mean, not their sum.
        if not ctx.partial:
            return upstream[ctx.transport.rank] * ctx.transport.count, None, None
        parts = ctx.transport.uncounted.swap(list(upstream), [x.shape for x in upstream])
        return torch.stack(parts).sum(0), None, None

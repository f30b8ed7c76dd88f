"""The ranks that share one video: their agreement, their shards, and each block's heads."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels import CUBE
from foveate.parallel.balance import assign, shard_sizes
from foveate.parallel.exchange import Exchange, Route, route_for
from foveate.sparsity import table
from foveate.sparsity.visit import Heads, Visit

_OVERHEAD = 2 / CUBE  # the tail and the selection, as a share of keys
_WAVES = (0.0, 0.61, 1.37, 2.23, 2.91)
_ROUNDING = 1e-3


def _sketch(x: Tensor) -> Tensor:
    """A tensor's norm and a few of its projections, which tell it from any other."""
    values = x.detach().flatten().float()
    place = (torch.arange(len(values), device=x.device) % 65521).float()
    return torch.stack([values.norm(), *((values * (place * w).cos()).sum() for w in _WAVES)])


class Context:
    def __init__(self, group: Any) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this rank is in, not {type(group).__name__}"
            )
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)
        self.shards: tuple[int, ...] = ()
        self._costs: dict[table.Work, table.Costs] = {}

    def _gather(self, x: Tensor) -> Tensor:
        parts = [torch.empty_like(x) for _ in range(self.count)]
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return torch.stack(parts)

    def begin(self, tokens: int, given: Mapping[str, Any], settings: str, device: Any) -> None:
        """Start a pass. Every rank raises if any has other settings, shapes or values."""
        tensors = {name: x for name, x in sorted(given.items()) if isinstance(x, Tensor)}
        shapes = repr([(name, tuple(x.shape), x.dtype) for name, x in tensors.items()])
        marks = [int(hashlib.sha256(s.encode()).hexdigest()[:15], 16) for s in (settings, shapes)]
        seen = self._gather(torch.tensor(marks, device=device)).cpu()
        for column, (what, own) in enumerate((("settings", settings), ("shapes", shapes))):
            if (seen[:, column] != seen[0, column]).any():
                raise ValueError(f"the ranks of a group were given different {what}; here, {own}")
        sketches = self._gather(torch.stack([_sketch(x).to(device) for x in tensors.values()]))
        apart = (sketches - sketches[0]).abs() > _ROUNDING * sketches[0, :, :1]
        for name, differs in zip(tensors, apart.any(2).any(0).tolist(), strict=True):
            if differs:
                raise ValueError(
                    f"the ranks of a group were given different {name}; give every rank the same "
                    "input, and a generator with the same seed"
                )
        self.shards = shard_sizes(tokens, self.count)

    def costs(self, work: table.Work) -> table.Costs:
        """For a rank's share of the heads, and the worst that any rank measured."""
        if work not in self._costs:
            own = table.costs(work._replace(lanes=-(-work.lanes // self.count)))
            limit, fits = self._gather(torch.tensor(own, device=work.device)).amin(0).tolist()
            self._costs[work] = table.Costs(limit, bool(fits))
        return self._costs[work]

    def route(self, visit: Visit | None, heads: int, text: int, device: torch.device) -> Route:
        """Assign a block's heads by their shares of keys, and narrow its visit to this rank's."""
        shares = (visit and visit.shares) or (1.0,) * heads
        owned = assign(tuple(share + _OVERHEAD for share in shares), self.count)
        exchange = Exchange(self.group, self.shards, owned, text)
        if visit is not None:
            visit.narrow(Heads(exchange.index(device), exchange.widen))
        return route_for(exchange)

    def shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's tokens, copied so that the whole can be freed."""
        return x.narrow(dim, sum(self.shards[: self.rank]), self.shards[self.rank]).clone()

    def whole(self, x: Tensor) -> Tensor:
        """`[batch, tokens, width]` from every rank's shard."""
        return _Whole.apply(x, self)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: Context) -> Tensor:
        shards = context.shards
        ctx.own, ctx.count = (sum(shards[: context.rank]), shards[context.rank]), context.count
        parts = context._gather(pad(x, (0, 0, 0, max(shards) - x.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, shards, strict=True)], 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # Each rank holds a part of every gradient, and DDP and FSDP take their mean, not their sum.
        return upstream.narrow(1, *ctx.own) * ctx.count, None

"""The uneven all-to-all between some tokens of all heads, and all tokens of some heads."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from foveate.devices import constant
from foveate.sparsity import tickets


@dataclass(eq=False)
class Exchange:
    """For one block in one pass. `text` rows follow the video's, and every rank has them all.

    A rank with no heads works on one of zeros. Every rank then runs the same graph, so no compiler
    can drop a collective from one rank alone.

    With `shared`, text rows travel between all ranks, and otherwise not at all. Either way,
    `to_heads` and `to_tokens` are each other's adjoint.
    """

    group: Any
    shards: tuple[int, ...]
    heads: tuple[tuple[int, ...], ...]
    text: int

    def __post_init__(self) -> None:
        self.rank = dist.get_rank(self.group)
        self.own = self.heads[self.rank]

    def index(self, device: torch.device) -> Tensor:
        return constant(self.own or (0,), torch.int64, device)

    def _by_owner(self, device: torch.device) -> Tensor:
        return constant(sum(self.heads, ()), torch.int64, device)

    def _sizes(self, shared: bool) -> tuple[list[int], list[int]]:
        """Rows to or from each rank: on the side of tokens, and on the side of heads."""
        rows = [size + self.text * shared for size in self.shards]
        return [len(h) * rows[self.rank] for h in self.heads], [len(self.own) * n for n in rows]

    def _swap(self, sent: Tensor, sizes: list[int], arriving: list[int]) -> Tensor:
        received = sent.new_empty(sum(arriving), *sent.shape[1:])
        dist.all_to_all_single(received, sent.contiguous(), arriving, sizes, group=self.group)
        return received

    def to_heads(self, x: Tensor, shared: bool) -> Tensor:
        """`[batch, own tokens, heads, d]` to `[batch, tokens, own heads, d]`."""
        (sizes, arriving), own = self._sizes(shared), self.shards[self.rank]
        sent = x[:, : own + self.text * shared].permute(2, 1, 0, 3)[self._by_owner(x.device)]
        received = self._swap(sent.flatten(0, 1), sizes, arriving)
        if not self.own:
            return x.new_zeros(x.shape[0], sum(self.shards) + self.text, 1, x.shape[3])
        parts = [p.unflatten(0, (len(self.own), -1)) for p in received.split(arriving)]
        parts = [part.permute(2, 1, 0, 3) for part in parts]
        pairs = list(zip(parts, self.shards, strict=True))
        text = x[:, own:, self.index(x.device)]
        if shared:
            text = torch.stack([part[:, size:] for part, size in pairs]).sum(0)
        return torch.cat([*(part[:, :size] for part, size in pairs), text], 1).contiguous()

    def to_tokens(self, x: Tensor, shared: bool) -> Tensor:
        """`[batch, tokens, own heads, d]` to `[batch, own tokens, heads, d]`."""
        (arriving, sizes), own = self._sizes(shared), self.shards[self.rank]
        *shards, text = x[:, :, : len(self.own)].split([*self.shards, self.text], 1)
        parts = [torch.cat([shard, text], 1) if shared else shard for shard in shards]
        sent = torch.cat([part.permute(2, 1, 0, 3).flatten(0, 1) for part in parts])
        order = self._by_owner(x.device)
        received = self._swap(sent, sizes, arriving).unflatten(0, (len(order), -1))
        out = x.new_zeros(x.shape[0], own + self.text, len(order), x.shape[3])
        out[:, : received.shape[1], order] = received.permute(2, 1, 0, 3)
        if self.own and not shared:
            out[:, own:, self.index(x.device)] = text
        return out

    def widen(self, x: Tensor, dim: int) -> Tensor:
        """From figures for this rank's heads along `dim`, those for all heads, on every rank."""
        shape = list(x.shape)
        shape[dim] = sum(map(len, self.heads))
        whole = x.new_zeros(shape)
        if self.own:
            whole.index_copy_(dim, self.index(x.device), x)
        dist.all_reduce(whole, group=self.group)
        return whole


class Route(NamedTuple):
    """An exchange, as compiled code sees it. `gathered` has no elements: it carries the counts of
    tokens and heads after `to_heads`, which are all that the code depends on."""

    ticket: Tensor
    gathered: Tensor

    def to_heads(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens, heads, _ = self.gathered.shape
        q, k, v = _exchange(torch.cat([q, k, v]), self.ticket, tokens, heads, True, False).chunk(3)
        return q, k, v

    def to_tokens(self, out: Tensor, like: Tensor) -> Tensor:
        return _exchange(out, self.ticket, like.shape[1], like.shape[2], False, True)


def route_for(exchange: Exchange) -> Route:
    shape = sum(exchange.shards) + exchange.text, max(1, len(exchange.own)), 0
    return Route(tickets.issue(exchange), torch.empty(shape, device="cpu"))


@torch.library.custom_op("foveate::exchange", mutates_args=(), tags=tickets.TAGS)
def _exchange(
    x: Tensor, ticket: Tensor, tokens: int, heads: int, to_heads: bool, shared: bool
) -> Tensor:
    exchange = tickets.redeem(ticket)
    return exchange.to_heads(x, shared) if to_heads else exchange.to_tokens(x, shared)


@_exchange.register_fake
def _(x: Tensor, ticket: Tensor, tokens: int, heads: int, *_: bool) -> Tensor:
    return x.new_empty(x.shape[0], tokens, heads, x.shape[3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ticket, _, _, to_heads, shared = inputs
    ctx.save_for_backward(ticket)
    ctx.reverse = x.shape[1], x.shape[2], not to_heads, shared


def _gradient(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return _exchange(upstream, *ctx.saved_tensors, *ctx.reverse), *[None] * 5


_exchange.register_autograd(_gradient, setup_context=_save)

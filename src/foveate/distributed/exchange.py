"""The uneven all-to-all between some tokens of all heads, and all tokens of some heads."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from foveate.devices import resident
from foveate.distributed.transport import Transport
from foveate.ops.placement import Heads
from foveate.policy.balance import Owned


@resident
def _index(heads: tuple[int, ...]) -> Tensor:
    return torch.tensor(heads, dtype=torch.int64, device="cpu")


@dataclass(frozen=True)
class OwnHeads(Heads):
    """This rank's heads among `count`.

    Attributes:
        speaks: its figures count. Of the ranks that have the same ones, only one speaks.
        add: sums a tensor over the ranks that run this pass.
    """

    own: tuple[int, ...]
    count: int
    speaks: bool
    add: Callable[[Tensor], Tensor]

    def only(self, own: tuple[int, ...]) -> "OwnHeads":
        return replace(self, own=own, speaks=True)

    def narrow(self, x: Tensor, dim: int) -> Tensor:
        return x.index_select(dim, _index(x.device, self.own or (0,)))

    def padded(self, x: Tensor, dim: int) -> Tensor:
        whole = x.new_zeros(*x.shape[:dim], self.count, *x.shape[dim + 1 :])
        if self.own and self.speaks:
            whole.index_copy_(dim, _index(x.device, self.own), x)
        return whole

    def widen(self, x: Tensor, dim: int) -> Tensor:
        return self.add(self.padded(x, dim))


@dataclass(eq=False)
class Exchange:
    """One block's all-to-all exchange of tokens for heads, as in Ulysses.

    `text` rows follow the video's, and every rank has all of them.

    A rank with no heads works on one of zeros, and likewise a side with no tokens. Every rank then
    runs the same operators, so no compiler can drop a transfer from one rank alone.

    With `shared`, text rows travel between all ranks, and otherwise not at all. Either way,
    `to_heads` and `to_tokens` are each other's adjoint.
    """

    transport: Transport
    shards: tuple[int, ...]
    heads: Owned
    text: int

    def __post_init__(self) -> None:
        self.own, self.size = self.heads[self.transport.rank], self.shards[self.transport.rank]
        self.gathered = max(1, sum(self.shards)) + self.text, max(1, len(self.own))

    def to_heads(self, x: Tensor, shared: bool) -> Tensor:
        """`[batch, own tokens, heads, d]` to `[batch, tokens, own heads, d]`."""
        (batch, _, _, dim), text = x.shape, x[:, max(1, self.size) :]
        sent = (
            torch.cat([x[:, : self.size], text], 1) if shared and self.text else x[:, : self.size]
        )
        sent = sent.permute(2, 0, 1, 3)[_index(x.device, sum(self.heads, ()))]
        shapes = [(len(self.own), batch, size + self.text * shared, dim) for size in self.shards]
        arrived = self.transport.swap(sent.split([len(heads) for heads in self.heads]), shapes)
        if not self.own:
            return x.new_zeros(batch, *self.gathered, dim)
        pairs = [
            (part.permute(1, 2, 0, 3), n) for part, n in zip(arrived, self.shards, strict=True)
        ]
        text = text[:, :, _index(x.device, self.own)]
        if shared and self.text:
            text = torch.stack([part[:, size:] for part, size in pairs]).sum(0)
        filler = x.new_zeros(batch, int(not any(self.shards)), len(self.own), dim)
        return torch.cat([*(part[:, :size] for part, size in pairs), filler, text], 1).contiguous()

    def to_tokens(self, x: Tensor, shared: bool) -> Tensor:
        """`[batch, tokens, own heads, d]` to `[batch, own tokens, heads, d]`."""
        (batch, _, _, dim), rows, x = x.shape, max(1, self.size), x[:, :, : len(self.own)]
        *shards, _, text = x.split([*self.shards, int(not any(self.shards)), self.text], 1)
        sent = [torch.cat([shard, text], 1) if shared and self.text else shard for shard in shards]
        shapes = [(batch, self.size + self.text * shared, len(heads), dim) for heads in self.heads]
        arrived, order = torch.cat(self.transport.swap(sent, shapes), 2), sum(self.heads, ())
        out = x.new_zeros(batch, rows + self.text, len(order), dim)
        out[:, : self.size, _index(x.device, order)] = arrived[:, : self.size]
        if self.text:
            heads, text = (order, arrived[:, self.size :]) if shared else (self.own, text)
            out[:, rows:, _index(x.device, heads)] = text
        return out

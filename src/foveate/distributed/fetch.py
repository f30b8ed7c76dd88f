"""Only the keys and values that a part selected travel to it, and their gradients travel back.

The tail needs each cube's mean. So the keys that stay at home are sent as one row for each cube,
their mean, and the receiver fills their places with it. Pooling then gives the true means, and the
kernels run unchanged. That map is its own adjoint, so gradients are packed in the same way.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.distributed.transport import Pending, Transport
from foveate.kernels import CUBE
from foveate.ops.bits import any_group, unpack
from foveate.ops.reference import wide


class _Order(NamedTuple):
    """Which of a part's `tokens` keys are `wanted` `[batch, heads, padded]`, and how many."""

    wanted: Tensor
    rows: int
    tokens: int

    def _index(self) -> Tensor:
        return torch.nonzero_static(self.wanted.flatten(), size=self.rows)[:, 0]

    def buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(self.rows + self.wanted.numel() // CUBE, like.shape[-1])

    def pack(self, kv: Tensor) -> Tensor:
        """From `[batch, heads, padded, 2 d]`: the wanted rows, and then the means of the others."""
        real = torch.arange(self.wanted.shape[2], device=kv.device) < self.tokens
        others, width = (real & ~self.wanted).view(-1, 1, CUBE), kv.shape[-1]
        # Divided first, so that a sum cannot overflow float16.
        sums = (others.to(kv.dtype) / CUBE @ kv.view(-1, CUBE, width))[:, 0]
        means = sums * (CUBE / others.sum(2).clamp(min=1).to(wide(sums[:0]).dtype))
        return torch.cat([kv.view(-1, width)[self._index()], means.to(kv.dtype)])

    def unpack(self, packed: Tensor) -> Tensor:
        """To `[batch, tokens, heads, 2 d]`."""
        whole = packed[self.rows :].repeat_interleave(CUBE, 0)
        whole[self._index()] = packed[: self.rows]
        return whole.view(*self.wanted.shape, packed.shape[1])[:, :, : self.tokens].transpose(1, 2)

    def by_head(self, kv: Tensor) -> Tensor:
        return pad(kv.transpose(1, 2), (0, 0, 0, self.wanted.shape[2] - self.tokens)).contiguous()


class Fetch:
    """The transfers for a part whose groups made `selections`, one among each part's keys.

    The host must know their sizes, so it waits for the GPU, unless it is given the `counts` of an
    earlier fetch for the same selections.
    """

    def __init__(
        self,
        transport: Transport,
        sizes: Sequence[int],
        selections: Sequence[Tensor],
        counts: list[int] | None,
    ) -> None:
        self.transport, own = transport, transport.rank
        asking = [any_group(each) for each in selections]
        asked = transport.swap(asking, [asking[own].shape] * transport.count)
        wanted = [unpack(bits) for bits in (*asking, *asked)]
        self.counts = counts = counts or torch.stack([each.sum() for each in wanted]).tolist()
        orders = list(map(_Order, wanted, counts, [*sizes, *[sizes[own]] * transport.count]))
        self.taken, self.given = orders[: transport.count], orders[transport.count :]
        self.fetched = sum(order.rows for order in self.taken) - self.taken[own].rows

    def _partners(self, turn: int) -> tuple[int, int]:
        """The part that this one takes from at a turn, and the one that it gives to."""
        return (self.transport.rank + turn) % self.transport.count, (
            self.transport.rank - turn
        ) % self.transport.count

    def keys(self, kv: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each part and its keys, own ones first. The next are always under way."""
        source, held, own = self.transport.rank, kv, self.taken[self.transport.rank].by_head(kv)
        for turn in range(1, self.transport.count):
            giver, taker = self._partners(turn)
            arriving = self.taken[giver].buffer(kv)
            pending = self.transport.post(
                [(taker, self.given[taker].pack(own))], [(giver, arriving)]
            )
            yield source, held
            pending.wait()
            source, held = giver, self.taken[giver].unpack(arriving)
        yield source, held

    def return_gradients(self, kv: Tensor, gradient: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The sum over all parts of `gradient(source, keys)` for this part's keys."""
        total = torch.zeros_like(wide(kv))
        under_way: list[tuple[Pending, _Order, Tensor]] = []

        def receive() -> None:
            while under_way:
                pending, order, packed = under_way.pop()
                pending.wait()
                total.add_(order.unpack(packed))

        for turn, (source, held) in enumerate(self.keys(kv)):
            found = gradient(source, held)
            receive()
            if turn == 0:
                total.add_(found)
                continue
            taker, order = self._partners(turn)[1], self.taken[source]
            arriving = self.given[taker].buffer(kv)
            sent = order.pack(order.by_head(found))
            pending = self.transport.post([(source, sent)], [(taker, arriving)])
            under_way.append((pending, self.given[taker], arriving))
        receive()
        return total

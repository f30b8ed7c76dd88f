"""Only the keys and values that a part selected travel to it, and their gradients travel back.

The tail needs each cube's mean. So the keys that stay at home are sent as one row for each cube,
their mean, and the receiver fills their places with it. Pooling then gives the true means, and the
kernels run unchanged. That map is its own adjoint, so gradients are packed in the same way.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.devices import download
from foveate.distributed.transport import Pending, Transport
from foveate.kernels import CUBE
from foveate.ops.bits import any_group, unpack
from foveate.ops.reference import wide


class _Order(NamedTuple):
    """Which of a part's `tokens` keys are `wanted` `[batch, heads, padded]`."""

    wanted: Tensor
    tokens: int

    @property
    def cubes(self) -> int:
        return self.wanted.numel() // CUBE

    def _index(self, rows: int) -> Tensor:
        return torch.nonzero_static(self.wanted.flatten(), size=rows, fill_value=0)[:, 0]

    def buffer(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty(self.cubes + rows, like.shape[-1])

    def rows(self, kv: Tensor, start: int, stop: int) -> Tensor:
        """Some of the wanted rows of `[batch, heads, padded, 2 d]`, padded after the last one."""
        return kv.view(-1, kv.shape[-1])[self._index(stop)[start:]]

    def pack(self, kv: Tensor, rows: int) -> Tensor:
        """What is sent: the means of the rows that are not wanted, and then some wanted rows."""
        real = torch.arange(self.wanted.shape[2], device=kv.device) < self.tokens
        others, width = (real & ~self.wanted).view(-1, 1, CUBE), kv.shape[-1]
        # Divided first, so that a sum cannot overflow float16.
        sums = (others.to(kv.dtype) / CUBE @ kv.view(-1, CUBE, width))[:, 0]
        means = sums * (CUBE / others.sum(2).clamp(min=1).to(wide(sums[:0]).dtype))
        return torch.cat([means.to(kv.dtype), self.rows(kv, 0, rows)])

    def unpack(self, packed: Tensor) -> Tensor:
        """To `[batch, tokens, heads, 2 d]`, from the means and exactly the wanted rows."""
        whole = packed[: self.cubes].repeat_interleave(CUBE, 0)
        whole[self._index(len(packed) - self.cubes)] = packed[self.cubes :]
        return whole.view(*self.wanted.shape, packed.shape[1])[:, :, : self.tokens].transpose(1, 2)

    def by_head(self, kv: Tensor) -> Tensor:
        return pad(kv.transpose(1, 2), (0, 0, 0, self.wanted.shape[2] - self.tokens)).contiguous()


class Counts(NamedTuple):
    """The rows that a part takes from each part, and those that it gives to each."""

    taken: list[int]
    given: list[int]


class Fetch:
    """Fetches the keys that one part of the sequence has selected from the other parts.

    It has one of the `selections` for each part's keys.

    The host must know a transfer's size, which the GPU finds. So that the GPU never waits for it,
    the first transfer goes at once, with the size that is `expected` from the pass before. The host
    reads the true sizes while the own keys are attended, and any rows that are missing follow.
    If they are `known` to be as expected, it does not read them again.
    """

    def __init__(
        self,
        transport: Transport,
        sizes: Sequence[int],
        selections: Sequence[Tensor],
        expected: Counts | None,
        known: bool,
    ) -> None:
        self.transport, own, parts = transport, transport.rank, transport.count
        asking = [any_group(each) for each in selections]
        asked = transport.swap(asking, [asking[own].shape] * parts)
        wanted = [unpack(bits) for bits in (*asking, *asked)]
        self._sums = None if known else download(torch.stack([each.sum() for each in wanted]))
        orders = list(map(_Order, wanted, [*sizes, *[sizes[own]] * parts]))
        self.taken, self.given = orders[:parts], orders[parts:]
        self._expected = expected or Counts([0] * parts, [0] * parts)

    @functools.cached_property
    def counts(self) -> Counts:
        if self._sums is None:
            return self._expected
        sums = self._sums().tolist()
        return Counts(sums[: self.transport.count], sums[self.transport.count :])

    def _partners(self, turn: int) -> tuple[int, int]:
        """The part that this one receives from in a round, and the one that it sends to."""
        return (self.transport.rank + turn) % self.transport.count, (
            self.transport.rank - turn
        ) % self.transport.count

    def keys(self, kv: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each part and its keys, this one's first, while the next keys are in transit."""
        source, held, own = self.transport.rank, kv, self.taken[self.transport.rank].by_head(kv)
        for turn in range(1, self.transport.count):
            giver, taker = self._partners(turn)
            sizes = self._expected if turn == 1 else self.counts
            arriving = self.taken[giver].buffer(kv, sizes.taken[giver])
            sent = self.given[taker].pack(own, sizes.given[taker])
            pending = self.transport.post([(taker, sent)], [(giver, arriving)])
            yield source, held
            pending.wait()
            arrived = self._completed(arriving, own) if turn == 1 else arriving
            source, held = giver, self.taken[giver].unpack(arrived)
        yield source, held

    def _completed(self, arrived: Tensor, own: Tensor) -> Tensor:
        """The first transfer's rows without their padding, or with any rows that it lacked."""
        (giver, taker), counts = self._partners(1), self.counts
        rows = self.taken[giver].cubes + counts.taken[giver]
        missing = arrived.new_empty(max(0, rows - len(arrived)), arrived.shape[1])
        owed = self._expected.given[taker], counts.given[taker]
        rest = [(taker, self.given[taker].rows(own, *owed))] if owed[0] < owed[1] else []
        self.transport.post(rest, [(giver, missing)]).wait()
        return torch.cat([arrived, missing]) if len(missing) else arrived[:rows]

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
            arriving = self.given[taker].buffer(kv, self.counts.given[taker])
            sent = order.pack(order.by_head(found), self.counts.taken[source])
            pending = self.transport.post([(source, sent)], [(taker, arriving)])
            under_way.append((pending, self.given[taker], arriving))
        receive()
        return total

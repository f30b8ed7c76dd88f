"""Whole keys and values on their way past every part: a ring in each node, and swaps between nodes.

Consecutive parts form groups of `size`. A group takes another group's keys by one symmetric
exchange, in which each member gets one part, and then passes them round. Keys thus enter a node
once, where a flat ring would bring them in at every step.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.distributed.transport import Pending, Transport
from foveate.ops.reference import wide
from foveate.policy.splits import Ring


class Stop(NamedTuple):
    offset: int
    step: int
    source: int
    kv: Tensor


def _buffer(like: Tensor, tokens: int) -> Tensor:
    return like.new_empty(like.shape[0], tokens, *like.shape[2:])


def circulate(
    transport: Transport, ring: Ring, sizes: Sequence[int], kv: Tensor, offsets: Sequence[int]
) -> Iterator[Stop]:
    """Yield the keys of the groups at `offsets`, own ones first, while the next are sent.

    `kv` is `[batch, tokens, heads, 2 d]`. The slow exchange with the next group goes in slices,
    one at each step of the present round, so that no step of the ring waits behind all of it.
    """
    held = kv
    for offset, following in zip(offsets, [*offsets[1:], None], strict=True):
        far = None if following is None else _buffer(kv, sizes[ring.source(following, 0)])
        for step in range(ring.size):
            outgoing, incoming, arriving = [], [], far
            if step < ring.size - 1:
                arriving = _buffer(kv, sizes[ring.source(offset, step + 1)])
                outgoing, incoming = [(ring.after, held)], [(ring.before, arriving)]
            if following is not None and far is not None:
                sent, received = (x.view(-1).tensor_split(ring.size)[step] for x in (kv, far))
                outgoing.append((ring.holder(following, 0), sent))
                incoming.append((ring.source(following, 0), received))
            pending = transport.post(outgoing, incoming)
            yield Stop(offset, step, ring.source(offset, step), held)
            pending.wait()
            held = held if arriving is None else arriving


def return_gradients(
    transport: Transport,
    ring: Ring,
    sizes: Sequence[int],
    kv: Tensor,
    gradient: Callable[[int, Tensor], Tensor],
) -> Tensor:
    """The sum over all parts of `gradient(source, keys)` for this part's keys.

    A sum follows its keys round the ring, one step behind, and then goes home.
    """
    total, last = torch.zeros_like(wide(kv)), ring.size - 1
    pending, arriving = Pending([], [], []), torch.zeros_like(kv)
    for offset, step, source, held in circulate(transport, ring, sizes, kv, ring.offsets):
        found = gradient(source, held)
        pending.wait()
        (found if step else total).add_(arriving)
        if step < last:
            arriving = _buffer(kv, sizes[ring.source(offset, step + 1)])
            pending = transport.post([(ring.after, found)], [(ring.before, arriving)])
        else:
            arriving = torch.empty_like(kv)
            pending = transport.post([(source, found)], [(ring.holder(offset, last), arriving)])
    pending.wait()
    return total.add_(arriving)

"""Records each rank's communication, and replays it under NCCL's rules.

NCCL has no tags. A rank's calls run one after another, a transfer pairs with the next one between
the same two ranks, and a call ends only when all of its transfers have met their partners.
"""

from collections import deque
from contextlib import contextmanager
from unittest import mock

import torch.distributed as dist

CALLS = []
"""This rank's, so far."""


def replay(traces):
    """A call is a list of (kind, peer, bytes). A collective's peer is the ranks of its group."""
    queues = [deque(map(list, trace)) for trace in traces]

    def first(rank, kind, peer):
        waiting = queues[rank][0] if queues[rank] else []
        return next((op for op in waiting if op[:2] == (kind, peer)), None)

    while any(queues):
        moved = False
        for rank, queue in enumerate(queues):
            for kind, peer, _ in list(queue[0] if queue else []):
                sides = [(each, kind, peer) for each in peer] if isinstance(peer, tuple) else []
                sides += [(rank, kind, peer), (peer, "irecv", rank)] if kind == "isend" else []
                if sides and all(ops := [first(*side) for side in sides]):
                    assert len({op[2] for op in ops}) == 1, f"sizes differ: {ops}"
                    for (each, *_), op in zip(sides, ops, strict=True):
                        queues[each][0].remove(op)
                    moved = True
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()
        assert moved, f"deadlock: {[queue[0] if queue else None for queue in queues]}"


@contextmanager
def checked():
    CALLS.clear()
    calls, real = CALLS, {name: getattr(dist, name) for name in ("all_reduce", "all_gather")}
    batch = dist.batch_isend_irecv

    def transfers(ops):
        assert not any(op.tag for op in ops)
        calls.append([(op.op.__name__, op.peer, op.tensor.nbytes) for op in ops])
        return batch(ops)

    def collective(name):
        def call(*tensors, group=None, **keywords):
            members = tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
            calls.append([(name, members, tensors[-1].nbytes)])
            return real[name](*tensors, group=group, **keywords)

        return call

    with mock.patch.multiple(dist, batch_isend_irecv=transfers, **{n: collective(n) for n in real}):
        yield
    traces = [None] * dist.get_world_size()
    dist.all_gather_object(traces, calls)
    if dist.get_rank() == 0:
        assert len(traces) == 1 or any(call[0][0] == "irecv" for call in calls)
        replay(traces)

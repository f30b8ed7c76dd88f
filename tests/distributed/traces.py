"""Records each rank's transfers, and replays them under NCCL's rules.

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
    """A call is a list of (kind, peer, bytes)."""
    queues = [deque(map(list, trace)) for trace in traces]

    def first(rank, kind, peer):
        waiting = queues[rank][0] if queues[rank] else []
        return next((op for op in waiting if op[:2] == (kind, peer)), None)

    while any(queues):
        moved = False
        for rank, queue in enumerate(queues):
            for kind, peer, _ in list(queue[0] if queue else []):
                if kind != "isend":
                    continue
                sent, taken = first(rank, kind, peer), first(peer, "irecv", rank)
                if taken:
                    assert sent[2] == taken[2], f"sizes differ: {sent}, {taken}"
                    queue[0].remove(sent)
                    queues[peer][0].remove(taken)
                    moved = True
        for queue in queues:
            if queue and not queue[0]:
                queue.popleft()
        assert moved, f"deadlock: {[queue[0] if queue else None for queue in queues]}"


@contextmanager
def checked():
    CALLS.clear()
    calls, batch = CALLS, dist.batch_isend_irecv

    def transfers(ops):
        assert not any(op.tag for op in ops)
        calls.append([(op.op.__name__, op.peer, op.tensor.nbytes) for op in ops])
        return batch(ops)

    with mock.patch.object(dist, "batch_isend_irecv", transfers):
        yield
    traces = [None] * dist.get_world_size()
    dist.all_gather_object(traces, calls)
    if dist.get_rank() == 0:
        assert len(traces) == 1 or any(call[0][0] == "irecv" for call in calls)
        replay(traces)

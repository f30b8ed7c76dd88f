"""Times the links between the ranks of a job."""

import time
from collections import Counter
from collections.abc import Callable
from statistics import median

import torch

from foveate import ranks
from foveate.devices import best_device
from foveate.distributed.transport import Transport


def slowest_seconds(call: Callable[[], object], repeats: int = 5) -> float:
    """The median time of `call` on the slowest rank, after one call that is not timed."""
    times = []
    for _ in range(repeats + 1):
        ranks.tally(0)  # all start together
        start = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return max(ranks.each(lambda: median(times[1:])))


def _shift(transport: Transport, circle: list[int], size: int) -> float:
    """The seconds that it takes for every rank to send `size` bytes to the next in its ring."""
    place = circle.index(transport.rank)
    sent, received = torch.zeros(2, size, dtype=torch.uint8, device=best_device())
    parcels = [(circle[(place + 1) % len(circle)], sent)], [(circle[place - 1], received)]
    return slowest_seconds(lambda: transport.post(*parcels).wait())


def measure_links(transport: Transport, nodes: tuple[int, ...]) -> dict[str, float]:
    """A cluster file's speeds and latencies, for the kinds of link that this job has."""
    size, own = 2**28 if "nccl" in torch.distributed.get_backend_config() else 2**22, transport.rank
    places = [nodes[:rank].count(node) for rank, node in enumerate(nodes)]
    sizes, found = Counter(nodes).values(), {}
    # Each kind's circles, and how many of them run through one link.
    for kind, labels, sharing in (("inside", nodes, 1), ("between", places, min(sizes))):
        if len(set(labels)) < len(labels):
            circle = [rank for rank, label in enumerate(labels) if label == labels[own]]
            found[f"{kind}_latency_ms"] = 1000 * _shift(transport, circle, 1)
            found[f"{kind}_gb"] = sharing * size / _shift(transport, circle, size) / 1e9
    return found

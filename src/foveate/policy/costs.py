"""What each way of attending costs, from sizes alone, so that no plan depends on a timing.

The constants are those of `foveate bench` on an H100 and an H200.
"""

import math
from typing import NamedTuple

from foveate.kernels import CENTRES, CUBE, GROUP, SAMPLE
from foveate.ops.backends import HOPPER, AttentionBackend

SHORTEST = 4096
"""Tokens below which `dispatch="auto"` leaves a model exact."""

_GAIN = 0.9  # sparse attention must be this much faster to be worth its error
_SELECTION_MEMORY = 0.25  # of the card
_LINEAR = 1.5  # a layer's other work, with its norms, over its products at attention's speed
_LAUNCH_SECONDS = 1.2e-3, 2.7e-3  # the host's, for a checked sparse call: plain, and repaired
_CLUSTERING = 112  # products of a query in `centres`, as a count of keys attended

# The time of a dense backend whose name has this word, over that of PyTorch's best: on Hopper, and
# on other cards. FlashAttention-2's is measured, and the others are their authors' figures.
_DENSE_TIMES = {
    "sage": (0.74, 0.5),
    "flash_3": (1.0, 1.0),
    "varlen_3": (1.0, 1.0),
    "flash_4": (1.0, 1.0),
    "flash": (1.57, 1.0),
}


class Shape(NamedTuple):
    """A model and its input. `parameters` counts those of one layer."""

    layers: int
    heads: int
    head_dim: int
    parameters: float
    batch: int
    tokens: int
    text: int
    itemsize: int

    def selection_bytes(self, heads: int, queries: int) -> int:
        groups, cubes = math.ceil(queries / GROUP), math.ceil(self.tokens / GROUP)
        return self.batch * heads * groups * cubes * GROUP // 8


class Device(NamedTuple):
    """`flops` is what its dense attention sustains. It and `memory` are None on a CPU."""

    backend: AttentionBackend
    flops: float | None = None
    memory: float | None = None


class Costs(NamedTuple):
    """Times for one layer, as multiples of its dense attention's by the user's backend.

    Attributes:
        other: everything outside self-attention.
        select: choosing the keys.
        fixed: what sparse attention takes with no keys, and `per_key` what all keys add to that.
        obstacle: why sparse attention cannot gain here.
        ordering: finding the keys' order by content.
        moving: one pass that reads and writes k and v.
        repairing: fitting the error on exact queries, and taking it off.
        int8_saving: the share of `per_key` that eight bits save.
    """

    other: float
    select: float
    fixed: float
    per_key: float
    obstacle: str | None = None
    ordering: float = 0.0
    moving: float = 0.0
    repairing: float = 0.0
    int8_saving: float = 0.0

    def including(self, by_content: bool, repairs: bool) -> "Costs":
        """With the keys in their order by content, and with the output repaired."""
        fixed = self.fixed + by_content * self.moving + repairs * self.repairing
        return self._replace(select=self.select + by_content * self.ordering, fixed=fixed)

    def saved_by_int8(self, keep: float) -> float:
        return self.int8_saving * self.per_key * sparse_work(keep) - self.moving

    @property
    def break_even(self) -> float:
        """The mean share of keys past which dense attention is the better choice."""
        return (_GAIN - self.select - self.fixed) / self.per_key


def estimate(shape: Shape, device: Device, ranks: int = 1, dense_backend: str = "") -> Costs:
    """For a pass that `ranks` share, whose dense attention is by the backend of this name."""
    tokens = shape.tokens
    dense = 4 * shape.batch * tokens**2 * shape.heads * shape.head_dim
    other = _LINEAR * 2 * shape.batch * tokens * shape.parameters / dense
    select, fixed, ordering, moving, repairing = 0.025, 0.025, 0.01, 0.005, 0.01
    if device.flops is not None:
        # Passes over q, k and v weigh less as the sequence grows. A host that launches more slowly
        # than the card works sets the pace.
        plain, repaired = (
            max(0, s * device.flops * ranks / dense - other) for s in _LAUNCH_SECONDS
        )
        select, fixed = 0.02 + 900 / tokens, 0.02 + 1000 / tokens + plain
        ordering, moving, repairing = 750 / tokens, 300 / tokens, 1500 / tokens + repaired - plain
    times = (each for word, each in _DENSE_TIMES.items() if word in dense_backend)
    unit = next(times, (1.0, 1.0))[device.backend is not HOPPER]
    costs = Costs(
        other / unit,
        select / unit,
        fixed / unit,
        device.backend.costs(shape.head_dim).per_key / unit,
        ordering=ordering / unit,
        moving=moving / unit,
        repairing=repairing / unit,
        int8_saving=device.backend.costs(shape.head_dim).int8_saving,
    )
    selection = shape.selection_bytes(shape.heads, tokens) / ranks
    if tokens < SHORTEST or costs.break_even <= 0:
        return costs._replace(obstacle=f"sequence too short to gain ({tokens} tokens)")
    if device.memory is not None and selection > _SELECTION_MEMORY * device.memory:
        return costs._replace(obstacle="the selection needs too much memory")
    if device.flops is not None and not device.backend.is_fast_on_gpu:
        return costs._replace(obstacle="no sparse kernel runs on this card at this precision")
    return costs


def sparse_work(keep: float) -> float:
    """The arithmetic of sparse attention with its tail, as a share of dense attention's."""
    return keep + 1 / CUBE


def selection_work(tokens: int) -> float:
    """The same for selection. Scores need no values, and the sample is scored twice more."""
    return CENTRES / GROUP / 2 * (1 + 2 * min(1, SAMPLE / tokens)) + _CLUSTERING / tokens

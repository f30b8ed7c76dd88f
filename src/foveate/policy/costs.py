"""The cost model: what each way of attending takes, for the policy, the layouts and the report.

Costs follow from sizes alone, so that no plan depends on a timing. The constants are those of
`foveate bench` on an H100 and an H200, and each backend gives its own. No other GPU has been timed.
For those, the kernels and FlashAttention-2 were timed on an H200 that was held to `mma.sync`. That
is cautious for a GeForce, where INT8 has four times the rate of bfloat16 and not twice. A user's
file of `Timings` replaces these figures.
"""

from typing import NamedTuple, TypeVar

from foveate.devices import Architecture
from foveate.kernels import CENTRES, CUBE, GROUP, SAMPLE
from foveate.ops.backends.interface import KernelCosts
from foveate.policy.plans import Action, LayerPlan
from foveate.policy.reasons import Reason
from foveate.policy.shapes import Array, CallShape, Device

SHORTEST = 4096
"""Tokens below which `dispatch="auto"` leaves a model exact."""

UNKNOWN_KERNEL = "unknown"
"""The name for a dense kernel that cannot be identified. It is costed as the fastest known one."""

WORTHWHILE = 0.9
"""Sparse attention must take less than this share of dense attention's time."""

# NVIDIA's peak rate in bfloat16 for a B200 is 2.3 times an H100's, and mma.sync reaches under
# two thirds of an H100's. Foveate's kernels are assumed to gain nothing from the newer GPU.
_BEHIND_BLACKWELL = 3.5
_SELECTION_MEMORY = 0.25  # the most that a selection may take of the GPU's memory
_LINEAR = 1.5  # a layer's other work, with its norms, over its products at attention's speed
_STORING = 0.02  # the time to store an anchor, over dense attention's
_LAUNCH_SECONDS = 1.2e-3, 2.7e-3  # CPU time to launch a sparse call: plain, and with the repair
_CLUSTERING = 112  # products of a query in `centres`, as a count of keys attended

# The time of a dense kernel whose name has this word, over that of PyTorch's best: on Hopper, and
# on other GPUs. FlashAttention-2's and comfy-kitchen's INT8 kernel's are measured on Hopper, and
# the others are their authors' figures.
_DENSE_TIMES = {
    "sage": (0.74, 0.5),
    "flash_3": (1.0, 1.0),
    "varlen_3": (1.0, 1.0),
    "flash_4": (1.0, 1.0),
    "flash": (1.57, 1.0),
    "xformers": (1.57, 1.0),
    "int8": (1.27, 0.5),
    UNKNOWN_KERNEL: (0.74, 0.5),
}

_Keep = TypeVar("_Keep", float, Array)


class Costs(NamedTuple):
    """Times for one layer. `estimate` gives them as multiples of `dense`.

    Attributes:
        other: everything outside self-attention.
        select: choosing the keys.
        fixed: what sparse attention takes with no keys, and `per_key` what all keys add to that.
        obstacle: why sparse attention cannot gain here.
        ordering: choosing each head's token order, and finding the keys' order by content.
        moving: one pass that reads and writes k and v.
        repairing: fitting the error on exact queries, and taking it off.
        int8_saving: the share of `per_key` that INT8 saves.
        dense: dense attention by the user's kernel.
        probing: trying sparse attention on a few queries of a dense layer.
    """

    other: float
    select: float
    fixed: float
    per_key: float
    obstacle: Reason | None = None
    ordering: float = 0.0
    moving: float = 0.0
    repairing: float = 0.0
    int8_saving: float = 0.0
    dense: float = 1.0
    probing: float = 0.0

    def including(self, by_content: bool, repairs: bool) -> "Costs":
        """With the keys in their order by content, and with the output repaired."""
        fixed = self.fixed + by_content * self.moving + repairs * self.repairing
        return self._replace(select=self.select + by_content * self.ordering, fixed=fixed)

    def attending(self, keep: _Keep) -> _Keep:
        """Sparse attention over keys that are already selected."""
        return self.fixed + self.per_key * keep

    def sparse(self, keep: _Keep) -> _Keep:
        """Selection, and sparse attention over those keys."""
        return self.select + self.attending(keep)

    @property
    def anchoring(self) -> float:
        """What an anchor takes besides `attending`."""
        return self.dense + self.select + _STORING

    def saved_by_int8(self, keep: float) -> float:
        return self.int8_saving * self.per_key * sparse_work(keep) - self.moving

    @property
    def in_int8(self) -> "Costs":
        """For planning keep ratios where attention is in INT8."""
        saved = self.int8_saving * self.per_key
        return self._replace(fixed=self.fixed - self.saved_by_int8(0), per_key=self.per_key - saved)

    def of_plan(self, plan: LayerPlan) -> float:
        """The attention of a layer that has run by `plan`."""
        probing = self.probing * plan.probes_sparse
        if plan.action == Action.DENSE:
            return self.dense + probing
        before = {Action.SPARSE: self.select, Action.ANCHOR: self.anchoring}.get(plan.action, 0.0)
        saved = self.saved_by_int8(plan.mean_keep) if plan.int8 else 0.0
        return probing + before + self.attending(plan.mean_keep) - saved

    @property
    def break_even(self) -> float:
        """The mean keep ratio past which dense attention is the better choice."""
        return (WORTHWHILE * self.dense - self.sparse(0.0)) / self.per_key


def overheads(tokens: int) -> tuple[float, float]:
    """`select` and `fixed` on a GPU. Passes over q, k and v weigh less as the sequence grows."""
    return 0.02 + 900 / tokens, 0.02 + 1000 / tokens


def _kernel_costs(device: Device, head_dim: int) -> tuple[KernelCosts, float]:
    """The backend's, and the factor on its `overheads`."""
    backend, slower = device.backend, 1.0
    if device.architecture is Architecture.HOPPER:
        kernels = backend.costs(head_dim)
    else:
        kernels = backend.costs_without_wgmma(head_dim)
    if device.timings and (timed := device.timings.backends.get(backend.name)):
        return kernels._replace(
            per_key=timed.per_key, int8_saving=timed.int8_saving
        ), timed.overhead
    if device.architecture is Architecture.DATA_CENTRE_BLACKWELL:
        slower = _BEHIND_BLACKWELL
    return kernels._replace(per_key=slower * kernels.per_key), slower


def _dense_time(device: Device, kernel: str) -> float:
    """That of the dense kernel with this name, over PyTorch's best."""
    if device.timings and kernel in device.timings.dense_kernels:
        return device.timings.dense_kernels[kernel]
    known = (times for word, times in _DENSE_TIMES.items() if word in kernel)
    return next(known, (1.0, 1.0))[device.architecture is not Architecture.HOPPER]


def estimate(
    shape: CallShape, device: Device, ranks: int = 1, dense_kernel: str = "", trains: bool = False
) -> Costs:
    """For a pass that `ranks` share, whose dense attention is by the kernel of this name."""
    tokens, (kernels, overhead) = shape.tokens, _kernel_costs(device, shape.head_dim)
    other = _LINEAR * 2 * shape.batch * tokens * shape.parameters / shape.dense_flops
    select, fixed, ordering, moving, repairing, probing = 0.025, 0.025, 0.01, 0.005, 0.01, 0.02
    if device.flops is not None:
        # In a small layer, kernel launches on the CPU are the bottleneck, and the GPU idles.
        idle, idle_with_repair = (
            max(0, seconds * device.flops * ranks / shape.dense_flops - other)
            for seconds in _LAUNCH_SECONDS
        )
        select, fixed = (overhead * each for each in overheads(tokens))
        fixed += idle
        ordering, moving = 950 / tokens, 300 / tokens
        probing = ordering + moving + 2600 / tokens + idle_with_repair
        repairing = 1750 / tokens + idle_with_repair - idle
    kernel_time = _dense_time(device, dense_kernel)
    # So far the unit was the video's attention to itself. All pairs with other tokens stay exact.
    length = 1 + shape.text / tokens
    unit = kernel_time * length**2
    costs = Costs(
        other * length / unit,
        select / unit,
        (fixed + kernels.per_key * (length**2 - 1)) / unit,
        kernels.per_key / unit,
        ordering=ordering / unit,
        moving=moving / unit,
        repairing=repairing / unit,
        int8_saving=kernels.int8_saving,
        probing=probing / unit,
    )
    selection = shape.selection_bytes(shape.heads, tokens) / ranks
    if trains and not device.backend.has_backward:
        return costs._replace(obstacle=Reason.NO_BACKWARD)
    if tokens < SHORTEST:
        return costs._replace(obstacle=Reason.SEQUENCE_TOO_SHORT)
    if device.flops is not None and not device.backend.is_fast_on_gpu:
        return costs._replace(obstacle=Reason.NO_KERNEL)
    if costs.break_even <= 0:
        slower = Reason.DENSE_KERNEL_FASTER if kernel_time < 1 else Reason.SEQUENCE_TOO_SHORT
        return costs._replace(obstacle=slower)
    if device.memory is not None and selection > _SELECTION_MEMORY * device.memory:
        return costs._replace(obstacle=Reason.SELECTION_TOO_LARGE)
    return costs


def sparse_work(keep: float) -> float:
    """The arithmetic of sparse attention with its tail, as a share of dense attention's."""
    return keep + 1 / CUBE


def selection_work(tokens: int) -> float:
    """The same for selection. Scores need no values, and the sample is scored twice more."""
    return CENTRES / GROUP / 2 * (1 + 2 * min(1, SAMPLE / tokens)) + _CLUSTERING / tokens

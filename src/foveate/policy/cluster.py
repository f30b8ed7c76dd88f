"""What the planner knows of a cluster: its nodes, its links and its kernels' speeds."""

import functools
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from foveate.files import read_json, write_json
from foveate.ops.backends import HOPPER, TRITON
from foveate.policy.costs import Costs, overheads
from foveate.schema import Count, Positive, Section, Whole

_FORMAT = "foveate-cluster", 1
_Time = Annotated[float, Field(ge=0)]

# cuDNN's attention on an H100 by head size, as `Kernels.dense` has it, and the length at which
# `foveate cluster` times kernels.
_H100_DENSE = {64: (0.539, 1.38), 96: (0.797, 2.28), 128: (0.866, 2.24), 256: (1.48, 6.99)}
_TIMED_TOKENS = 65_536


class Kernels(Section):
    """Milliseconds for 10^9 pairs of a query and a key, forward and backward.

    Sparse attention takes `fixed`, for selection and the tail, plus `kept` times the keep ratio.
    """

    head_dim: Count
    dense: tuple[_Time, _Time]
    fixed: tuple[_Time, _Time]
    kept: tuple[_Time, _Time]

    def costs(self, forwards: int, backward: bool) -> Costs:
        """In seconds for one pair, over this many forward passes and any backward one."""
        dense, fixed, per_key = (
            1e-12 * (forwards * times[0] + backward * times[1])
            for times in (self.dense, self.fixed, self.kept)
        )
        return Costs(other=0.0, select=0.0, fixed=fixed, per_key=per_key, dense=dense)


class Gpu(Section):
    """`call_ms` is what one call of the sparse kernels takes however small it is."""

    name: str
    memory_gib: Positive
    matmul_tflops: Positive
    copy_gb: Positive
    call_ms: _Time
    kernels: Annotated[tuple[Kernels, ...], Field(min_length=1)]

    def times(self, head_dim: int) -> Kernels:
        """Of the nearest head size that was measured, scaled to this one."""
        near = min(self.kernels, key=lambda each: abs(each.head_dim - head_dim))
        scale = head_dim / near.head_dim
        pairs = {name: getattr(near, name) for name in ("dense", "fixed", "kept")}
        return near.model_copy(update={n: (a * scale, b * scale) for n, (a, b) in pairs.items()})


def _h100_kernels(head_dim: int) -> Kernels:
    """The cost model's sparse kernels, beside the measured dense ones."""
    forward, backward = dense = _H100_DENSE[head_dim]
    costs = (HOPPER if head_dim in (64, 128) else TRITON).costs(head_dim)
    return Kernels(
        head_dim=head_dim,
        dense=dense,
        fixed=(forward * sum(overheads(_TIMED_TOKENS)), backward * costs.backward_fixed),
        kept=(forward * costs.per_key, backward * costs.backward_per_key),
    )


@functools.cache
def reference_gpu() -> Gpu:
    """The GPU that the planner assumes unless a cluster file describes another."""
    return Gpu(
        name="NVIDIA H100 80GB HBM3",
        memory_gib=79.2,
        matmul_tflops=645.0,
        copy_gb=2890.0,
        call_ms=0.499,
        kernels=tuple(map(_h100_kernels, _H100_DENSE)),
    )


class Cluster(Section):
    """A cluster file. Speeds are in GB/s, in each direction.

    Attributes:
        nodes: each rank's node, or else `ranks_per_node`. With neither, a job detects them.
        inside_gb: of one GPU, to others of its node.
        between_gb: of one node, to others.
    """

    nodes: tuple[Whole, ...] | None = None
    ranks_per_node: Count | None = None
    inside_gb: Positive = 450
    between_gb: Positive = 25
    inside_latency_ms: _Time = 0.02
    between_latency_ms: _Time = 0.05
    card: Gpu = Field(default_factory=reference_gpu)

    def nodes_of(self, ranks: tuple[int, ...]) -> tuple[int, ...] | None:
        if self.nodes is not None:
            if max(ranks) >= len(self.nodes):
                raise ValueError(
                    f"the cluster file lists the nodes of {len(self.nodes)} ranks, and there is a "
                    f"rank {max(ranks)}; give ranks_per_node instead"
                )
            return tuple(self.nodes[rank] for rank in ranks)
        each = self.ranks_per_node
        return None if each is None else tuple(rank // each for rank in ranks)

    def save(self, path: Path) -> None:
        write_json(path, *_FORMAT, self.model_dump(mode="json", exclude_none=True))

    @classmethod
    def load(cls, path: str | Path | None) -> Self:
        if path is None:
            return cls()
        if not Path(path).is_file():
            raise FileNotFoundError(f"the cluster file {path} does not exist")
        stored = read_json(Path(path), *_FORMAT)
        try:
            return cls.parse(stored)
        except ValueError as error:
            raise ValueError(f"{path} cannot be used: {error}") from None

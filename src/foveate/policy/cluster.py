"""What the planner knows of a cluster: its nodes, its links and its kernels' speeds."""

import functools
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field

from foveate.files import read_json, write_json
from foveate.schema import Count, Positive, Section, Whole

_FORMAT = "foveate-cluster", 1
_Time = Annotated[float, Field(ge=0)]


class Kernels(Section):
    """Milliseconds for 10^9 pairs of a query and a key, forward and backward.

    Sparse attention takes `fixed`, for selection and the tail, plus `kept` times the share of keys.
    """

    head_dim: Count
    dense: tuple[_Time, _Time]
    fixed: tuple[_Time, _Time]
    kept: tuple[_Time, _Time]


class Card(Section):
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


@functools.cache
def measured_card() -> Card:
    """The card that `foveate cluster` timed for the manual."""
    return Card.parse(read_json(Path(__file__).with_name("card.json"), *_FORMAT)["card"])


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
    card: Card = Field(default_factory=measured_card)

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

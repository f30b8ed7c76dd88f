"""What ran, what it saved and how sure it is."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class BlockReport:
    """One block's self-attention since `apply`.

    Attributes:
        sparse_calls: calls that ran sparse.
        dense_calls: calls that ran dense, counted by the reason.
        keep: the mean share of keys in the sparse calls, or None if there were none.
        error: the largest relative error that a check accepted, or None if it accepted none.
        sparsity: for each head, the share of keys beyond those that hold 90% of a query's mass.
            It and `recall` are moving averages from training, and None without it.
        recall: the mass of the selected keys, as a share of the best possible for their groups.
        stage: with learned predictors, 1 until they are ready and then 2.
        group: the queries that share one selection.
        stretch: how many times as long in time as it is wide a group is, where the video allows.
        layout: with a group, what its ranks exchanged in the last pass.
        loads: with a group, the seconds that the planner gave each rank in the last pass.
    """

    name: str
    sparse_calls: int
    dense_calls: dict[str, int]
    keep: float | None
    error: float | None
    sparsity: tuple[float, ...] | None
    recall: float | None
    stage: int | None
    group: int
    stretch: float
    layout: str | None = None
    loads: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Report:
    """Every block's account. Print it for a table.

    With a group, this rank has sent `bytes_sent` around attention, `bytes_between_nodes` of them to
    other nodes.
    """

    blocks: tuple[BlockReport, ...]
    backends: tuple[str, ...]
    bytes_sent: int = 0
    bytes_between_nodes: int = 0

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.blocks + other.blocks,
            tuple(sorted({*self.backends, *other.backends})),
            self.bytes_sent + other.bytes_sent,
            self.bytes_between_nodes + other.bytes_between_nodes,
        )

    @property
    def sparse_calls(self) -> int:
        return sum(block.sparse_calls for block in self.blocks)

    @property
    def dense_calls(self) -> int:
        return sum(sum(block.dense_calls.values()) for block in self.blocks)

    @property
    def keep(self) -> float:
        """The share of keys attended exactly, as a mean over all calls, dense ones included."""
        calls = self.sparse_calls + self.dense_calls
        sparse = sum(block.sparse_calls * (block.keep or 0) for block in self.blocks)
        return (sparse + self.dense_calls) / calls if calls else 1.0

    def __str__(self) -> str:
        calls = self.sparse_calls + self.dense_calls
        if calls == 0:
            return "Foveate: no attention has run yet"
        backends = f" ({', '.join(self.backends)})" if self.backends else ""
        width = max(len(block.name) for block in self.blocks)
        trained = any(block.sparsity for block in self.blocks)
        learnt = "  sparsity  recall  stage  group  stretch" if trained else ""
        lines = [
            f"Foveate: {self.sparse_calls} of {calls} attention calls ran sparse{backends}; "
            f"{self.keep:.1%} of all keys were attended exactly",
            f"{'block':<{width}}  sparse   keep      error{learnt}  dense, and why",
        ]
        for block in self.blocks:
            keep = "-" if block.keep is None else f"{block.keep:.1%}"
            error = "unchecked" if block.sparse_calls else "-"
            error = error if block.error is None else f"{block.error:.3f}"
            dense = "; ".join(f"{count} {why}" for why, count in block.dense_calls.items()) or "0"
            if trained:
                sparsity = f"{fmean(block.sparsity):.1%}" if block.sparsity else "-"
                recall = "-" if block.recall is None else f"{block.recall:.1%}"
                learnt = f"  {sparsity:>8}  {recall:>6}  {block.stage or '-':>5}  {block.group:>5}"
                learnt += f"  {block.stretch:>7g}"
            lines.append(
                f"{block.name:<{width}}  {block.sparse_calls:>6}  {keep:>5}  {error:>9}{learnt}  "
                f"{dense}"
            )
        if layouts := Counter(block.layout for block in self.blocks if block.layout):
            used = ", ".join(f"{name} in {count} blocks" for name, count in layouts.items())
            lines.append(
                f"Last layout: {used}. This rank sent {self.bytes_sent / 1e6:,.1f} MB, "
                f"{self.bytes_between_nodes / 1e6:,.1f} of them to other nodes"
            )
        return "\n".join(lines)


@dataclass
class Tally:
    """A block's running account. `keep_sum` stays on the device when the count is decided there."""

    name: str
    sparse_calls: int = 0
    dense_calls: Counter[str] = field(default_factory=Counter)
    keep_sum: float | Tensor = 0.0
    error: float | None = None

    def report(self, **learnt: Any) -> BlockReport:
        keep = float(self.keep_sum) / self.sparse_calls if self.sparse_calls else None
        calls = self.sparse_calls, dict(self.dense_calls)
        return BlockReport(self.name, *calls, keep, self.error, **learnt)

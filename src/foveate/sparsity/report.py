"""What ran, what it saved and how sure it is."""

import math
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
        skipped_calls: calls whose output was extrapolated from earlier steps.
        work: its arithmetic over dense attention's, with selection and checks; profiling aside.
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
        schedule: with reuse, the last request's steps: "A" for an anchor, "F" for fresh keys beside
            the cache, and "." for an extrapolation.
        reuse_error: of those last two, the mean relative error: predicted, and then measured.
        groups: with reuse across nodes, how often a far group was computed, and how often reused.
        group_error: how far off such groups were when computed again: predicted, and measured.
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
    skipped_calls: int
    work: float
    schedule: str
    reuse_error: tuple[float, float] | None
    groups: tuple[int, int]
    group_error: tuple[float, float] | None
    layout: str | None = None
    loads: tuple[float, ...] | None = None

    @property
    def calls(self) -> int:
        return self.sparse_calls + sum(self.dense_calls.values()) + self.skipped_calls


@dataclass(frozen=True)
class Report:
    """Every block's account. Print it for a table.

    With a group, this rank has sent `bytes_sent` around attention, `bytes_between_nodes` of them to
    other nodes. `cache` says how the last request's cache was held, or why there was none.
    """

    blocks: tuple[BlockReport, ...]
    backends: tuple[str, ...]
    bytes_sent: int = 0
    bytes_between_nodes: int = 0
    cache: str | None = None

    def __add__(self, other: "Report") -> "Report":
        return Report(
            self.blocks + other.blocks,
            tuple(sorted({*self.backends, *other.backends})),
            self.bytes_sent + other.bytes_sent,
            self.bytes_between_nodes + other.bytes_between_nodes,
            other.cache or self.cache,
        )

    @property
    def sparse_calls(self) -> int:
        return sum(block.sparse_calls for block in self.blocks)

    @property
    def dense_calls(self) -> int:
        return sum(sum(block.dense_calls.values()) for block in self.blocks)

    @property
    def skipped_calls(self) -> int:
        return sum(block.skipped_calls for block in self.blocks)

    @property
    def work(self) -> float:
        """The arithmetic of all calls, as a share of dense attention's."""
        calls = sum(block.calls for block in self.blocks)
        return sum(block.work * block.calls for block in self.blocks) / calls if calls else 1.0

    @property
    def keep(self) -> float:
        """The share of keys attended exactly, as a mean over all calls, dense ones included."""
        calls = sum(block.calls for block in self.blocks)
        sparse = sum(block.sparse_calls * (block.keep or 0) for block in self.blocks)
        return (sparse + self.dense_calls) / calls if calls else 1.0

    def __str__(self) -> str:
        calls = sum(block.calls for block in self.blocks)
        if calls == 0:
            return "Foveate: no attention has run yet"
        backends = f" ({', '.join(self.backends)})" if self.backends else ""
        skipped = f" and {self.skipped_calls} were extrapolated" if self.skipped_calls else ""
        width = max(len(block.name) for block in self.blocks)
        trained = any(block.sparsity for block in self.blocks)
        learnt = "  sparsity  recall  stage  group  stretch" if trained else ""
        lines = [
            f"Foveate: {self.sparse_calls} of {calls} attention calls ran sparse{backends}{skipped}"
            f"; {self.keep:.1%} of all keys were attended exactly, for {self.work:.1%} of the work",
            f"{'block':<{width}}  sparse   keep      error{learnt}  dense, and why",
        ]
        for block in self.blocks:
            keep = "-" if block.keep is None else f"{block.keep:.1%}"
            error = "unchecked" if block.sparse_calls else "-"
            error = f"{block.reuse_error[1]:.3f}" if block.reuse_error else error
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
        if reusing := [block for block in self.blocks if block.schedule]:
            lines.append("Steps: A anchor, F fresh keys beside the cache, . extrapolated")
            for block in reusing:
                lines.append(f"{block.name:<{width}}  {block.schedule}{_errors(block.reuse_error)}")
        if reused := sum(block.groups[1] for block in self.blocks):
            pairs = [block.group_error for block in self.blocks if block.group_error]
            errors = _errors(tuple(map(fmean, zip(*pairs, strict=True))))
            computed = sum(block.groups[0] for block in self.blocks)
            lines.append(f"Far groups: {computed} computed, {reused} reused{errors}")
        if self.cache:
            lines.append(f"Cache: {self.cache}")
        if layouts := Counter(block.layout for block in self.blocks if block.layout):
            used = ", ".join(f"{name} in {count} blocks" for name, count in layouts.items())
            lines.append(
                f"Last layout: {used}. This rank sent {self.bytes_sent / 1e6:,.1f} MB, "
                f"{self.bytes_between_nodes / 1e6:,.1f} of them to other nodes"
            )
        return "\n".join(lines)


def _errors(pair: tuple[float, ...] | None) -> str:
    return f"  error {pair[0]:.3f} predicted, {pair[1]:.3f} measured" if pair else ""


@dataclass
class Trials:
    """Sums of predicted and of measured errors."""

    count: int = 0
    predicted: float = 0.0
    measured: float = 0.0

    def add(self, predicted: float, measured: float) -> None:
        if math.isfinite(predicted + measured):
            self.count += 1
            self.predicted += predicted
            self.measured += measured

    def means(self) -> tuple[float, float] | None:
        return (self.predicted / self.count, self.measured / self.count) if self.count else None


@dataclass
class Tally:
    """A block's running account. `keep_sum` stays on the device when the count is decided there.

    `work` is what was done besides attending to keys exactly.
    """

    name: str
    sparse_calls: int = 0
    dense_calls: Counter[str] = field(default_factory=Counter)
    skipped_calls: int = 0
    keep_sum: float | Tensor = 0.0
    work: float = 0.0
    error: float | None = None
    schedule: str = ""
    errors: Trials = field(default_factory=Trials)
    groups_computed: int = 0
    groups_reused: int = 0
    group_errors: Trials = field(default_factory=Trials)

    def add_dense(self, why: str) -> None:
        self.dense_calls[why] += 1

    def report(self, **learnt: Any) -> BlockReport:
        kept, dense = float(self.keep_sum), self.dense_calls.total()
        calls = self.sparse_calls + dense + self.skipped_calls
        return BlockReport(
            self.name,
            self.sparse_calls,
            dict(self.dense_calls),
            kept / self.sparse_calls if self.sparse_calls else None,
            self.error,
            skipped_calls=self.skipped_calls,
            work=(self.work + kept + dense) / calls if calls else 1.0,
            schedule=self.schedule,
            reuse_error=self.errors.means(),
            groups=(self.groups_computed, self.groups_reused),
            group_error=self.group_errors.means(),
            **learnt,
        )

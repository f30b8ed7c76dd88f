"""What ran, what it saved and what it cost in error."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

EXACT, SPARSE, FORECAST, LEFT_OUT = "A", "F", ".", "-"
"""The marks of a schedule."""

_LEGEND = {
    EXACT: "computed with all keys",
    SPARSE: "computed with few keys (sparse attention)",
    FORECAST: "forecast",
    LEFT_OUT: "skipped by another tool",
}


@dataclass(frozen=True)
class RequestReport:
    """One request.

    Attributes:
        seconds: that its denoising took.
        speedup: over dense attention at every step, estimated from the work that was done.
        schedule: a mark for each step.
        error: an estimate of the relative error of the final latents, from what each step measured.
            It is None if nothing was measured, or if the latents are not finite.
        predicted_error: the same from what each step was expected to measure.
        calibration: whether one was followed, or why it was not trusted. None without one.
        unused: a line for each reason why a saving was not used, with what the user can do.
        expected_psnr: to the video without Foveate, in dB, if a calibration was followed.
        is_finite: false if NaN or infinity was seen in the latents.
        costs: the file of kernel times that it planned by, and their GPU. None without one.
    """

    seconds: float
    speedup: float
    schedule: str
    error: float | None
    predicted_error: float | None
    calibration: str | None = None
    unused: tuple[str, ...] = ()
    expected_psnr: float | None = None
    is_finite: bool = True
    costs: str | None = None

    @property
    def forecast_steps(self) -> int:
        return self.schedule.count(FORECAST)

    @property
    def computed_steps(self) -> int:
        return self.schedule.count(EXACT) + self.schedule.count(SPARSE)

    def __str__(self) -> str:
        text = f"{self.seconds:.1f} s, an estimated {self.speedup:.1f}× the speed of dense; "
        text += f"{self.computed_steps} steps computed and {self.forecast_steps} forecast"
        if self.error is not None:
            text += f"; estimated error {self.error:.3f}"
        if self.expected_psnr is not None:
            text += f", or a PSNR of about {self.expected_psnr:.0f} dB"
        if not self.is_finite:
            text += "; the latents are not finite, so check the prompt's embeddings, the noise and "
            text += "the precision"
        if self.calibration:
            text += f"; calibration {self.calibration}"
        if self.costs:
            text += f"; costs from {self.costs}"
        marks = (mark for mark in _LEGEND if mark != LEFT_OUT or mark in self.schedule)
        legend = ", ".join(f"'{mark}' {_LEGEND[mark]}" for mark in marks)
        steps = [f"Steps: {self.schedule}", f"Legend: {legend}"] if self.schedule else []
        return "\n".join([text, *self.unused, *steps])


@dataclass(frozen=True)
class BlockReport:
    """One block's self-attention since `apply`, or since the report was reset.

    Attributes:
        sparse_calls: calls that ran sparse.
        dense_calls: calls that ran dense, counted by the reason.
        skipped_calls: calls that did not run: those of forecast steps, and the `left_out_calls`.
        left_out_calls: calls that another tool skipped. They are no saving of Foveate's.
        work: its arithmetic over dense attention's, with selection and checks; profiling aside.
        keep: the mean keep ratio in the sparse calls, or None if there were none.
        error: the largest relative error that was expected of sparse attention alone, if any.
        sparsity: for each head, the share of keys beyond those that hold 90% of a query's mass.
            It and `recall` are moving averages from training, and None without it.
        recall: the mass of the selected keys, as a share of the best possible for their groups.
        stage: with learned predictors, 1 until they are ready and then 2.
        group: the queries that share one selection.
        stretch: how many times as long in time as it is wide a group is, where the video allows.
        layout: with a group, what its ranks exchanged in the last pass.
        loads: with a group, the seconds that the planner gave each rank in the last pass.
        schedule: with reuse, a mark for each step of the last request.
        reuse_error: with reuse, the mean relative error of sparse calls: predicted, and measured.
        groups: with reuse across nodes, how often a far group was computed, and how often reused.
        group_error: `reuse_error`, of the calls that reused some.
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
    left_out_calls: int = 0

    @property
    def calls(self) -> int:
        return self.sparse_calls + sum(self.dense_calls.values()) + self.skipped_calls


@dataclass(frozen=True)
class Report:
    """The last `request`, and every block's counts. Print it to read them.

    With a group, this rank has sent `bytes_sent` around attention, `bytes_between_nodes` of them to
    other nodes. `cache` says how the last request's cache was held, or why there was none.
    """

    blocks: tuple[BlockReport, ...]
    backends: tuple[str, ...]
    bytes_sent: int = 0
    bytes_between_nodes: int = 0
    cache: str | None = None
    request: RequestReport | None = None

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
    def _calls(self) -> int:
        """Those that were Foveate's to answer."""
        return sum(block.calls - block.left_out_calls for block in self.blocks)

    @property
    def work(self) -> float:
        """The arithmetic of all calls, as a share of dense attention's."""
        total = sum(block.work * (block.calls - block.left_out_calls) for block in self.blocks)
        return total / self._calls if self._calls else 1.0

    @property
    def keep(self) -> float:
        """The share of keys attended exactly, as a mean over all calls, dense ones included."""
        sparse = sum(block.sparse_calls * (block.keep or 0) for block in self.blocks)
        return (sparse + self.dense_calls) / self._calls if self._calls else 1.0

    def __str__(self) -> str:
        if not self._calls:
            return f"Foveate: {self.request or 'no attention has run yet'}"
        sections = self._opening(), self._by_block(), self._schedules(), self._ranks()
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def _opening(self) -> list[str]:
        backends = f" ({', '.join(self.backends)})" if self.backends else ""
        left_out = sum(block.left_out_calls for block in self.blocks)
        forecast = self.skipped_calls - left_out
        skipped = f" and {forecast} were in forecast steps" if forecast else ""
        calls = (
            f"{self.sparse_calls} of {self._calls} attention calls ran sparse{backends}{skipped}; "
            f"{self.keep:.1%} of all keys were attended exactly, for {self.work:.1%} of the work"
        )
        if left_out:
            calls += f". Another tool skipped {left_out} more"
        if self.request is None or not self.request.schedule:
            return [f"Foveate: {calls}"]
        cache = [f"Cache: {self.cache}"] if self.cache else []
        return [f"Foveate: {self.request}", *cache, f"All requests: {calls}"]

    def _by_block(self) -> list[str]:
        trained = any(block.sparsity for block in self.blocks)
        learnt = ["sparsity", "recall", "stage", "group", "stretch"] * trained
        rows = [["block", "sparse", "keep", "error", *learnt, "dense, and why"]]
        for block in self.blocks:
            error = block.error or (block.reuse_error[1] if block.reuse_error else None)
            checked = _shown(error, ".3f") if error or not block.sparse_calls else "unchecked"
            learnt = [_shown(block.sparsity and fmean(block.sparsity), ".1%")]
            learnt += [_shown(block.recall, ".1%"), _shown(block.stage, "d"), str(block.group)]
            learnt += [f"{block.stretch:g}"]
            dense = "; ".join(f"{count} {why}" for why, count in block.dense_calls.items()) or "0"
            first = [block.name, str(block.sparse_calls), _shown(block.keep, ".1%"), checked]
            rows.append([*first, *learnt * trained, dense])
        return ["Attention by block", *_aligned(rows)]

    def _schedules(self) -> list[str]:
        rows = [[b.name, b.schedule + _errors(b.reuse_error)] for b in self.blocks if b.schedule]
        return ["Steps by block, in the last request", *_aligned(rows)] if rows else []

    def _ranks(self) -> list[str]:
        if not (layouts := Counter(block.layout for block in self.blocks if block.layout)):
            return []
        used = ", ".join(f"{name} in {count} blocks" for name, count in layouts.items())
        lines = [
            "Ranks",
            f"Last layout: {used}. This rank sent {self.bytes_sent / 1e6:,.1f} MB, "
            f"{self.bytes_between_nodes / 1e6:,.1f} of them to other nodes",
        ]
        if reused := sum(block.groups[1] for block in self.blocks):
            pairs = [block.group_error for block in self.blocks if block.group_error]
            errors = _errors(tuple(map(fmean, zip(*pairs, strict=True))))
            computed = sum(block.groups[0] for block in self.blocks)
            lines.append(f"Far groups: {computed} computed, {reused} reused{errors}")
        return lines


def _shown(value: object, form: str) -> str:
    return "-" if value is None else format(value, form)


def _errors(pair: tuple[float, ...] | None) -> str:
    return f"  error {pair[1]:.3f} measured, {pair[0]:.3f} predicted" if pair else ""


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first and the last column go left, and the figures between them right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([first.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), last])
        for first, *figures, last in rows
    ]

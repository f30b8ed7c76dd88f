"""The counts from which reports are made: a fold over what the layers returned."""

import math
import threading
import time
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.placement import PROBED_QUERIES
from foveate.policy.costs import selection_work, sparse_work
from foveate.policy.estimate import Stage, estimate_of
from foveate.policy.layer_history import PROBE_KEEP
from foveate.policy.plans import Action, StepPlan
from foveate.policy.reasons import Reason
from foveate.runtime.context import LayerResult
from foveate.runtime.measuring import PROBED_GROUPS
from foveate.runtime.report import EXACT, FORECAST, LEFT_OUT, SPARSE, RequestReport
from foveate.runtime.workload import Workload


@dataclass
class ErrorSums:
    """Of predicted and of measured errors."""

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
class BlockStats:
    """One layer's counts.

    Attributes:
        forecast_calls: that Foveate skipped, and `left_out_calls` those that another tool did.
        keep_sum: stays on the device when the keep ratios are decided there.
        work: the arithmetic besides attending to keys exactly.
    """

    sparse_calls: int = 0
    dense_calls: Counter[str] = field(default_factory=Counter)
    forecast_calls: int = 0
    left_out_calls: int = 0
    keep_sum: float | Tensor = 0.0
    work: float = 0.0
    error: float | None = None
    errors: ErrorSums = field(default_factory=ErrorSums)
    groups_computed: int = 0
    groups_reused: int = 0
    group_errors: ErrorSums = field(default_factory=ErrorSums)
    stretch: float | None = None


@dataclass
class StepStats:
    """One step of a request.

    Attributes:
        computed: why it was computed, or None if the model never ran.
        marks: by layer, what it did in its first call.
        reusing: the layers of the models that might use earlier steps.
        time: its estimated cost, and `dense_time` that of the same calls without Foveate.
    """

    computed: Reason | None = None
    marks: dict[str, str] = field(default_factory=dict)
    reusing: set[str] = field(default_factory=set)
    time: float = 0.0
    dense_time: float = 0.0

    @property
    def mark(self) -> str:
        marks = set(self.marks.values())
        order = (mark for mark in (SPARSE, EXACT, LEFT_OUT) if mark in marks)
        return FORECAST if self.computed is None else next(order, EXACT)


@dataclass
class RequestStats:
    """One request's counts.

    Attributes:
        errors: by video and then by trajectory.
        dense_reasons: of its dense attention calls.
        unshared, uncached: why CFG branches shared nothing, and why there was no cache.
        no_attention: why there was no sparse attention, if no layer reached Foveate.
        facts: what the reasons' texts refer to.
        explanations: the host's own, for reasons whose advice names a setting that it lacks.
    """

    started: float = field(default_factory=time.perf_counter)
    ended: float = 0.0
    steps: list[StepStats] = field(default_factory=list)
    errors: dict[Hashable, dict[int, Stage]] = field(default_factory=dict)
    sparse_calls: int = 0
    dense_reasons: Counter[Reason] = field(default_factory=Counter)
    unshared: Reason | None = None
    uncached: Reason | None = None
    cache: str | None = None
    calibration: str | None = None
    costs: str | None = None
    no_attention: Reason = Reason.UNKNOWN_ATTENTION
    facts: dict[str, object] = field(default_factory=dict)
    explanations: Mapping[Reason, str] = field(default_factory=dict)

    def block_schedule(self, name: str) -> str:
        own = (step for step in self.steps if name in step.reusing)
        return "".join(step.marks.get(name, FORECAST) for step in own)

    def report(self) -> RequestReport:
        by_video = [estimate_of([*stages.values()]) for stages in self.errors.values()]
        is_finite = None not in by_video
        worst = max(filter(None, by_video), default=None) if is_finite else None
        spent = sum(step.time for step in self.steps)
        return RequestReport(
            max(0.0, self.ended - self.started),
            sum(step.dense_time for step in self.steps) / spent if spent else 1.0,
            "".join(step.mark for step in self.steps),
            worst.measured if worst else None,
            worst.predicted if worst else None,
            self.calibration,
            self._unused(),
            worst.psnr if worst else None,
            is_finite,
            self.costs,
        )

    def _unused(self) -> tuple[str, ...]:
        computed = Counter(step.computed for step in self.steps)
        dense = None
        if self.steps and not self.sparse_calls:
            dense = _main_reason(self.dense_reasons) or self.no_attention
        reasons = {
            "forecasts": None if None in computed else _main_reason(computed),
            "sparse attention": dense,
            "sharing between CFG branches": self.unshared,
            "cache": self.uncached,
        }
        return unused_lines(reasons, self.facts, self.explanations)


def unused_lines(
    reasons: Mapping[str, Reason | None],
    facts: Mapping[str, object],
    explanations: Mapping[Reason, str],
) -> tuple[str, ...]:
    """A line for each of the `reasons`, with the savings that it ruled out."""
    lines = []
    for reason in dict.fromkeys(filter(None, reasons.values())):
        *others, last = (saving for saving, why in reasons.items() if why is reason)
        savings = f"{', '.join(others)} or {last}" if others else last
        lines.append(f"no {savings}: {explanations.get(reason) or reason.explanation(facts)}")
    return tuple(lines)


def _main_reason(counts: Mapping[Reason | None, int] | Mapping[Reason, int]) -> Reason | None:
    """The most common one. All requests have first steps, which count only if nothing else does."""
    reasons = [(why is not Reason.TOO_FEW_STEPS, count, why) for why, count in counts.items()]
    return max(reasons, key=lambda each: each[:2])[2] if reasons else None


@dataclass
class PassRecord:
    """A forward pass, whose `results` its layers fill in.

    Attributes:
        facts: what the texts of its reasons refer to.
        counted: the layers whose results have been added to the stats.
    """

    names: Sequence[str]
    plan: StepPlan
    workload: Workload
    results: Mapping[int, LayerResult]
    facts: Mapping[str, object]
    request: RequestStats | None
    step: StepStats | None
    counted: set[int] = field(default_factory=set)


def dense_time(workload: Workload) -> float:
    """Of one layer without Foveate, in a unit that compares between calls of any size."""
    shape = workload.shape
    attention = shape.dense_flops * (1 + shape.text / shape.tokens) ** 2
    return attention * (1 + workload.halves) * (workload.costs.other + 1)


class Stats:
    """The counts of one handle, which several threads may add to."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        with self._lock:
            self.blocks: dict[str, BlockStats] = {}
            self.backends: set[str] = set()
            self._running: dict[int, PassRecord] = {}
            self._last_request: RequestStats | None = None
            self._thread = threading.local()

    def block(self, name: str) -> BlockStats:
        return self.blocks.get(name) or self.blocks.setdefault(name, BlockStats())

    @property
    def last_request(self) -> RequestStats | None:
        """This thread's, or the last of any thread if this one has made none."""
        return getattr(self._thread, "request", self._last_request)

    def note_request(self, request: RequestStats) -> None:
        if getattr(self._thread, "request", None) is not request:
            self._thread.request = self._last_request = request

    def begin_pass(self, record: PassRecord) -> None:
        self.end_pass()
        with self._lock:
            self._running[threading.get_ident()] = record

    def end_pass(self) -> None:
        """Count this thread's pass. A `VideoAttention` never says that its pass has ended."""
        with self._lock:
            if record := self._running.pop(threading.get_ident(), None):
                self._count(record)

    def catch_up(self) -> None:
        """Count the layers that have run in passes that are not known to have ended."""
        with self._lock:
            for record in self._running.values():
                self._count(record)

    def _count(self, record: PassRecord) -> None:
        for layer, result in list(record.results.items()):
            if layer not in record.counted:
                record.counted.add(layer)
                self._count_in_block(record, layer, result)
                _count_in_request(record, layer, result)

    def _count_in_block(self, record: PassRecord, layer: int, result: LayerResult) -> None:
        ran, block, tokens = (
            result.ran,
            self.block(record.names[layer]),
            record.workload.shape.tokens,
        )
        far = record.plan.storage.far if layer < record.plan.storage.layers else 0
        reused = sum(map(len, ran.reused_groups))
        reached = 1 - reused / (1 + far)
        queries = ran.probes_sparse * (1 + sparse_work(PROBE_KEEP)) * PROBED_GROUPS * GROUP
        queries += (record.plan.measures and ran.error is not None) * PROBED_QUERIES
        block.stretch = record.plan.stretch
        block.work += min(1.0, queries / tokens)
        block.groups_computed += far - reused
        block.groups_reused += reused
        if ran.action != Action.DENSE:
            self.backends.add(record.workload.device.backend.name)
            # The keys of a sparse call are in `keep_sum`, and an anchor's come on top of all keys.
            block.work += reached * sparse_work(ran.mean_keep * (ran.action == Action.ANCHOR))
            block.work += ran.selects * selection_work(tokens)
        if ran.is_exact:
            block.dense_calls[ran.reason.label(record.facts) if ran.reason else ""] += 1
            return
        block.sparse_calls += 1
        by_mass = result.keep is not None and result.keep.ndim > 1
        found = result.keep.mean() if by_mass and result.keep is not None else None
        block.keep_sum = block.keep_sum + (reached * ran.mean_keep if found is None else found)
        if ran.action == Action.SPARSE and ran.error is not None:
            block.error = max(block.error or 0.0, ran.error)

    def add_forecast(self, names: Sequence[str]) -> None:
        with self._lock:
            for name in names:
                self.block(name).forecast_calls += 1

    def add_left_out(self, name: str) -> None:
        with self._lock:
            self.block(name).left_out_calls += 1

    def add_errors(self, names: Sequence[str], ran: StepPlan, errors: Sequence[float]) -> None:
        """The measured error of each layer, in a step that `ran` by this plan."""
        with self._lock:
            for name, plan, error in zip(names, ran.layers, errors, strict=True):
                if plan.error and ran.storage.layers:
                    self.block(name).errors.add(plan.error, error)
                if plan.error and plan.reused_groups:
                    self.block(name).group_errors.add(plan.error, error)


def _count_in_request(record: PassRecord, layer: int, result: LayerResult) -> None:
    if record.request is None or record.step is None:
        return
    ran, plan, work = result.ran, record.plan, record.workload
    record.step.marks.setdefault(record.names[layer], EXACT if ran.is_exact else SPARSE)
    if not ran.is_exact:
        record.request.sparse_calls += 1
    elif ran.reason is not None:
        record.request.dense_reasons[ran.reason] += 1
    costs = work.costs.including(plan.by_content, plan.repairs)
    record.step.dense_time += dense_time(work)
    record.step.time += dense_time(work) * (costs.other + costs.of_plan(ran)) / (costs.other + 1)

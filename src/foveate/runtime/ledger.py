"""The running counts from which a report is made. They are of what ran, not of what was planned."""

import math
import threading
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.placement import PROBED_QUERIES
from foveate.policy import attention, generation
from foveate.policy.costs import Costs, selection_work, sparse_work
from foveate.policy.plans import Action, Measurements, StepPlan
from foveate.runtime.denoising import TRIAL_GROUPS
from foveate.runtime.report import EXACT, FORECAST, SPARSE, RequestReport
from foveate.runtime.trajectory import Trajectory


@dataclass
class Errors:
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
    """One layer's counts. `keep_sum` stays on the device when the shares are decided there.

    `work` is the arithmetic besides attending to keys exactly.
    """

    sparse_calls: int = 0
    dense_calls: Counter[str] = field(default_factory=Counter)
    skipped_calls: int = 0
    keep_sum: float | Tensor = 0.0
    work: float = 0.0
    error: float | None = None
    errors: Errors = field(default_factory=Errors)
    groups_computed: int = 0
    groups_reused: int = 0
    group_errors: Errors = field(default_factory=Errors)
    stretch: float | None = None


class _Step(NamedTuple):
    """`marks` says what each layer did in its first call, and `names` which may reuse."""

    timestep: float
    names: list[str]
    marks: dict[str, str]


class Account:
    """One request's counts. Times are in layers of dense attention, as `Costs` has them."""

    def __init__(self) -> None:
        self.started = self.ended = time.perf_counter()
        self.cache: str | None = None
        self._calibration: str | None = None
        self._steps: list[_Step] = []
        self._time = self._dense_time = 0.0
        self._squares: tuple[float, float] | None = None

    def call(self, timestep: float, names: list[str], reuses: bool) -> None:
        """A model whose layers have these `names` is called."""
        if not self._steps or self._steps[-1].timestep != timestep:
            self._steps.append(_Step(timestep, names if reuses else [], {}))
        self.ended = time.perf_counter()

    def calibrated(self, doubt: str | None) -> None:
        """A trajectory has begun under a calibration, and `doubt` says why that may not hold."""
        if doubt:
            self._calibration = f"measured again and its PSNR not promised, since {doubt}"
            warnings.warn(f"Foveate's calibration is {self._calibration}", stacklevel=2)
        self._calibration = self._calibration or "followed"

    def ran(self, name: str, plan: StepPlan, layer: int, costs: Costs) -> None:
        action, keep = plan.layers[layer].action, fmean(plan.layers[layer].keep or [1.0])
        exact = action in (Action.DENSE, Action.ANCHOR)
        mark = EXACT if exact and not plan.layers[layer].stale else SPARSE
        self._steps[-1].marks.setdefault(name, mark)
        costs = costs.including(plan.by_content, plan.repairs)
        self._dense_time += costs.other + 1
        self._time -= plan.layers[layer].int8 * costs.saved_by_int8(keep)
        self._time += (
            costs.other + exact + (action in (Action.ANCHOR, Action.SPARSE)) * costs.select
        )
        self._time += (action != Action.DENSE) * (costs.fixed + costs.per_key * keep)

    def skipped(self, layers: int, costs: Costs) -> None:
        self._dense_time += layers * (costs.other + 1)

    def schedule(self, name: str) -> str:
        return "".join(step.marks.get(name, FORECAST) for step in self._steps if name in step.names)

    def end(self, trajectory: Trajectory) -> None:
        self.ended = time.perf_counter()
        if trajectory.history is not None:
            predicted, measured = generation.final_squares(trajectory.history)
            before = self._squares or (0.0, 0.0)
            self._squares = before[0] + predicted, before[1] + measured

    def report(self) -> RequestReport:
        predicted, measured = map(math.sqrt, self._squares) if self._squares else (None, None)
        speedup = self._dense_time / self._time if self._time else 1.0
        marks = "".join(max(step.marks.values(), default=FORECAST) for step in self._steps)
        seconds = self.ended - self.started
        return RequestReport(seconds, speedup, marks, measured, predicted, self._calibration)


class Ledger:
    """The counts of one handle, which several threads may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.tallies: dict[str, Tally] = {}
        self.backends: set[str] = set()
        self.last: Account | None = None

    def reset(self) -> None:
        self.tallies, self.backends, self.last = {}, set(), None

    def tally(self, name: str) -> Tally:
        return self.tallies.get(name) or self.tallies.setdefault(name, Tally())

    def ran(
        self, name: str, step: StepPlan, layer: int, found: Tensor | None, tokens: int, backend: str
    ) -> None:
        """A layer has run. `found` is its mean share of keys, if the device decided that."""
        plan, tally = step.layers[layer], self.tally(name)
        far, stale = step.storage.far * (layer < step.storage.layers), sum(map(len, plan.stale))
        keep, reached = fmean(plan.keep or [1.0]), 1 - stale / (1 + far)
        tried = plan.trial * (1 + sparse_work(attention.TRIAL_KEEP)) * TRIAL_GROUPS * GROUP
        probed = (step.measures and plan.error is not None) * PROBED_QUERIES
        with self._lock:
            tally.stretch = step.stretch
            tally.work += min(1.0, (tried + probed) / tokens)
            tally.groups_computed += far - stale
            tally.groups_reused += stale
            if plan.action != Action.DENSE:
                self.backends.add(backend)
                tally.work += reached * sparse_work(keep * (plan.action == Action.ANCHOR))
                tally.work += (plan.action != Action.REUSE) * selection_work(tokens)
            if plan.action in (Action.DENSE, Action.ANCHOR) and not stale:
                tally.dense_calls[plan.reason] += 1
                return
            tally.sparse_calls += 1
            tally.keep_sum = tally.keep_sum + (reached * keep if found is None else found)
            if plan.action == Action.SPARSE and plan.error is not None:
                tally.error = max(tally.error or 0.0, plan.error)

    def skipped(self, names: list[str]) -> None:
        with self._lock:
            for name in names:
                self.tally(name).skipped_calls += 1

    def measured(self, names: list[str], step: StepPlan, found: Measurements) -> None:
        errors = attention.guided_errors(step, found).tolist()
        with self._lock:
            for name, plan, error in zip(names, step.layers, errors, strict=True):
                if plan.error and step.storage.layers:
                    self.tally(name).errors.add(plan.error, error)
                if plan.error and plan.stale:
                    self.tally(name).group_errors.add(plan.error, error)

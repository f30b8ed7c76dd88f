"""Plans each forward pass of one transformer: dense or sparse, and with how many keys."""

import math
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.attention import DEFAULT_KEEP
from foveate.ops.backends import resolve
from foveate.ops.order import Grid
from foveate.sparsity import budget
from foveate.sparsity.config import Config
from foveate.sparsity.plan import Check, Plan
from foveate.sparsity.report import Tally

DENSE_NOISE = 0.97
"""Steps noisier than this lay out the scene, and an error there changes the whole video."""

DENOISING_STEPS_PER_CHECK = 4
TRAINING_PASSES_PER_CHECK = 50


class Pass(NamedTuple):
    """What a forward pass is known to be before it runs. `noise` is None in training."""

    grid: Grid
    device: torch.device
    dtype: torch.dtype
    noise: float | None


@dataclass
class _Course:
    """What the checks have found during one request, or in training on one grid."""

    step: int = -1
    noise: float | None = None
    squares: list[Tensor] = field(default_factory=list)  # of each block's check, not yet read
    budgets: list[budget.Budget] = field(default_factory=list)
    keep: list[Tensor] = field(default_factory=list)


class Dispatcher:
    def __init__(self, config: Config, names: list[str], heads: int, head_dim: int) -> None:
        self.config, self.heads, self.head_dim = config, heads, head_dim
        self.tallies = [Tally(name) for name in names]
        self.backends: set[str] = set()
        self.ladder = budget.ladder(config.keep or budget.LEAST_KEEP)
        self._courses: dict[tuple[Grid, torch.device, bool], _Course] = {}

    def end_request(self) -> None:
        """Forget what was measured in generation, so that no video depends on an earlier one."""
        self._courses = {key: course for key, course in self._courses.items() if key[2]}

    def plan(self, now: Pass) -> list[Plan]:
        """A plan for each block. `settle` must follow once the blocks have run."""
        config = self.config
        dense = Plan(now.grid, config.tail, config.backend)
        if config.dispatch == "dense" or config.keep == 1 or config.mass == 1:
            return [self._dense(tally, dense, "as asked") for tally in self.tallies]
        backend = resolve(config.backend, now.device, now.dtype, self.head_dim)
        if config.dispatch == "sparse":
            share = 0.0 if config.mass else config.keep or DEFAULT_KEEP
            keep = torch.full((self.heads,), share, dtype=torch.float32, device=now.device)
            return [self._sparse(tally, dense, keep, share, backend) for tally in self.tallies]

        limit = budget.break_even(backend, training=now.noise is None)
        if not budget.long_enough(backend, math.prod(now.grid), self.heads):
            why = f"sequence too short to gain ({math.prod(now.grid)} tokens)"
            return [self._dense(tally, dense, why) for tally in self.tallies]
        if self.ladder[0] > limit:
            why = f"low sparsity: keep is above {limit:.0%}, where dense is faster"
            return [self._dense(tally, dense, why) for tally in self.tallies]

        course, checks = self._advance(now)
        plans = []
        for block, (tally, check) in enumerate(zip(self.tallies, checks, strict=True)):
            checked = dense._replace(check=check)
            if not course.budgets:
                plans.append(self._dense(tally, checked, "first steps"))
            elif (share := fmean(course.budgets[block].keep)) > limit:
                why = f"low sparsity: error above {config.tolerance:g} with {limit:.0%} of the keys"
                plans.append(self._dense(tally, checked, why))
            else:
                tally.error = max(tally.error or 0.0, course.budgets[block].error)
                plans.append(self._sparse(tally, checked, course.keep[block], share, backend))
        return plans

    def settle(self, plans: list[Plan]) -> None:
        """Count the keys that were decided on the device."""
        for tally, plan in zip(self.tallies, plans, strict=True):
            if plan.kept is not None:
                tally.keep_sum = tally.keep_sum + plan.kept

    def _dense(self, tally: Tally, plan: Plan, why: str) -> Plan:
        tally.dense_calls[why] += 1
        return plan

    def _sparse(self, tally: Tally, plan: Plan, keep: Tensor, share: float, backend: str) -> Plan:
        self.backends.add(backend)
        tally.sparse_calls += 1
        if self.config.mass is not None:
            return plan._replace(keep=keep, mass=self.config.mass, kept=keep.new_zeros(()))
        tally.keep_sum = tally.keep_sum + share
        return plan._replace(keep=keep)

    def _advance(self, now: Pass) -> tuple[_Course, list[Check]]:
        """The course that this pass belongs to, with the last step's checks read, and its own."""
        key = (now.grid, now.device, now.noise is None)
        course = self._courses.setdefault(key, _Course())
        if now.noise is not None and course.noise is not None and now.noise > course.noise:
            course = self._courses[key] = _Course()  # noise rises only when a request begins

        # Guidance branches share a noise level, and so a step, its budgets and its checks.
        if now.noise is None or now.noise != course.noise:
            course.noise = now.noise
            if course.squares:
                self._read(course, now.device)
            course.step += now.noise is None or now.noise <= DENSE_NOISE
            period = TRAINING_PASSES_PER_CHECK if now.noise is None else DENOISING_STEPS_PER_CHECK
            due = course.step >= 0 and course.step % period == 0
            course.squares = [self._zeros(now.device) for _ in self.tallies] if due else []

        turn = torch.tensor([course.step if course.squares else -1], device="cpu")
        squares = course.squares or [self._zeros(now.device)] * len(self.tallies)
        return course, [Check(self.ladder, turn, block) for block in squares]

    def _zeros(self, device: torch.device) -> Tensor:
        return torch.zeros(1 + len(self.ladder), self.heads, dtype=torch.float32, device=device)

    def _read(self, course: _Course, device: torch.device) -> None:
        squares = torch.stack(course.squares).tolist()
        course.budgets = [budget.allot(self.ladder, s, self.config.tolerance) for s in squares]
        course.keep = [
            torch.tensor(found.keep, dtype=torch.float32, device=device) for found in course.budgets
        ]

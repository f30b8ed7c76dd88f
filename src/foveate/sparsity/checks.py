"""In generation: when blocks are checked against exact attention, and what the checks allow."""

import functools
from dataclasses import dataclass, field

from torch import Tensor

from foveate.ops.order import Grid, Layout
from foveate.sparsity import budget
from foveate.sparsity.config import Config
from foveate.sparsity.probe import probe
from foveate.sparsity.selector import Selector
from foveate.sparsity.visit import Watcher

DENSE_NOISE = 0.97
"""Steps noisier than this lay out the scene, and an error there changes the whole video."""

STEPS_PER_CHECK = 4


@dataclass
class _Course:
    """One request on one grid."""

    step: int = -1
    noise: float | None = None
    squares: dict[int, Tensor] = field(default_factory=dict)  # by block, not yet read
    budgets: dict[int, budget.Budget] = field(default_factory=dict)


class Checks:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.ladder = budget.ladder(config.keep or budget.LEAST_KEEP)
        self._courses: dict[Grid, _Course] = {}

    def end_request(self) -> None:
        """Forget what was measured, so that no video depends on an earlier one."""
        self._courses.clear()

    def advance(
        self, grid: Grid, noise: float, selectors: list[Selector]
    ) -> tuple[list[budget.Budget | None], list[Watcher | None]]:
        """For each block of a pass: the keys that the last check found it to need, and its own."""
        course = self._courses.setdefault(grid, _Course())
        if course.noise is not None and noise > course.noise:
            course = self._courses[grid] = _Course()  # noise rises only when a request begins

        # Guidance branches share a noise level, and so a step, its budgets and its checks.
        if noise != course.noise:
            course.noise = noise
            course.step += noise <= DENSE_NOISE
            for block, squares in course.squares.items():
                found = budget.allot(self.ladder, squares.tolist(), self.config.tolerance)
                course.budgets[block] = found
            course.squares = {}
        due = course.step >= 0 and course.step % STEPS_PER_CHECK == 0
        watchers = [functools.partial(self._check, course, *pair) for pair in enumerate(selectors)]
        budgets = [course.budgets.get(block) for block in range(len(selectors))]
        return budgets, [watcher if due else None for watcher in watchers]

    def _check(
        self,
        course: _Course,
        block: int,
        selector: Selector,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layout: Layout,
    ) -> None:
        found = probe(q, k, v, layout, selector, self.ladder, self.config.tail, course.step)
        course.squares[block] = found + course.squares.get(block, 0)

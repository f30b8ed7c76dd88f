"""In generation: when blocks are checked against exact attention, and what the checks allow."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from foveate.ops.order import Grid, Layouts
from foveate.sparsity import budget
from foveate.sparsity.budget import Budget
from foveate.sparsity.config import Config, allowed_error
from foveate.sparsity.probe import probe
from foveate.sparsity.site import Sight
from foveate.sparsity.visit import Watcher

DENSE_NOISE = 0.97
"""Steps noisier than this lay out the scene, and an error there changes the whole video."""

STEPS_PER_CHECK = 4


class Findings(NamedTuple):
    """For one pass: its token order, and each block's keys, if known, and its watcher, if any."""

    stretch: float
    budgets: list[Budget | None]
    watchers: list[Watcher | None]


@dataclass
class _Course:
    """One request on one grid. Its first check tries all `stretches`, and keeps one."""

    stretches: tuple[float, ...]
    step: int = -1
    noise: float | None = None
    squares: dict[float, dict[int, Tensor]] = field(default_factory=dict)  # not yet read
    budgets: dict[int, Budget] = field(default_factory=dict)


class Checks:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.ladder = budget.ladder(config.keep or budget.LEAST_KEEP)
        self._courses: dict[Grid, _Course] = {}

    def end_request(self) -> None:
        """Forget what was measured, so that no video depends on an earlier one."""
        self._courses.clear()

    def orders(self, grid: Grid) -> int:
        """How many token orders a check tries now."""
        return len(self._courses[grid].stretches)

    def advance(
        self,
        grid: Grid,
        noise: float,
        blocks: int,
        layouts: Layouts,
        stretches: tuple[float, ...],
    ) -> Findings:
        course = self._courses.setdefault(grid, _Course(stretches))
        if course.noise is not None and noise > course.noise:
            course = self._courses[grid] = _Course(stretches)  # it rises only as a request begins

        # Guidance branches share a noise level, and so a step, its budgets and its checks.
        if noise != course.noise:
            course.noise = noise
            course.step += noise <= DENSE_NOISE
            if course.squares:
                self._read(course)
        due = course.step >= 0 and course.step % STEPS_PER_CHECK == 0
        check = functools.partial(self._check, course, layouts)
        return Findings(
            course.stretches[0],
            [course.budgets.get(block) for block in range(blocks)],
            [functools.partial(check, block) if due else None for block in range(blocks)],
        )

    def _read(self, course: _Course) -> None:
        """Take the order that needs the fewest keys, and of those the one that errs least."""
        found = {
            stretch: {
                block: budget.allot(self.ladder, squares.tolist(), allowed_error(self.config))
                for block, squares in blocks.items()
            }
            for stretch, blocks in course.squares.items()
        }

        def cost(stretch: float) -> tuple[float, float]:
            budgets = found[stretch].values()
            return sum(sum(b.keep) for b in budgets), sum(b.error or 0.0 for b in budgets)

        best = min(found, key=cost)
        course.stretches, course.squares = (best,), {}
        course.budgets |= found[best]

    def _check(self, course: _Course, layouts: Layouts, block: int, sight: Sight) -> None:
        for stretch in course.stretches:
            ordered = sight._replace(layout=layouts(sight.q.device, stretch))
            found = probe(ordered, self.ladder, self.config.tail, course.step)
            blocks = course.squares.setdefault(stretch, {})
            blocks[block] = found + blocks.get(block, 0)

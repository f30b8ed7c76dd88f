"""Plans each forward pass of one transformer: dense or sparse, and with how many keys."""

import functools
import math
import warnings
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.devices import constant
from foveate.ops.backends import resolve
from foveate.ops.order import Grid, Layout, Layouts, layout_of
from foveate.ops.selection import keep_for_mass
from foveate.sparsity import stash, table, work
from foveate.sparsity.budget import Budget
from foveate.sparsity.checks import Checks, Findings
from foveate.sparsity.config import Config, allowed_error, is_dense
from foveate.sparsity.learner import Learner
from foveate.sparsity.profiler import STRETCHES
from foveate.sparsity.report import BlockReport, Tally
from foveate.sparsity.site import Sight, Site
from foveate.sparsity.visit import Keep, Teacher, Visit, Watcher

_PASSES_WITHOUT_STEP = 256


class Pass(NamedTuple):
    """What a forward pass is known to be before it runs.

    Attributes:
        text_mask: of the text that follows the video, if attention is joint.
        noise: the level of a denoising step. None in training and validation.
        teaches: it is a training pass.
        backward: a backward pass may follow.
    """

    grid: Grid
    text_mask: Tensor | None
    batch: int
    device: torch.device
    dtype: torch.dtype
    noise: float | None
    teaches: bool
    backward: bool

    def layout(self, device: torch.device, stretch: float) -> Layout:
        mask = None if self.text_mask is None else self.text_mask.to(device)
        return layout_of(self.grid, device, mask, stretch=stretch)


class Dispatcher:
    def __init__(self, config: Config, names: list[str], heads: int, head_dim: int) -> None:
        self.config, self.heads, self.head_dim = config, heads, head_dim
        self.tallies = [Tally(name) for name in names]
        self.backends: set[str] = set()
        self.learner = Learner(config, names, heads, head_dim)
        self.checks = Checks(config)
        self.stretch = self.learner.stretch  # of the last pass
        self._training_passes = 0

    def size(self, now: Pass) -> table.Work:
        backend = resolve(self.config.backend, now.device, now.dtype, self.head_dim)
        shape = now.batch * self.heads, math.prod(now.grid), self.head_dim
        return table.Work(backend, now.device, now.dtype, *shape, now.noise is None)

    def plan(self, now: Pass, costs: Callable[[table.Work], table.Costs]) -> list[Visit]:
        """A visit for each block."""
        config = self.config
        if is_dense(config):
            return self._all_dense(now, "as asked")
        size, limit = self.size(now), 1.0
        if config.dispatch == "auto":
            limit, fits, _ = costs(size)
            if limit == 0:
                return self._all_dense(now, f"sequence too short to gain ({size.tokens} tokens)")
            if not fits:
                return self._all_dense(now, "the selection needs too much memory")
            if self.checks.ladder[0] > limit:
                why = f"low sparsity: keep is above {limit:.0%}, where dense is faster"
                return self._all_dense(now, why)

        selectors = self.learner.selectors(now.device)
        layouts = functools.cache(now.layout)
        self.stretch, budgets, watchers = self._findings(now, layouts)
        teachers: list[Teacher | None] = [None] * len(self.tallies)
        if now.teaches:
            watchers, teachers = self.learner.lessons(layouts)
        site = Site(functools.partial(layouts, stretch=self.stretch))
        offload = size.selection_bytes * len(self.tallies) > stash.OFFLOAD_BYTES
        visits = []
        last = None
        for block, (tally, found) in enumerate(zip(self.tallies, budgets, strict=True)):
            visit = Visit(site, selectors[block], config.tail, watchers[block], teachers[block])
            visits.append(visit)
            if visit.watch and not now.teaches:
                tally.work += self.checks.orders(now.grid) * work.probe(
                    self.checks.ladder, size.tokens
                )
            if obstacle := self.learner.obstacle(block):
                tally.add_dense(obstacle)
            elif found is None:
                tally.add_dense("first steps")
            elif fmean(found.keep) > limit and config.dispatch == "auto":
                why = f"low sparsity: error above {allowed_error(config):g} with {limit:.0%} kept"
                tally.add_dense(why)
            else:
                self.backends.add(size.backend)
                visit.keep, visit.shares = self._sparse(tally, found, now.device), found.keep
                tally.work += work.sparse(0) + work.selection(size.tokens)
                if now.backward:
                    visit.stash = last = stash.Stash(offload, last)
        return visits

    def report(self) -> list[BlockReport]:
        learner, reports = self.learner, []
        for block, (tally, profile) in enumerate(zip(self.tallies, learner.profiles, strict=True)):
            reports.append(
                tally.report(
                    sparsity=profile and tuple(profile.sparsity[0].tolist()),
                    recall=profile and learner.recalls[block],
                    stage=1 + learner.ready[block] if learner.learns else None,
                    group=learner.groups[block],
                    stretch=self.stretch,
                )
            )
        return reports

    def _all_dense(self, now: Pass, why: str) -> list[Visit]:
        for tally in self.tallies:
            tally.add_dense(why)
        self.stretch = self.learner.stretch
        site = Site(functools.cache(functools.partial(now.layout, stretch=self.stretch)))
        return [Visit(site, self.learner.untrained, False, plain=True) for _ in self.tallies]

    def _findings(self, now: Pass, layouts: Layouts) -> Findings:
        config, learner, blocks = self.config, self.learner, len(self.tallies)
        if config.dispatch == "auto" and now.noise is not None:
            # A model that was trained in one order keeps it.
            stretches = (learner.stretch,) if any(learner.profiles) else STRETCHES
            found = self.checks.advance(now.grid, now.noise, blocks, layouts, stretches)
            if config.mass is None or not learner.learns:
                return found
            return found._replace(budgets=list(map(_at_least, found.budgets, learner.budgets)))
        watchers: list[Watcher | None] = [None] * blocks
        if config.dispatch == "sparse" and not learner.learns:
            share = 0.0 if config.mass else learner.share
            even = Budget((share,) * self.heads, None)
            return Findings(learner.stretch, [even] * blocks, watchers)
        self._training_passes += now.teaches
        if self._training_passes == _PASSES_WITHOUT_STEP and not learner.state["steps"]:
            warnings.warn(
                "Foveate stays dense until handle.step() follows each optimiser step", stacklevel=2
            )
        return Findings(learner.stretch, learner.budgets, watchers)

    def _sparse(self, tally: Tally, found: Budget, device: torch.device) -> Keep:
        tally.sparse_calls += 1
        if found.error is not None:
            tally.error = max(tally.error or 0.0, found.error)
        least, mass = constant(found.keep, torch.float32, device), self.config.mass
        if mass is None or self.learner.learns:
            tally.keep_sum = tally.keep_sum + fmean(found.keep)
            return least

        def for_mass(sight: Sight) -> Tensor:
            q, k, _, layout, _, heads = sight
            wanted = q.new_full((), mass, dtype=torch.float32)
            keep = keep_for_mass(q, k, layout.keys, layout.video(k).shape[1], wanted)
            keep = heads.widen(keep, 1).maximum(least.to(q.device))
            tally.keep_sum = tally.keep_sum + keep.mean()
            return keep

        return for_mass


def _at_least(checked: Budget | None, learnt: Budget | None) -> Budget | None:
    if checked is None or learnt is None:
        return checked
    return checked._replace(keep=tuple(map(max, checked.keep, learnt.keep)))

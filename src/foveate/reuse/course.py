"""One request's passes through one transformer: their steps, branches, decisions and caches."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.devices import constant
from foveate.kernels import GROUP
from foveate.ops.attention import DEFAULT_KEEP
from foveate.parallel.context import Context
from foveate.parallel.costs import Block
from foveate.parallel.sites import PartSite
from foveate.reuse.branches import copied, same
from foveate.reuse.cache import Entry, Form
from foveate.reuse.planner import Action, Decision, Measured, Options, Track
from foveate.reuse.storage import PROBES, Needs, Storage, plan_storage
from foveate.reuse.visit import SQUARES, Reusing
from foveate.sparsity import work
from foveate.sparsity.config import allowed_error
from foveate.sparsity.dispatcher import Dispatcher, Pass
from foveate.sparsity.probe import probe
from foveate.sparsity.profiler import STRETCHES
from foveate.sparsity.report import Tally
from foveate.sparsity.site import Sight, Site
from foveate.sparsity.visit import Visit

_TYPICAL_WORK, _TYPICAL_FAR = 0.2, 0.35


def typical_block(heads: int) -> Block:
    """For planning a layout: the mean step of a request, as the benchmarks measured it."""
    return Block(heads, (_TYPICAL_WORK,) * heads, far=_TYPICAL_FAR)


class Budget(NamedTuple):
    """Bytes."""

    device: float
    host: float


@dataclass(eq=False)
class _Branch:
    conditions: Any
    step: int
    entries: dict[int, Entry] = field(default_factory=dict)


class Course:
    """The first step is dense and caches nothing. It shows the branches, and the best token order.

    All branches of a step follow one decision for each block, from their pooled measurements, so
    their errors are alike and guidance amplifies them less.
    """

    def __init__(
        self, dispatcher: Dispatcher, context: Context | None, budget: Budget, limit: float
    ) -> None:
        """`limit` is the share of keys up to which sparse attention pays."""
        self.dispatcher, self.context, self.budget = dispatcher, context, budget
        config, learner = dispatcher.config, dispatcher.learner
        self.keep = config.keep or DEFAULT_KEEP
        self.sparse = self.keep <= limit and self.keep < 1
        self.stretch, self.step, self.noise, self.interval = learner.stretch, -1, math.inf, 0.0
        self.tracks = [Track() for _ in dispatcher.tallies]
        self.decisions: list[Decision] = []
        self.storage: Storage | None = None
        self.note: str | None = None
        self.branches: list[_Branch] = []
        self._branch: _Branch  # of the present pass
        self._most_branches = 0
        self._squares: Tensor | None = None
        self._orders: dict[float, Tensor] = {}
        for tally in dispatcher.tallies:
            tally.schedule = ""

    def visits(self, now: Pass, conditions: Any, halved: bool) -> list[Visit]:
        """A pass's visits, which `settle` completes once they are at their sites."""
        branch = next((b for b in self.branches if same(b.conditions, conditions)), None)
        if halved or now.noise != self.noise or (branch and branch.step == self.step):
            self._next_step(now.noise or 0.0)
        if branch is None or branch not in self.branches:
            self.branches.append(branch := _Branch(copied(conditions), self.step))
        branch.step, self._branch = self.step, branch
        # A branch whose prompt has just changed keeps its cache to the end of the step.
        self._most_branches = max(self._most_branches, len(self.branches))

        learner, config = self.dispatcher.learner, self.dispatcher.config
        layouts = functools.cache(now.layout)
        site = Site(functools.partial(layouts, stretch=self.stretch))
        self.dispatcher.stretch = self.stretch
        # A model that was trained in one order keeps it.
        surveys = self.step == 0 and self.sparse and not any(learner.profiles)
        watch = functools.partial(self._try_orders, layouts) if surveys else None
        rest: Any = {"decision": Decision(Action.ANCHOR), "options": Options(False, False, ())}
        selectors = learner.selectors(now.device)
        return [Reusing(site, selector, config.tail, watch, **rest) for selector in selectors]

    def free(self) -> None:
        """Plans that never ran, as after an interruption, still point at their entries."""
        for branch in self.branches:
            for entry in branch.entries.values():
                entry.clear()

    def blocks(self) -> list[Block]:
        """The same at every step, since the caches are laid out as the ranks are."""
        return [typical_block(self.dispatcher.heads)] * len(self.tracks)

    def _try_orders(self, layouts: Callable[..., Any], sight: Sight) -> None:
        for stretch in STRETCHES:
            ordered = sight._replace(layout=layouts(sight.q.device, stretch))
            norm, error = probe(ordered, (self.keep,), self.dispatcher.config.tail, 0).sum(1)
            self._orders[stretch] = self._orders.get(stretch, 0) + error / norm

    def _next_step(self, noise: float) -> None:
        self.branches = [branch for branch in self.branches if branch.step == self.step]
        if self._orders:
            self.stretch = min(STRETCHES, key=lambda stretch: float(self._orders[stretch]))
            self._orders = {}
        if (squares := self._squares) is not None:
            squares = squares if self.context is None else self.context.add(squares)[1]
            self._learn(squares.tolist())
        self.interval = abs(self.noise - noise) if self.step >= 0 else 0.0
        self.step, self.noise, self.decisions, self._squares = self.step + 1, noise, [], None

    def _learn(self, squares: list[list[float]]) -> None:
        blocks = zip(self.tracks, self.decisions, self.dispatcher.tallies, squares, strict=True)
        for track, done, tally, row in blocks:
            local = [math.sqrt(x / row[0]) if row[0] else 0.0 for x in row[1:5]]
            stale, *weights = (math.sqrt(x / row[5]) if row[5] else 0.0 for x in row[6:])
            found = Measured(local[0], local[1], local[2], local[3], stale, tuple(weights))
            if done.action != Action.ANCHOR:
                tally.errors.add(done.predicted, found.error)
            if done.stale:
                tally.group_errors.add(done.stale, found.stale)
            track.learn(done, found, self.interval)

    def _store(self, now: Pass, far: int) -> Storage:
        """The storage for as many branches as have been seen. Caches that exist shrink to it."""
        tokens, heads, keys = math.prod(now.grid), self.dispatcher.heads, math.prod(now.grid)
        if self.context is not None:
            tokens, heads = self.context.largest_share()
        lanes, text = now.batch * heads, 0 if now.text_mask is None else now.text_mask.shape[1]
        selection = self.sparse * lanes * -(-tokens // GROUP) * -(-keys // GROUP) * GROUP // 8
        sizes = self.dispatcher.head_dim, now.dtype.itemsize
        needs = Needs(lanes, tokens + text, *sizes, selection, far)
        storage = plan_storage(needs, len(self.tracks), self._most_branches, *self.budget)
        if self.storage is not None and storage != self.storage:
            for branch in self.branches:
                branch.entries = {b: e for b, e in branch.entries.items() if b < storage.blocks}
                for block, entry in branch.entries.items():
                    entry.shrink(_form(storage, block), storage.bands(far), storage.outputs)
        self.storage, self.note = storage, storage.describe(needs, self._most_branches)
        return storage

    def settle(self, now: Pass, visits: Sequence[Any], padded: bool) -> None:
        """Decide the step, if this is its first pass, and give each visit its cache."""
        site, dispatcher, tokens = visits[0].site, self.dispatcher, math.prod(now.grid)
        far = len(site.ring.offsets) - 1 if isinstance(site, PartSite) else 0
        if self.step == 0:
            for visit, tally in zip(visits, dispatcher.tallies, strict=True):
                tally.add_dense("first steps")
                tally.work += bool(visit.watch) * len(STRETCHES) * work.probe((self.keep,), tokens)
                tally.schedule = Action.ANCHOR
            return
        storage, entries = self._store(now, far), self._branch.entries
        options = [
            Options(
                storage.outputs,
                storage.residual and not dispatcher.learner.obstacle(block),
                storage.bands(far),
            )
            for block in range(len(visits))
        ]
        if self._squares is None:
            self._decide(options, storage)
            self._squares = torch.zeros(len(visits), SQUARES + far, device=now.device)
        ahead = None
        for block in reversed(range(len(visits))):
            visit, tally = visits[block], dispatcher.tallies[block]
            if block >= storage.blocks:
                tally.add_dense("no room in the cache")
                continue
            visit.padded = padded
            visit.entry = entries.setdefault(block, Entry(_form(storage, block)))
            visit.decision = _possible(self.decisions[block], visit.entry, options[block])
            visit.options, visit.squares, visit.ahead = options[block], self._squares[block], ahead
            # The first anchor is followed by another, which alone can tell how fast things move.
            if options[block].residual and self.step > 1:
                visit.keep = constant((self.keep,) * dispatcher.heads, torch.float32, now.device)
                dispatcher.backends.add(dispatcher.size(now).backend)
            ahead = functools.partial(
                visit.entry.prefetch, visit.decision.action, visit.decision.due
            )
            self._count(visit, tally, tokens, far)

    def _decide(self, options: list[Options], storage: Storage) -> None:
        tolerance = allowed_error(self.dispatcher.config)
        for block, (track, tally) in enumerate(
            zip(self.tracks, self.dispatcher.tallies, strict=True)
        ):
            allowed = tolerance if block < storage.blocks else -1.0
            self.decisions.append(track.decide(options[block], self.interval, allowed))
            tally.schedule += self.decisions[-1].action

    def _count(self, visit: Reusing, tally: Tally, tokens: int, far: int) -> None:
        action, sparse = visit.decision.action, visit.keep is not None
        reached = (1 + len(visit.decision.due)) / (1 + far)
        tally.work += min(1, PROBES / tokens)
        tally.groups_computed += len(visit.decision.due)
        tally.groups_reused += far - len(visit.decision.due)
        if action == Action.ANCHOR:
            tally.add_dense("anchors")
            tally.work += sparse * (work.sparse(self.keep) + work.selection(tokens))
        elif action == Action.FRESH:
            tally.sparse_calls += 1
            tally.keep_sum += reached * (self.keep if sparse else 1)
            tally.work += reached * sparse * work.sparse(0)
        else:
            tally.skipped_calls += 1


def _form(storage: Storage, block: int) -> Form:
    return Form(storage.itemsize, block >= storage.resident)


def _possible(decision: Decision, entry: Entry, options: Options) -> Decision:
    """An anchor instead, for a branch that began late and lacks what the decision reads."""
    ready = len(entry.outputs) == 2
    if decision.action == Action.FRESH:
        ready = entry.latest is not None and bool(entry.residual) == options.residual
    if ready or decision.action == Action.ANCHOR:
        return decision
    return Decision(Action.ANCHOR, due=tuple(offset for band in options.bands for offset in band))

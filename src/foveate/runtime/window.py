"""The attention state of one video, or one window of it, across the steps of a request."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map

from foveate.policy import generation, layer_history
from foveate.policy.generation import ForecastPlan, StepInfo
from foveate.policy.importance import Importance
from foveate.policy.layer_history import LayerHistory
from foveate.policy.plans import Action, StepPlan, all_dense
from foveate.policy.reasons import Reason
from foveate.policy.setup import CallRole, RankLoad, Setup, with_cache
from foveate.policy.shapes import Array
from foveate.policy.sigmas import distance
from foveate.policy.storage import Storage
from foveate.runtime.call import CallLabel, ModelCall, copied, is_plain, same
from foveate.runtime.context import ForwardContext, LayerResult
from foveate.runtime.generation_layers import Cache, GenerationContext
from foveate.runtime.measuring import Meter, ProbeSelection
from foveate.runtime.model import AttachedModel, MeasuredStep
from foveate.runtime.predictions import Predictions
from foveate.runtime.probes import Probes, ProbeShape, Scales, read
from foveate.runtime.workload import Workload


class Moment(NamedTuple):
    """When a call is made. Both counts run through the whole request.

    A step has several evaluations if its sampler asks for more than one prediction, as Heun's does.
    """

    step: int = -1
    evaluation: int = -1


@dataclass(eq=False)
class Branch:
    """The calls of a window that have the same name, conditions and weights: one in each step.

    Attributes:
        role: its place among the calls of a step.
        is_pure: the model only reads its arguments.
        same_latents: it is given the very latents of the window's first call.
        scales: as in `ModelCall`.
        called: when it was last called.
        ready: an output that other ranks have computed for its next call.
    """

    name: Hashable
    conditions: object
    weights: object
    switches: object
    workload: Workload
    role: CallRole
    is_pure: bool
    same_latents: bool
    scales: tuple[float, ...]
    called: Moment = field(default_factory=Moment)
    ready: object = None
    predictions: Predictions = field(default_factory=Predictions)
    cache: Cache = field(default_factory=dict)

    def takes(self, call: ModelCall, label: CallLabel) -> bool:
        if label.branches not in (None, self.role.branches):
            return False
        alike = self.name == label.branch and self.weights == call.weights
        return alike and same(self.conditions, call.conditions)


def size_of(call: ModelCall, label: CallLabel, work: Workload) -> Hashable:
    """What all calls of a window have in common. They may differ in their text and their batch."""
    videos, x = len(call.latents[0]) // (label.branches or 1), call.latents[0]
    kind = work.dtype, x.device, torch.is_grad_enabled(), call.other_cache
    return videos, x.shape[1:], call.grid, kind


class Window:
    """It holds the plan of the present step, and what its CFG branches have stored.

    Attributes:
        name: as in `CallLabel`.
        size: as `size_of` gives it.
        latents: a sample of those of its last call, `[videos, ..., channels]`.
        called: when that was.
        computed_steps: how many it has had before the present one.
        is_broken: its branches have changed since its first step, so its history no longer holds.
    """

    def __init__(
        self, model: AttachedModel, name: Hashable, size: Hashable, setup: Setup, sigma: float
    ) -> None:
        self.model, self.name, self.size, self.setup = model, name, size, setup
        self.history = LayerHistory.begin(setup, sigma)
        self.branches: list[Branch] = []
        self.latents = torch.empty(0)
        self.called, self.computed_steps, self.is_broken = Moment(), 0, False
        self.plan: StepPlan | None = None
        self._first_step: int | None = None
        self._computed_sigma, self._time_saved = sigma, 0.0
        self._expected_calls: tuple[CallRole, ...] = ()
        self._first_results: dict[int, LayerResult] | None = None
        self._probes: list[Probes] = []
        self._scales: Scales | None = None
        self._probe_selections: dict[int, dict[int, ProbeSelection]] = {}

    @property
    def calls(self) -> tuple[CallRole, ...]:
        own = tuple(branch.role for branch in self.branches)
        return max(own, self._expected_calls, key=len)

    @property
    def is_complete(self) -> bool:
        """Whether every branch was called in its latest step."""
        return not self.is_broken and all(b.called.step == self.called.step for b in self.branches)

    def branch_of(self, call: ModelCall, label: CallLabel) -> Branch | None:
        return next((each for each in self.branches if each.takes(call, label)), None)

    def continues_with(self, call: ModelCall, label: CallLabel) -> bool:
        """Whether `call` is the next step's first one, for the same model and conditions."""
        return self.is_complete and self.branches[0].takes(call, label)

    def enter(self, call: ModelCall, label: CallLabel, work: Workload, now: Moment) -> Branch:
        """The branch of a call, which is added if it is new."""
        latents = call.samples[0][: len(call.samples[0]) // (label.branches or 1)]
        if now.evaluation != self.called.evaluation:
            self.latents = latents
        self._first_step = now.step if self._first_step is None else self._first_step
        self.called = now
        same_latents = latents is self.latents or torch.equal(latents, self.latents)
        if (branch := self.branch_of(call, label)) is not None:
            # Two videos from one noise look like two branches until they part.
            self.is_broken |= branch.same_latents and not same_latents
            return branch
        self.is_broken |= now.step != self._first_step
        branch = Branch(
            label.branch,
            copied(call.conditions),
            call.weights,
            copied(call.switches),
            work,
            CallRole(label.branches or 1, len(self.branches)),
            is_plain(call.conditions),
            same_latents,
            call.scales,
        )
        leaders = (n for n, each in enumerate(self.branches) if self._may_share(each, branch))
        branch.role = branch.role._replace(leader=next(leaders, branch.role.leader))
        self.branches.append(branch)
        return branch

    def _may_share(self, leader: Branch, other: Branch) -> bool:
        """Whether two calls run the same network on the same latents, and so attend alike."""
        if self.model.group is not None and leader.workload != other.workload:
            return False
        alike = leader.weights == other.weights and same(leader.switches, other.switches)
        same_batch = leader.role.branches == other.role.branches
        return alike and same_batch and leader.same_latents and other.same_latents

    def partner(self) -> Branch | None:
        """The second branch, if other ranks can run it beside the first, as it was last called."""
        if len(self.branches) != 2 or self.is_broken:
            return None
        first, second = self.branches
        shapes = [tree_map(lambda x: getattr(x, "shape", 0), b.conditions) for b in self.branches]
        alike = shapes[0] == shapes[1] and first.weights == second.weights and second.same_latents
        return second if alike and first.is_pure and second.is_pure else None

    @property
    def splits_calls(self) -> bool:
        """Whether two teams of ranks may each run one of two calls."""
        wanted = self.model.group is not None and self.model.group.splits_guidance
        stores = self.setup.cache_obstacle in (None, Reason.OTHER_CACHE)
        return wanted and stores and not self.branches[0].workload.halves

    # The cache

    def expect_calls(self, count: int) -> None:
        """Assume the calls of a calibration's steps, until the first step has shown its own."""
        self._expected_calls = (self.branches[0].role,) * count

    def take_over(self, neighbour: "Window") -> None:
        """Start from what another window of the same size has measured. Its cache is not shared."""
        self.history, self.computed_steps = neighbour.history.without_cache(), 2

    def give_cache(self, other_caches: Iterable[Storage]) -> Reason | None:
        """Fit a cache to the calls of a step. The result says why none can be laid out."""
        work, group, before = self.branches[0].workload, self.model.group, self.setup.storage
        side_by_side = self.splits_calls and self.partner() is not None
        load: RankLoad | None = RankLoad(work.shape.tokens, work.shape.heads)
        if group is not None:
            halved = side_by_side or work.halves
            load = group.largest_load(work.shape, self.model.learner.groups, halved)
        if load is None or (group and any(each.workload != work for each in self.branches)):
            self.setup = self.setup._replace(storage=Storage(), share_across_cfg=False)
            self.forget_cache()
            return Reason.LAYOUTS_DIFFER
        calls = self.calls[:1] if side_by_side else self.calls
        self.setup = with_cache(
            self.setup, work.shape, work.device, calls, load, self.model.resident(), other_caches
        )
        if self.setup.storage != before:
            self.forget_cache()
        return None

    def forget_cache(self) -> None:
        for branch in self.branches:
            branch.cache.clear()
        self.history = self.history.without_cache()

    def go_without_cache(self) -> None:
        """For good. What is left of the present step is dense, and is not learnt from."""
        self.forget_cache()
        self.setup = self.setup._replace(storage=Storage(), cache_obstacle=Reason.OUT_OF_MEMORY)
        if self.plan is not None:
            self.plan = all_dense(self.history.layers, Reason.OUT_OF_MEMORY, self.plan.stretch)
        self._probes, self._first_results = [], None

    def free(self) -> None:
        """A traceback may still point at the branches."""
        self._probe_selections.clear()
        for branch in self.branches:
            branch.predictions.free()
            branch.cache.clear()

    # One computed step

    def plan_step(
        self, step: StepInfo, forecast: ForecastPlan, smooth: bool, earlier_steps: int
    ) -> None:
        """Plan the present step's attention, unless that is done."""
        if self.plan is not None:
            return
        setup = self.setup
        if setup.prior is not None:
            self.history = self.history.following(setup.prior, self._computed_sigma, step.sigma)
        self._computed_sigma = step.sigma
        smooth = smooth or (self.computed_steps == 0 and setup.trusts_prior)
        forecast_steps = max(0, earlier_steps - self.computed_steps)
        spare = generation.spare_time(setup, step, forecast_steps, self._time_saved)
        self.plan = generation.plan_attention(
            setup, self.history, forecast, self.computed_steps, self.calls, smooth, spare
        )
        if replan := self.model.variant.replan:
            self.plan = replan(self.plan, self.computed_steps)

    def _plan_for(self, branch: Branch, repeats: bool) -> StepPlan:
        index = self.branches.index(branch)
        # A cache that was fitted to a calibration's calls has no room for an unexpected leader.
        unexpected = self._expected_calls and index > 0 and branch.role.leader == index
        if self.plan is None or self.is_broken or unexpected:
            return all_dense(self.history.layers, Reason.TOO_FEW_STEPS, self.history.stretch)
        if self._first_results is None:
            return self.plan
        planned = self.plan.layers
        decided = {
            layer: result.ran
            for layer, result in self._first_results.items()
            if planned[layer].action == Action.PROBE_THEN_DECIDE
        }
        follows = branch.role.leader != index
        return self.plan.with_layers(decided).for_later_call(follows, repeats)

    def _scales_on(self, device: torch.device) -> Scales:
        if self._scales is None:
            importance, shape = self.model.info.importance, self.model.shape
            found = (
                importance() if importance else Importance.uniform(len(shape.names), shape.heads)
            )
            self._scales = Scales.of(found, device)
        return self._scales

    def context_for(
        self,
        call: ModelCall,
        work: Workload,
        branch: Branch,
        partner: Branch | None,
        repeats: bool,
        turn: int,
    ) -> ForwardContext:
        """What the layers of a call may read. `turn` picks the queries that they measure."""
        plan, setup, halved = self._plan_for(branch, repeats), self.setup, work.halves or partner
        fields = self.model.context_fields(
            setup.config, plan, call, work, generating=True, halved=bool(halved)
        )
        if not plan.measures:
            return ForwardContext(**fields)
        division, leader = fields["sequence"].division, branch.role.leader
        batched, videos = branch.role.branches, len(self.latents)
        branches, own = batched * (1 + (partner is not None)), slice(None)
        if division is not None and len(division.teams) == 2:
            half = branches * videos // 2
            own = slice(division.team * half, (division.team + 1) * half)
            batched = branches // 2 if branches % 2 == 0 else 1
            branch = partner if partner and division.team else branch
        widths = len(plan.layers), setup.heads, work.shape.head_dim
        shape = ProbeShape(*widths, branches, videos, plan.storage.far)
        total = None if division is None else division.total
        probes = Probes(shape, own, self._scales_on(call.hidden_states.device), total)
        # Another cache may give the layers only a part of the batch.
        batched = 1 if call.other_cache else batched
        selections = self._probe_selections.setdefault(leader, {})
        tries_transfers = setup.int8_transfers and self.computed_steps == 0
        context = GenerationContext(
            **fields,
            setup=setup,
            cache=branch.cache,
            leader_cache=self.branches[leader].cache,
            batched_branches=batched,
            meter=Meter(
                plan,
                setup.config.tail,
                probes,
                turn,
                batched,
                selections,
                setup.int8,
                tries_transfers,
            ),
        )
        if not repeats:
            self._probes.append(probes)
        if self._first_results is None:
            self._first_results = context.results
        return context

    def finish_step(self, step: StepInfo, guidance: Array) -> tuple[float, float] | None:
        """Learn from the layers' results. It gives the predicted and the measured error, if any."""
        plan, probes, results = self.plan, self._probes, self._first_results
        self.plan, self._probes, self._first_results = None, [], None
        self._probe_selections, self._expected_calls = {}, ()
        if plan is None:
            return None
        self.computed_steps += 1
        measured = sum(each.shape.branches for each in probes)
        if results is None or self.is_broken or measured != len(guidance):
            self.history = self.history.without_cache()
            return None
        ran = plan.with_layers({layer: result.ran for layer, result in results.items()})
        self._time_saved += generation.time_saved(self.setup, ran)
        if self.model.group is None and not any(x.keep or x.probes_sparse for x in ran.layers):
            self.history = self.history.without_cache()
            return 0.0, 0.0
        found = read(probes, guidance)
        position = float(distance(np.array(step.sigma)))
        self.history = layer_history.learn(self.history, ran, found, self.calls, position)
        errors = layer_history.guided_errors(ran, found)
        self.model.stats.add_errors(self.model.shape.names, ran, errors.tolist())
        if record := self.model.variant.recorder:
            counts = self.computed_steps - 1, step.sigmas, len(self.branches)
            record(MeasuredStep(self.model.info, *counts, ran, self.history))
        expected = np.array([layer.error or 0.0 for layer in ran.layers])
        predicted, found_error = (
            generation.attention_error(ran, each, found.stream_gains) for each in (expected, errors)
        )
        return predicted, found_error

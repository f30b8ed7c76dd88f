"""Takes each call of one model to the policy, and the plan back to the model's layers."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from foveate.cache import stash
from foveate.ops.selector import Selector
from foveate.policy import generation, training
from foveate.policy.config import Config, is_dense
from foveate.policy.plans import Rules, Setup, StepPlan, all_dense
from foveate.policy.priors import Prior
from foveate.policy.storage import Taken
from foveate.predictors.learner import Learner
from foveate.runtime.call import Call, sample_of
from foveate.runtime.ledger import Account, Ledger
from foveate.runtime.operators import Layer
from foveate.runtime.passes import ForwardPass, Observer
from foveate.runtime.recomputing import Passes
from foveate.runtime.request import CURRENT, Request, current_request
from foveate.runtime.trajectory import Branch, Trajectory
from foveate.runtime.workload import Model, Workload

if TYPE_CHECKING:
    from foveate.distributed.group import Group

_PASSES_WITHOUT_STEP = 256


class Variant(NamedTuple):
    """What may vary beyond the settings: for benchmarks, reports and calibrations.

    Attributes:
        selector: chooses the keys where there are no predictors.
        observer: is shown the q, k and v of every layer that runs.
        prior: a calibration's measurements.
        recorder: is shown each trajectory after each step that it has measured.
        replan: gives the plan to follow, from the policy's and the number of its step.
    """

    rules: Rules = Rules()
    selector: Selector | None = None
    observer: Observer | None = None
    prior: Prior | None = None
    recorder: Callable[[Trajectory], None] | None = None
    replan: Callable[[StepPlan, int], StepPlan] | None = None


class Turn(NamedTuple):
    """How one call is answered. With no pass `running`, the model does not run.

    Attributes:
        halves: two teams of ranks divide the call's batch.
        partner: or else the branch that the second team runs, while the first runs this one.
    """

    running: ForwardPass | None
    halves: bool = False
    trajectory: Trajectory | None = None
    branch: Branch | None = None
    partner: Branch | None = None


class Runner:
    """It holds what training has learnt. All state of a generation is in its request.

    Attributes:
        taken: gives the bytes of the models that share the card with its cache.
        exact: every call is plain dense attention, so the layers need no plan.
        layers: the model's self-attentions, by their index.
        owner: what must live as long as the model is attached.
    """

    def __init__(
        self,
        config: Config,
        variant: Variant,
        model: Model,
        taken: Callable[[], Taken],
        ledger: Ledger,
        group: "Group | None",
    ) -> None:
        shape = len(model.names), model.heads
        if variant.prior and (own := variant.prior.rows[0].sizes.shape) != shape:
            raise ValueError(
                "the calibration is for a model with {} blocks of {} heads, and this one has {} of "
                "{}".format(*own, *shape)
            )
        self.config, self.variant, self.model = config, variant, model
        self.taken, self.ledger, self.group = taken, ledger, group
        self.learner = Learner(config, model.names, model.heads, model.head_dim, variant.selector)
        self.exact = is_dense(config) and not (config.reuse or group or variant.observer)
        self.passes, self.validating = Passes(), False
        self.owner: object = None
        self.layers: dict[int, Layer] = {}
        self._training_passes = 0

    def current(self) -> ForwardPass:
        """The pass that a layer is running in, or is being recomputed for."""
        _, running, task, _ = CURRENT.get()
        node = torch._C._current_autograd_node()
        if node is not None and task != torch._C._current_graph_task_id():
            return self.passes.of_node(node)
        if running is None or running[0] is not self:
            raise RuntimeError(self.model.unplanned)
        return running[1]

    def begin(self, call: Call) -> Turn:
        """Plan a call. If the model is to run, its layers follow that plan until `leave`."""
        config, request = self.config, current_request()
        work = Workload.of(call, self.model, config, self.group)
        # Predictors also learn beside a frozen model.
        learns = call.trains or (torch.is_grad_enabled() and self.learner.learns)
        decides = config.dispatch == "auto" and not is_dense(config)
        if CURRENT.get().dense:
            plan = all_dense(len(self.model.names), "as asked", self.learner.stretch)
            turn = Turn(self._pass(plan, call, work, work.halves, None), work.halves)
        elif learns or self.validating or not (request.opened or decides):
            turn = self._train(call, work, teaches=learns and not self.validating)
        else:
            turn = self._denoise(request, call, work)
        if turn.running is not None:
            if torch.is_grad_enabled():
                self.passes.add(turn.running)
            task = torch._C._current_graph_task_id()
            CURRENT.set(CURRENT.get()._replace(running=(self, turn.running), task=task))
        return turn

    def leave(self) -> None:
        """The model has returned, or has failed."""
        if (scope := CURRENT.get()).running and scope.running[0] is self:
            CURRENT.set(scope._replace(running=None, task=-1))

    def finish(self, turn: Turn, call: Call, output: object = None) -> object:
        """What the call returns, given the model's `output` if it has run."""
        running, halves, trajectory, branch, partner = turn
        if running is not None:
            if running.denoising is not None:
                running.denoising.probes.pool()
            tree_map(running.keep_alive, output)
            if call.may_skip or not self.exact:
                self._count_left_out(turn, running)
            if (halves or partner) and (division := running.division):
                pairs = tree_map(lambda x: torch.stack(division.both_halves(x)), output)
                output = tree_map(lambda x: x.flatten(0, 1) if halves else x[0], pairs)
                if trajectory and partner:
                    trajectory.store(partner, tree_map(lambda x: x[1], pairs), whole=True)
        if trajectory is None or branch is None or trajectory.broken:
            return output
        return trajectory.answer(branch, call, output)

    def give_up_cache(self, turn: Turn) -> bool:
        """Free the request's caches when memory has run out, and say whether to call again."""
        request = current_request()
        cached = [x for x in request.trajectories.get(self, ()) if any(x.setup.storage.used)]
        if self.group is not None or turn.branch is None or turn.trajectory not in cached:
            return False
        for each in cached:
            each.go_without_cache()
        turn.branch.called -= 1
        request.account(self.ledger).cache = "dropped, since memory ran out; the video may differ"
        return True

    def _count_left_out(self, turn: Turn, running: ForwardPass) -> None:
        for index in running.left_out:
            if (layer := self.layers.get(index)) and layer.obstacle:
                running.make_dense(index, layer.obstacle)
                layer.obstacle = None
                running.count(running.plan, index, None)
                continue
            self.ledger.skipped([self.model.names[index]])
            if turn.trajectory is not None:
                current_request().account(self.ledger).skipped(1, turn.trajectory.setup.costs)

    def _train(self, call: Call, work: Workload, teaches: bool) -> Turn:
        config, learner = self.config, self.learner
        plan = training.plan_pass(config, work.costs, learner.learnt, self.model.heads)
        plan = training.tapered(plan, int(learner.state["steps"]), config.taper)
        running = self._pass(plan, call, work, work.halves, None)
        if teaches and not training.obstacle(config, work.costs):
            if lesson := learner.begin_lesson():
                running.observers.append(functools.partial(learner.observe, lesson))
            self._training_passes += learner.learns or config.dispatch == "auto"
            if self._training_passes == _PASSES_WITHOUT_STEP and not learner.state["steps"]:
                message = "Foveate stays dense until handle.step() follows each optimiser step"
                warnings.warn(message, stacklevel=2)
        return Turn(running, work.halves)

    def _denoise(self, request: Request, call: Call, work: Workload) -> Turn:
        request.reach(self, call.timestep())
        account = request.account(self.ledger)
        if call.other_cache:
            account.cache = f"none, and no forecasts, since {call.other_cache} is on"
        trajectory = self._trajectory(request, call, work)
        branch, plan = trajectory.enter(call)
        account.call(trajectory.timestep, self.model.names, trajectory.setup.reuses)
        if not plan.layers:
            self.ledger.skipped(self.model.names)
            account.skipped(work.shape.layers, work.costs)
        if not plan.layers or branch.computed == trajectory.step:
            return Turn(None, False, trajectory, branch)
        splits = self._splits_calls(request, work) and branch is trajectory.branches[0]
        partner = trajectory.partner() if splits and trajectory.step else None
        running = self._pass(plan, call, work, work.halves or partner is not None, account)
        if plan.measures:
            running.denoising = trajectory.denoising(running, branch, partner, call.latents.device)
        return Turn(running, work.halves, trajectory, branch, partner)

    def _splits_calls(self, request: Request, work: Workload) -> bool:
        wanted = self.group is not None and self.group.splits_guidance and request.opened
        return wanted and not (work.halves or torch.is_grad_enabled())

    def _trajectory(self, request: Request, call: Call, work: Workload) -> Trajectory:
        """The one that a call belongs to, with its present step planned."""
        latents, (*_, timestep) = sample_of(call.moving, call.channels_last), request.timesteps
        # Guidance branches may differ in the length of their text, unless ranks are laid out by it.
        size = work if self.group else work._replace(shape=work.shape._replace(text=0))
        key: tuple[object, ...] = size, call.moving.shape, call.grid, call.latents.device
        key += torch.is_grad_enabled(), call.other_cache
        trajectory = request.find(self, key, call, latents)
        if trajectory is not None and trajectory.timestep == timestep:
            return trajectory
        levels = request.schedule.ahead(request.timesteps)
        if trajectory is None:
            setup = self._setup(request, call, work, levels)
            trajectory = Trajectory(key, setup, timestep, latents, call)
            request.trajectories[self].append(trajectory)
            if setup.stores and setup.trusted and setup.prior:
                self._give_cache(request, trajectory, work, setup.prior.calls)
        else:
            trajectory.see_motion(latents, levels[0], torch.finfo(call.moving.dtype).eps / 2)
            self._measure(trajectory)
            trajectory.advance(timestep, latents)
            if trajectory.step == 1 and trajectory.setup.stores and trajectory.history:
                self._give_cache(request, trajectory, work, len(trajectory.branches))
        trajectory.plan_step(levels, len(request.timesteps) - 1 + len(levels))
        if self.variant.replan:
            trajectory.plan = self.variant.replan(trajectory.plan, trajectory.step)
        return trajectory

    def _setup(
        self, request: Request, call: Call, work: Workload, levels: tuple[float, ...]
    ) -> Setup:
        rules, prior = self.variant.rules, self.variant.prior
        stores = request.opened and not (torch.is_grad_enabled() or call.other_cache)
        learnt = self.learner.for_generation
        reuses = work.reuses(self.config)
        # Ranks select among keys that lie apart, and without reuse one process must equal them.
        free = self.config.dispatch == "auto" and self.group is None and reuses
        free = free and not torch.is_grad_enabled()
        # A model that was trained with the tail has learnt it in cubes.
        by_content = free and rules.order_by_content and not any(learnt.budgets)
        few = len(request.timesteps) - 1 + len(levels) <= generation.FEW_STEPS
        spans_nodes = self.group is not None and len(set(self.group.nodes)) > 1
        setup = Setup(
            self.config,
            rules,
            work.costs.including(by_content, free and rules.repair),
            learnt,
            self.model.heads,
            reuses=stores and reuses,
            stores=stores,
            records=self.variant.recorder is not None,
            by_content=by_content,
            repairs=free and rules.repair,
            int8=free and rules.eight_bits and work.costs.saved_by_int8(1) > 0,
            int8_transfers=stores and reuses and rules.eight_bits and spans_nodes,
            hurries=free and few and not request.schedule.guided,
        )
        if prior is not None:
            doubt = prior.doubt(call.digest(), levels)
            request.account(self.ledger).calibrated(doubt)
            setup = setup._replace(prior=prior, trusted=doubt is None)
        return setup

    def _give_cache(
        self, request: Request, trajectory: Trajectory, work: Workload, calls: int
    ) -> None:
        """`calls` are those of a step, which the first step or a calibration has shown."""
        beside = self._splits_calls(request, work) and trajectory.partner() is not None
        share, before = None, trajectory.setup.storage
        if self.group is not None:
            share = self.group.largest_share(work.shape, self.learner.groups, beside or work.halves)
        if share or self.group is None:
            others = (x.setup.storage for x in request.trajectories[self] if x is not trajectory)
            trajectory.setup = work.with_cache(
                trajectory.setup, 1 if beside else calls, share, self.taken(), others
            )
        if trajectory.setup.storage != before:
            trajectory.forget_cache()
        request.account(self.ledger).cache = str(trajectory.setup.storage)

    def _pass(
        self, plan: StepPlan, call: Call, work: Workload, halved: bool, account: Account | None
    ) -> ForwardPass:
        config, shape, device = self.config, work.shape, call.latents.device
        selectors, division = self.learner.selectors(device, generating=account is not None), None
        if self.group is not None:
            shared = dataclasses.replace(config, cluster=None)  # its path may differ by node
            steps, validating = int(self.learner.state["steps"]), self.validating
            job = f"{shared}, {work.dtype}, {validating=}, {call.trains=}, {halved=}, {steps=}"
            self.group.check_job(job, call.inputs, device)
            division = self.group.divide(
                shape, call.grid, plan, selectors, halved, call.trains, call.inputs, device
            )
        ledger, names = Ledger() if CURRENT.get().dense else self.ledger, self.model.names

        def count(plan: StepPlan, layer: int, keep: Tensor | None) -> None:
            ledger.ran(names[layer], plan, layer, keep, shape.tokens, work.device.backend.name)
            if account is not None:
                account.ran(names[layer], plan, layer, work.costs)

        exact = self.exact and not call.may_skip
        for index, layer in self.layers.items():
            layer.exact = exact
            if exact:
                count(plan, index, None)
        mass = None if self.learner.learns else config.mass
        text = call.video_start, call.text_mask
        running = ForwardPass(plan, call.grid, *text, selectors, config.tail, mass, count, division)
        running.observers += filter(None, [self.variant.observer])
        if call.trains:
            size = shape.selection_bytes(shape.heads, shape.tokens) * shape.layers
            running.stashes = stash.chain(shape.layers, offload=size > stash.OFFLOAD_BYTES)
        return running

    def _measure(self, trajectory: Trajectory) -> None:
        if measured := trajectory.learn():
            self.ledger.measured(self.model.names, trajectory.plan, measured)
            if self.variant.recorder:
                self.variant.recorder(trajectory)

    def close(self, trajectory: Trajectory, account: Account) -> None:
        """End a trajectory, and free what it stored."""
        self._measure(trajectory)
        account.end(trajectory)
        trajectory.free()

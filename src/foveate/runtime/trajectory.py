"""One video's latents on their way from noise, as one model sees them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from foveate.cache.outputs import Output, blended
from foveate.policy import attention, generation, sampler, training
from foveate.policy.forecasts import OUTPUTS
from foveate.policy.generation import History
from foveate.policy.plans import (
    Array,
    LayerPlan,
    Measurements,
    Setup,
    StepInfo,
    StepPlan,
    all_dense,
)
from foveate.policy.storage import Storage
from foveate.runtime.call import Call, copied, is_plain, leading_part, same, sample_of
from foveate.runtime.denoising import Cache, Denoising, Trials
from foveate.runtime.passes import ForwardPass
from foveate.runtime.probes import Probes, mean_products, read


class Branch:
    """A guidance branch: the calls of a trajectory that have the same conditions and weights.

    Attributes:
        plain: the model only reads its arguments, and returns only tensors of floats.
        outputs: the last ones that the model computed, and `samples` a part of each.
        computed: the step of the latest.
        called: the step of its last call, and `answer` a sample of what that returned.
    """

    def __init__(self, call: Call) -> None:
        self.conditions, self.weights = copied(call.conditions), call.weights
        self.plain, self.computed, self.called = is_plain(call.conditions), -1, -1
        self.outputs: list[Output] = []
        self.samples: list[Tensor] = []
        self.answer: Tensor | None = None
        self.cache: Cache = {}

    def takes(self, call: Call) -> bool:
        return self.weights == call.weights and same(self.conditions, call.conditions)


class Trajectory:
    """The steps of one set of latents: the policy's history, and what each branch has stored.

    Attributes:
        key: what a call must share with it, such as the shape, the precision and the device.
        latents: a sample of those of the present step.
        levels: the noise level of that step, and those of the steps to come.
        digest: as in `Call`.
        copies: how many guidance branches each call has in its batch.
        broken: a branch has appeared since its first step, so its history no longer holds.
    """

    def __init__(
        self, key: object, setup: Setup, timestep: float, latents: Tensor, call: Call
    ) -> None:
        self.key, self.setup, self.timestep, self.latents = key, setup, timestep, latents
        self._channels_last, self.digest = call.channels_last, call.digest
        # Another cache may give the layers only a part of the batch.
        repeats = (n for n in (3, 2) if len(latents) % n == 0 and not call.other_cache)
        self.copies = next((n for n in repeats if not latents.reshape(n, -1).diff(dim=0).any()), 1)
        self.step, self.broken = 0, False
        self.branches: list[Branch] = []
        self.history: History | None = None
        self.plan: StepPlan
        self.levels: tuple[float, ...]
        self._guidance: list[Array] = []
        self._followed = 0  # steps in a row
        self._change = torch.zeros_like(latents)
        self._motion: sampler.Motion | None = None
        self._probes: list[Probes] = []
        self._trials: Trials = {}

    @property
    def may_continue(self) -> bool:
        return not self.broken and all(each.called == self.step for each in self.branches)

    @property
    def _follows(self) -> bool:
        return self._followed >= 2 and all(branch.plain for branch in self.branches)

    def branch_of(self, call: Call) -> Branch | None:
        return next((each for each in self.branches if each.takes(call)), None)

    def partner(self) -> Branch | None:
        """The second branch, if other ranks can run it beside the first, as it was last called."""
        if len(self.branches) != 2 or self.broken:
            return None
        first, second = self.branches
        shapes = [tree_map(lambda x: getattr(x, "shape", 0), b.conditions) for b in self.branches]
        alike = shapes[0] == shapes[1] and first.weights == second.weights
        return second if alike and first.plain and second.plain else None

    # From one step to the next

    def see_motion(self, latents: Tensor, level: float, rounding: float) -> None:
        """See how the sampler got to the `latents` of the next step, which is at `level`."""
        if self.history is None:
            return
        change, batch = latents - self.latents, len(latents) // self.copies
        rows, self._change = [change, self.latents, self._change], change
        answers = [each.answer for each in self.branches if each.answer is not None]
        if len(answers) == len(self.branches) and len({x.shape for x in answers}) == 1:
            parts = [part for x in rows if (part := leading_part(x, answers[0])) is not None]
            rows = [*parts, *torch.cat(answers).split(batch)] if parts else rows
        # Given frames stay as they are, whatever the model says of them.
        moved = rows[0][:batch].any((-2, -1) if latents.ndim > 3 else -1, keepdim=True)
        flat = (torch.stack([x[:batch] for x in rows]) * moved).flatten(1)
        products, branches = mean_products(flat).cpu().numpy(), len(self.branches) * self.copies
        self._motion = sampler.fit(products, branches, self.levels[0] - level, rounding)
        # One fit can be off where a multistep solver meets outputs that change fast.
        self._guidance = [*self._guidance[-2:], self._motion.guidance]
        self._followed = (self._followed + 1) * self._motion.follows

    def learn(self) -> Measurements | None:
        """Give the policy what the last step measured, and return that, if it measured anything."""
        probes, self._probes, self._trials = self._probes, [], {}
        count = len(self.branches) * self.copies
        if self.history is None or self.broken or sum(each.branches for each in probes) != count:
            return None
        steps = zip(*(each.samples for each in self.branches), strict=False)
        samples = [x for step in steps for x in step]
        usable = len(samples) == OUTPUTS * len(self.branches) and self._follows
        guidance = np.median(self._guidance or [sampler.unguided(count)], 0)
        measured = read(probes, samples if usable else [], guidance)
        self.history = generation.learn(self.history, self.plan, measured, len(self.branches))
        return measured

    def advance(self, timestep: float, latents: Tensor) -> None:
        self.step, self.timestep, self.latents = self.step + 1, timestep, latents

    def plan_step(self, levels: tuple[float, ...], steps: int) -> None:
        """Plan the present step. The arguments are as in `StepInfo`."""
        (config, _, costs, learnt, heads, reuses, *_), self.levels = self.setup, levels
        if not reuses and (config.dispatch != "auto" or training.obstacle(config, costs)):
            self.plan = training.plan_pass(config, costs, learnt, heads)
            return
        smooth, calls = self._motion is not None and self._motion.smooth, len(self.branches) or 1
        if self.step == 0 and self.setup.trusted and self.setup.prior:
            smooth, calls = True, self.setup.prior.calls
        step = StepInfo(levels, steps, calls, smooth, self._follows, self.step)
        history = self.history or History.begin(self.setup, levels[0])
        self.plan, self.history = generation.plan_step(self.setup, history, step)

    def forget_cache(self) -> None:
        for branch in self.branches:
            branch.cache.clear()
        if self.history is not None:
            self.history = generation.without_cache(self.history)

    def go_without_cache(self) -> None:
        """For good. What is left of the present step is dense, and is not learnt from."""
        self.forget_cache()
        self.setup, self._probes = self.setup._replace(storage=Storage(), stores=False), []
        dense = all_dense(len(self.plan.layers), "memory ran out", self.plan.stretch).layers
        self.plan = replace(self.plan, layers=dense, measures=False, storage=Storage())

    def free(self) -> None:
        """A traceback may still point at the branches."""
        for branch in self.branches:
            branch.outputs.clear()
            branch.cache.clear()

    # One call

    def enter(self, call: Call) -> tuple[Branch, StepPlan]:
        """A call's branch, and its plan."""
        if (branch := self.branch_of(call)) is None:
            self.broken |= self.step > 0
            self.branches.append(branch := Branch(call))
        branch.called = self.step
        if self.broken and self.history is not None:
            return branch, all_dense(
                len(self.history.layers.sizes), "first steps", self.plan.stretch
            )
        return branch, self.plan.for_branch(self.branches.index(branch))

    def denoising(
        self, running: ForwardPass, branch: Branch, partner: Branch | None, device: torch.device
    ) -> Denoising:
        """What the layers of a pass need of this trajectory."""
        plan, division = running.plan, running.division
        branches = self.copies * (1 + (partner is not None))
        own = slice(branches)
        if division is not None and len(division.teams) == 2 and branches % 2 == 0:
            own = slice(division.team * branches // 2, (division.team + 1) * branches // 2)
            branch = partner if partner and division.team else branch
        shape = len(plan.layers), self.setup.heads, branches
        total = None if division is None else division.total
        self._probes.append(Probes(shape, own, plan.storage.far, device, total))
        first = self.branches[0].cache
        return Denoising(
            plan,
            running.tail,
            branch.cache,
            first,
            self._trials,
            self._probes[-1],
            self.step,
            len(range(branches)[own]),
            self.setup.int8,
            self.setup.int8_transfers and self.step == 0,
            self._settle,
        )

    def _settle(self, layer: int, squares: Array) -> LayerPlan:
        plan = attention.settled(self.setup, self.plan.layers[layer], squares)
        self.plan = self.plan.with_layer(layer, plan)
        return plan

    def store(self, branch: Branch, returned: object, whole: bool) -> None:
        """Keep what the model has computed for a branch: `whole`, or only a sample."""
        if (output := Output.of(returned)) is None:
            branch.plain = False
            return
        branch.samples = [
            *branch.samples[1 - OUTPUTS :],
            sample_of(output.tensors[0], self._channels_last),
        ]
        branch.outputs = [*branch.outputs[1 - OUTPUTS :], output.copy()] if whole else []
        branch.computed = self.step

    def answer(self, branch: Branch, call: Call, returned: object) -> object:
        """What a call returns. `returned` is the model's output, or None if it has not run."""
        if returned is not None:
            self.store(branch, returned, whole=self.setup.reuses)
            # As they are now, so that a model which writes to them never meets its branch again.
            branch.conditions = copied(call.conditions)
            if not (self.plan.blend and branch.plain):
                branch.answer = branch.samples[-1] if branch.plain else None
                return returned
        weights = self.plan.blend or (1.0,)
        output = blended(branch.outputs[-len(weights) :], weights)
        branch.answer = sample_of(output.tensors[0], self._channels_last)
        return output.packed()

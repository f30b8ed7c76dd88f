"""What an integration calls around each forward pass of one transformer."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.utils._pytree import tree_map

from foveate.policy.config import Config
from foveate.policy.plans import dense_layer
from foveate.policy.setup import plans_by_step
from foveate.policy.sigmas import Schedule
from foveate.policy.storage import ResidentBytes
from foveate.runtime.call import CallLabel, ModelCall
from foveate.runtime.context import ForwardContext, LayerResult
from foveate.runtime.generation import RequestState, StepCall
from foveate.runtime.generation_layers import GenerationContext
from foveate.runtime.model import AttachedModel, ModelInfo, Variant, facts_of
from foveate.runtime.report import LEFT_OUT
from foveate.runtime.stats import PassRecord, Stats
from foveate.runtime.training import training_context
from foveate.runtime.workload import Workload

if TYPE_CHECKING:
    from foveate.distributed.group import Group

_ALL_DENSE = ContextVar("foveate_dense", default=False)


@contextmanager
def dense_passes() -> Iterator[None]:
    """A context whose passes are dense, and are left out of the report and of what is learnt."""
    token = _ALL_DENSE.set(True)
    try:
        yield
    finally:
        _ALL_DENSE.reset(token)


class PlannedCall(NamedTuple):
    """How one call is answered. Without a `context`, the model does not run.

    Attributes:
        halves: two teams of ranks divide the call's batch.
        request, step: where the call belongs, if it is part of a denoising step.
        record: how the report counts it, unless it is left out.
    """

    call: ModelCall
    context: ForwardContext | None
    halves: bool
    request: RequestState | None = None
    step: StepCall | None = None
    record: PassRecord | None = None


class Runner:
    """Plans and runs one transformer's forward passes.

    Attributes:
        owner: what must live as long as the model is attached.
    """

    def __init__(self, model: AttachedModel, by_thread: threading.local) -> None:
        self.model, self._by_thread = model, by_thread
        self.owner: object = None

    def _teaches(self, call: ModelCall) -> bool:
        """Predictors also learn beside a frozen model."""
        return call.trains or (torch.is_grad_enabled() and self.model.learner.learns)

    def may_denoise(self, call: ModelCall) -> bool:
        """Whether a call is neither training nor validation."""
        return not (self._teaches(call) or self.model.validating or _ALL_DENSE.get())

    def request_without_end(self, call: ModelCall) -> RequestState | None:
        """This thread's request for calls outside any, or None if their plans are fixed.

        It keeps measurements alone, and a call at a higher timestep begins another.
        """
        if not plans_by_step(self.model.config, in_request=False):
            return None
        request: RequestState | None = getattr(self._by_thread, "request", None)
        if request is None or call.timestep > (request.last_timestep or 0):
            if request is not None:
                request.end_schedule()
            request = self._by_thread.request = RequestState(Schedule(), has_end=False)
        return request

    def begin_pass(self, call: ModelCall) -> PlannedCall:
        """Plan a call that is no denoising step. Its layers follow that plan until `leave`."""
        model, dense = self.model, _ALL_DENSE.get()
        work = model.workload(call, model.config)
        teaches = self._teaches(call) and not model.validating
        context = training_context(model, call, work, teaches, dense)
        planned = PlannedCall(call, context, work.halves)
        return self._enter(planned, context, model.config, work, counts=not dense)

    def begin_step_call(
        self, request: RequestState, call: ModelCall, label: CallLabel
    ) -> PlannedCall:
        """The same for a call in the present step of `request`."""
        config = request.config_for(self.model.config)
        work = self.model.workload(call, config)
        step = request.begin_call(self.model, call, label, work)
        planned = PlannedCall(call, step.context, work.halves, request, step)
        if step.context is None:
            return planned
        return self._enter(planned, step.context, config, work, counts=True)

    def _enter(
        self,
        planned: PlannedCall,
        context: ForwardContext,
        config: Config,
        work: Workload,
        counts: bool,
    ) -> PlannedCall:
        model, request = self.model, planned.request
        skips_planning = model.is_exact and not planned.call.may_skip
        for index, layer in model.layers.items():
            layer.is_exact = skips_planning
            if skips_planning:
                context.results[index] = LayerResult(None, context.plan.layers[index])
        model.passes.enter(context)
        if not counts:
            return planned
        facts = facts_of(config, planned.call, work)
        in_request = (None, None) if request is None else (request.stats, request.step_stats)
        record = PassRecord(
            model.shape.names, context.plan, work, context.results, facts, *in_request
        )
        model.stats.begin_pass(record)
        return planned._replace(record=record)

    def leave(self) -> None:
        """The model has returned, or has failed."""
        self.model.passes.leave()

    def give_up_cache(self, planned: PlannedCall) -> bool:
        """Free the request's caches when memory has run out, and say whether to call again."""
        return bool(
            planned.request and planned.step and planned.request.give_up_cache(planned.step)
        )

    def finish(self, planned: PlannedCall, output: object = None) -> object:
        """What the call returns, given the model's `output` if it has run."""
        call, context, halves, request, step, record = planned
        if context is not None:
            if isinstance(context, GenerationContext):
                context.meter.probes.pool()
                if call.split_guidance:
                    context.meter.probes.add_other_branch(call.split_guidance)
            tree_map(context.keep_alive, output)
            self._note_absent_layers(context, record)
            self.model.stats.end_pass()
            partner = step and step.partner
            if (halves or partner) and (division := context.sequence.division):
                pairs = tree_map(lambda x: torch.stack(division.both_halves(x)), output)
                output = tree_map(lambda x: x.flatten(0, 1) if halves else x[0], pairs)
                if partner:
                    partner.ready = tree_map(lambda x: x[1], pairs)
        return (
            output if request is None or step is None else request.finish_call(step, call, output)
        )

    def _note_absent_layers(self, context: ForwardContext, record: PassRecord | None) -> None:
        """Those ran the model's own attention, or else another tool has skipped them."""
        for index, name in enumerate(self.model.shape.names):
            layer = self.model.layers.get(index)
            obstacle = None if layer is None else layer.take_obstacle()
            if index in context.results:
                continue
            if obstacle is not None:
                context.results[index] = LayerResult(None, dense_layer(obstacle))
            elif record is not None:
                self.model.stats.add_left_out(name)
                if record.step is not None:
                    record.step.marks.setdefault(name, LEFT_OUT)


def make_runners(
    config: Config,
    variant: Variant,
    models: Mapping[str, ModelInfo],
    resident: Callable[[], ResidentBytes],
    stats: Stats,
    make_group: Callable[[], "Group | None"] = lambda: None,
) -> dict[str, Runner]:
    """For the transformers of one pipeline, by their prefix in the stored state."""
    by_thread = threading.local()
    return {
        prefix: Runner(
            AttachedModel(config, variant, info, resident, stats, make_group()), by_thread
        )
        for prefix, info in models.items()
    }

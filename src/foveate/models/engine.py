"""Plans one transformer's attention, a pass at a time. It knows nothing of any model family."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from foveate.models.processor import Processor
from foveate.ops.order import Grid
from foveate.parallel.context import Context
from foveate.parallel.exchange import Route
from foveate.reuse.requests import Requests
from foveate.sparsity import table
from foveate.sparsity.config import Config, is_dense
from foveate.sparsity.dispatcher import Dispatcher, Pass
from foveate.sparsity.plan import Plan, plan_for
from foveate.sparsity.report import Report

_Plans = list[tuple[Plan, Route | None]]


class Call(NamedTuple):
    """A pass, as the model's own code knows it.

    Attributes:
        latents: this rank's input, for its batch, device and type.
        noise: reads the noise level, which waits for the GPU.
        trains: some weight will get a gradient.
        inputs: what must be the same on all ranks.
        conditions: gives the values that tell its guidance branch from others.
        halved: this rank runs one of two guidance branches.
        padded: `text_mask` may be false somewhere.
    """

    latents: Tensor
    grid: Grid
    text_mask: Tensor | None
    noise: Callable[[], float | None]
    trains: bool
    inputs: Mapping[str, Tensor]
    conditions: Callable[[], Any]
    halved: bool = False
    padded: bool = True


class Engine:
    """`names` and `processors` are of the model's self-attentions, in the order that they run."""

    def __init__(
        self,
        config: Config,
        names: list[str],
        heads: int,
        head_dim: int,
        group: Any,
    ) -> None:
        self.config = config
        self.processors: Sequence[Processor] = ()
        self.dispatcher = Dispatcher(config, names, heads, head_dim)
        self.context = None if group is None else Context(group, config, heads, head_dim)
        self.validating = False
        self.now: Pass | None = None
        self.plans: _Plans = []
        self.requests = Requests(self.dispatcher, self.context)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise TypeError("copy the model before foveate.apply, or after handle.remove()")

    @contextmanager
    def request(self, steps: int | None, weights: int) -> Iterator[None]:
        """The passes that make one video, beside models of `weights` bytes."""
        try:
            self.dispatcher.checks.end_request()
            self.requests.begin(steps, weights)
            yield
        finally:
            self.dispatcher.checks.end_request()
            self.requests.end()

    def _pass(self, call: Call) -> Pass:
        batch, device = call.latents.shape[0], call.latents.device
        dtype = call.latents.dtype
        if torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        # Predictors also learn beside a frozen model.
        learns = torch.is_grad_enabled() and self.dispatcher.learner.learns
        teaches = (call.trains or learns) and not self.validating
        decides = self.config.dispatch == "auto" and not is_dense(self.config)
        decides = decides or self.requests.may_reuse
        noise = call.noise() if decides and not (teaches or self.validating) else None
        return Pass(call.grid, call.text_mask, batch, device, dtype, noise, teaches, call.trains)

    def begin(self, call: Call) -> None:
        """Give each processor its plan for a pass."""
        self.now = now = self._pass(call)
        if (context := self.context) is not None:
            steps = int(self.dispatcher.learner.state["steps"])
            config = dataclasses.replace(self.config, cluster=None)  # its path may differ by node
            settings = f"{config}, {now.dtype}, {now.teaches=}, {now.backward=}, {steps=}"
            context.begin(settings, call.inputs, now.device, call.halved)
        costs = table.costs if context is None else context.costs
        if course := self.requests.course(now, call.halved, costs):
            visits = course.visits(now, call.conditions(), call.halved)
        else:
            visits = self.dispatcher.plan(now, costs)
        routes: list[Route | None] = [None] * len(visits)
        if context is not None:
            blocks = course.blocks() if course else None
            routes = context.arrange(now, self.dispatcher.stretch, visits, call.inputs, blocks)
        if course:
            course.settle(now, visits, call.padded)
        plans = [plan_for(visit, now.device) for visit in visits]
        self._install(list(zip(plans, routes, strict=True)))

    def _install(self, plans: _Plans) -> None:
        self.plans = plans
        for processor, pair in zip(self.processors, plans, strict=True):
            processor.plan, processor.route = pair

    def end(self, output: Tensor) -> None:
        if output.requires_grad:
            # Checkpointed blocks run again in the backward pass, perhaps after other passes.
            plans = self.plans
            output.register_hook(lambda _: self._install(plans))

    def report(self) -> Report:
        blocks, backends = self.dispatcher.report(), tuple(sorted(self.dispatcher.backends))
        if (context := self.context) is None or not context.choices:
            return Report(tuple(blocks), backends, cache=self.requests.note)
        for number, (split, _, loads, _) in enumerate(context.choices):
            by_rank = tuple(loads[split.place(rank)[1]] for rank in range(context.wire.count))
            blocks[number] = dataclasses.replace(blocks[number], layout=str(split), loads=by_rank)
        return Report(tuple(blocks), backends, *context.sent(), self.requests.note)

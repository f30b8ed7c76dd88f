"""Connects one transformer to a dispatcher."""

import math
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.parallel.context import Context
from foveate.parallel.exchange import Route
from foveate.sparsity import table
from foveate.sparsity.dispatcher import Dispatcher, Pass
from foveate.sparsity.plan import Plan, plan_for

_Plans = list[tuple[Plan, Route | None]]


class Patch:
    """One transformer's processors and hooks."""

    def __init__(
        self,
        handle: Any,
        adapter: ModuleType,
        prefix: str,
        transformer: Any,
        pipeline: Any,
        group: Any,
    ) -> None:
        self.adapter, self.transformer, self.pipeline = adapter, transformer, pipeline
        modules = adapter.self_attentions(transformer)
        shape = transformer.config.num_attention_heads, transformer.config.attention_head_dim
        self.dispatcher = Dispatcher(handle.config, [prefix + name for name in modules], *shape)
        self.processors = {attn: adapter.Processor(handle) for attn in modules.values()}
        self.originals: dict[Any, Any] = {}
        self.hooks: list[Any] = []
        self.plans: _Plans = []
        self.schedule: Tensor | None = None
        self.now: Pass | None = None
        self.validating = False
        self.context = None if group is None else Context(group)
        self.dividers: list[Any] = []
        if self.context is not None:
            adapter.token_sources(transformer, self.context.shard)  # refuses what it cannot divide

    def attach(self) -> None:
        for attn, ours in self.processors.items():
            self.originals[attn] = attn.processor
            attn.set_processor(ours)
        self.hooks = [
            self.transformer.register_forward_pre_hook(self._before, with_kwargs=True),
            self.transformer.register_forward_hook(self._after),
        ]

    def remove(self) -> None:
        self._stop_dividing()
        for hook in self.hooks:
            hook.remove()
        for attn, original in self.originals.items():
            if attn.processor is self.processors[attn]:
                attn.set_processor(original)

    def _install(self, plans: _Plans) -> None:
        self.plans = plans
        for processor, pair in zip(self.processors.values(), plans, strict=True):
            processor.plan, processor.route = pair

    def _divide(self, context: Context) -> None:
        """For one pass, since a LoRA may replace these modules between passes."""
        changes = self.adapter.token_sources(self.transformer, context.shard)
        changes[self.transformer.proj_out] = context.whole
        self._stop_dividing()
        for module, change in changes.items():
            hook = torch.compiler.disable(lambda _, __, output, change=change: change(output))
            self.dividers.append(module.register_forward_hook(hook))

    def _stop_dividing(self) -> None:
        while self.dividers:
            self.dividers.pop().remove()

    @torch.compiler.disable
    def _before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(self.adapter.ARGUMENTS, args, strict=False)) | kwargs
        if any(name not in given for name in self.adapter.ARGUMENTS):
            return None  # the model says what is missing
        latents, timestep = given["hidden_states"], given["timestep"]
        # Each pipeline call makes a new schedule, even after a call that was interrupted.
        schedule = getattr(getattr(self.pipeline, "scheduler", None), "timesteps", None)
        if schedule is not self.schedule:
            self.schedule = schedule
            self.dispatcher.checks.end_request()
        kind = latents.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else latents.dtype
        grad = torch.is_grad_enabled()
        trains = grad and any(weight.requires_grad for weight in transformer.parameters())
        # Predictors also learn beside a frozen model.
        teaches = (trains or (grad and self.dispatcher.learner.learns)) and not self.validating
        noise = None
        if self.dispatcher.config.dispatch == "auto" and not (teaches or self.validating):
            noise = float(timestep.max()) / self.adapter.TIMESTEPS
        grid = self.adapter.grid_of(transformer, latents)
        text_mask = self.adapter.text_mask_of(given)
        self.now = now = Pass(
            grid, text_mask, latents.shape[0], latents.device, dtype, noise, teaches, trains
        )
        if (context := self.context) is None:
            visits = self.dispatcher.plan(now, table.costs)
            self._install([(plan_for(visit, now.device), None) for visit in visits])
            return None

        steps = int(self.dispatcher.learner.state["steps"])
        settings = f"{self.dispatcher.config}, {dtype}, {teaches=}, {trains=}, {steps=}"
        later = {
            f"argument {n}": x for n, x in enumerate(args, 1) if n > len(self.adapter.ARGUMENTS)
        }
        context.begin(math.prod(grid), given | later, settings, now.device)
        visits = self.dispatcher.plan(now, context.costs)
        shape = self.dispatcher.heads, 0 if text_mask is None else text_mask.shape[1], now.device
        self._install([(plan_for(v, now.device), context.route(v, *shape)) for v in visits])
        self._divide(context)
        if timestep.ndim < 2:
            return None
        own = context.shard(timestep, 1)  # Wan 2.2 can give each token its own
        if "timestep" in kwargs:
            return args, {**kwargs, "timestep": own}
        return (args[0], own, *args[2:]), kwargs

    @torch.compiler.disable
    def _after(self, transformer: Any, args: tuple[Any, ...], output: Any) -> None:
        self._stop_dividing()
        if output[0].requires_grad:
            # Checkpointed blocks run again in the backward pass, perhaps after other passes.
            plans = self.plans
            output[0].register_hook(lambda _: self._install(plans))

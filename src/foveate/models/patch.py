"""Connects one transformer to a dispatcher."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.sparsity.dispatcher import Dispatcher, Pass
from foveate.sparsity.plan import Plan, plan_for


class Patch:
    """One transformer's processors and hooks."""

    def __init__(
        self, handle: Any, adapter: ModuleType, prefix: str, transformer: Any, pipeline: Any
    ) -> None:
        self.adapter, self.transformer, self.pipeline = adapter, transformer, pipeline
        modules = adapter.self_attentions(transformer)
        shape = transformer.config.num_attention_heads, transformer.config.attention_head_dim
        self.dispatcher = Dispatcher(handle.config, [prefix + name for name in modules], *shape)
        self.processors = {attn: adapter.Processor(handle) for attn in modules.values()}
        self.originals: dict[Any, Any] = {}
        self.hooks: list[Any] = []
        self.plans: list[Plan] = []
        self.schedule: Tensor | None = None
        self.now: Pass | None = None
        self.validating = False

    def attach(self) -> None:
        for attn, ours in self.processors.items():
            self.originals[attn] = attn.processor
            attn.set_processor(ours)
        self.hooks = [
            self.transformer.register_forward_pre_hook(self._before, with_kwargs=True),
            self.transformer.register_forward_hook(self._after),
        ]

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for attn, original in self.originals.items():
            if attn.processor is self.processors[attn]:
                attn.set_processor(original)

    def _install(self, plans: list[Plan]) -> None:
        self.plans = plans
        for processor, plan in zip(self.processors.values(), plans, strict=True):
            processor.plan = plan

    @torch.compiler.disable
    def _before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(self.adapter.ARGUMENTS, args, strict=False)) | kwargs
        if any(name not in given for name in self.adapter.ARGUMENTS):
            return  # the model says what is missing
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
        visits = self.dispatcher.plan(now)
        self._install([plan_for(visit, now.device) if visit else Plan() for visit in visits])

    @torch.compiler.disable
    def _after(self, transformer: Any, args: tuple[Any, ...], output: Any) -> None:
        if output[0].requires_grad:
            # Checkpointed blocks run again in the backward pass, perhaps after other passes.
            plans = self.plans
            output[0].register_hook(lambda _: self._install(plans))

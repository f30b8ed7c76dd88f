"""Connects one transformer to a dispatcher."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.sparsity.dispatcher import Dispatcher, Pass
from foveate.sparsity.plan import Plan


class Patch:
    """One transformer's processors and hooks."""

    def __init__(
        self, handle: Any, adapter: ModuleType, prefix: str, transformer: Any, pipeline: Any
    ) -> None:
        self.adapter, self.pipeline = adapter, pipeline
        modules = adapter.self_attentions(transformer)
        shape = transformer.config.num_attention_heads, transformer.config.attention_head_dim
        self.dispatcher = Dispatcher(handle.config, [prefix + name for name in modules], *shape)
        self.swaps = [
            (attn, attn.processor, adapter.Processor(handle)) for attn in modules.values()
        ]
        self.plans: list[Plan] = []
        self.schedule: Tensor | None = None
        for attn, _, ours in self.swaps:
            attn.set_processor(ours)
        self.hooks = [
            transformer.register_forward_pre_hook(self._before, with_kwargs=True),
            transformer.register_forward_hook(self._after),
        ]

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        for attn, original, ours in self.swaps:
            if attn.processor is ours:
                attn.set_processor(original)

    def _install(self, plans: list[Plan]) -> None:
        self.plans = plans
        for (_, _, processor), plan in zip(self.swaps, plans, strict=True):
            processor.plan = plan

    @torch.compiler.disable
    def _before(self, transformer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = dict(zip(("hidden_states", "timestep"), args, strict=False)) | kwargs
        if "hidden_states" not in given or "timestep" not in given:
            return  # the model says what is missing
        latents, timestep = given["hidden_states"], given["timestep"]
        # Each pipeline call makes a new schedule, even after a call that was interrupted.
        schedule = getattr(getattr(self.pipeline, "scheduler", None), "timesteps", None)
        if schedule is not self.schedule:
            self.schedule = schedule
            self.dispatcher.end_request()
        kind = latents.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else latents.dtype
        noise = None
        if self.dispatcher.config.dispatch == "auto" and not _is_training(transformer):
            noise = float(timestep.max()) / self.adapter.TIMESTEPS
        grid = self.adapter.grid_of(transformer, latents)
        self._install(self.dispatcher.plan(Pass(grid, latents.device, dtype, noise)))

    @torch.compiler.disable
    def _after(self, transformer: Any, args: tuple[Any, ...], output: Any) -> None:
        self.dispatcher.settle(self.plans)
        if output[0].requires_grad:
            # Checkpointed blocks run again in the backward pass, perhaps after other passes.
            again = [plan.repeated() for plan in self.plans]
            output[0].register_hook(lambda _: self._install(again))


def _is_training(transformer: Any) -> bool:
    return torch.is_grad_enabled() and any(p.requires_grad for p in transformer.parameters())

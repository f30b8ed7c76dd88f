"""Connects a `VideoAttention` to an engine."""

from typing import Any

import torch
from torch import Tensor, nn

from foveate.models.engine import Call, Engine
from foveate.models.standin import VideoAttention
from foveate.ops.order import Grid


class StandInPatch:
    def __init__(
        self, handle: Any, prefix: str, model: nn.Module, module: VideoAttention, group: Any
    ) -> None:
        if handle.config.split_guidance:
            raise ValueError("split_guidance is for diffusers models; give each branch a group")
        self.handle, self.transformer, self.module = handle, model, module
        names = [f"{prefix}blocks.{index}" for index in range(len(module._blocks))]
        self.engine = Engine(handle.config, names, *module._shape, group)
        self.engine.processors = module._blocks
        self.request = self.engine.request

    def earlier(self) -> set[Any]:
        return {self.module._patch.handle} if self.module._patch else set()

    def attach(self) -> None:
        self.module._patch = self

    def remove(self) -> None:
        self.module._patch = None

    @torch.compiler.disable
    def begin(
        self,
        x: Tensor,
        grid: Grid,
        noise: Tensor | float | None,
        text_mask: Tensor | None,
        branch: Any,
    ) -> None:
        level = torch.as_tensor(1.0 if noise is None else noise)
        learning = (each.requires_grad for each in (x, *self.transformer.parameters()))
        trains = torch.is_grad_enabled() and any(learning)
        inputs = {"x": x, "noise": level} | ({} if text_mask is None else {"text_mask": text_mask})
        self.engine.begin(
            Call(x, grid, text_mask, lambda: float(level.max()), trains, inputs, lambda: branch)
        )

    @torch.compiler.disable
    def shard(self, x: Tensor, dim: int) -> Tensor:
        return x if self.engine.context is None else self.engine.context.shard(x, dim)

    @torch.compiler.disable
    def end(self, x: Tensor) -> Tensor:
        x = x if self.engine.context is None else self.engine.context.whole(x)
        self.engine.end(x)
        return x

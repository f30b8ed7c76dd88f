"""Connects a model that has a `VideoAttention` to the runtime."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from foveate.integrations.changes import digest_of, fingerprint_of
from foveate.integrations.hooks import around_calls
from foveate.integrations.inference import plan_call
from foveate.integrations.video_attention import UNPLANNED, VideoAttention
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid
from foveate.runtime.call import ModelCall, is_plain
from foveate.runtime.model import ModelInfo
from foveate.runtime.runner import PlannedCall, Runner
from foveate.runtime.workload import ModelShape


class _Forecast(BaseException):
    """Ends a call of the model at `begin`, since its output is known. No model may catch it."""


class _OuterCall(threading.local):
    """The call of the model that this thread is in: the sampler's latents, and its plan."""

    latents: Tensor | None = None
    planned: PlannedCall | None = None


class OwnModel:
    """It changes nothing until it is `attached`."""

    def __init__(self, model: nn.Module, attention: VideoAttention, prefix: str) -> None:
        self.module, self.attention, self._call = model, attention, _OuterCall()
        names = [f"{prefix}blocks.{index}" for index in range(len(attention._blocks))]
        weights = sum(weight.numel() for weight in model.parameters())
        readers = functools.partial(digest_of, model), functools.partial(fingerprint_of, model)
        self.info = ModelInfo(ModelShape(names, *attention._shape, weights), UNPLANNED, *readers)

    @contextmanager
    def attached(self, runner: Runner) -> Iterator[None]:
        self.runner, self.attention._owner = runner, self
        for index, block in enumerate(self.attention._blocks):
            block.layer = runner.model.add_layer(index, dense_attention)
        try:
            with around_calls(self.module, self._run):
                yield
        finally:
            runner.leave()
            self.attention._owner = None
            for block in self.attention._blocks:
                block.layer = None

    @functools.partial(torch.compiler.disable, recursive=False)
    def _run(
        self, model: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """The model's first tensor argument is taken for the sampler's latents."""
        self._enter([*args, *kwargs.values()])
        try:
            return self._finish(model(*args, **kwargs))
        except _Forecast:
            return self._finish(None)
        finally:
            self._leave()

    @torch.compiler.disable
    def _enter(self, given: list[object]) -> None:
        tensors = (x for x in given if isinstance(x, Tensor) and x.is_floating_point())
        self._call.latents = next(tensors, None) if is_plain(given) else None

    @torch.compiler.disable
    def _leave(self) -> None:
        self._call.latents = self._call.planned = None

    @torch.compiler.disable
    def _finish(self, output: object) -> object:
        planned = self._call.planned
        return output if planned is None else self.runner.finish(planned, output)

    @torch.compiler.disable
    def begin(
        self,
        x: Tensor,
        grid: Grid,
        noise: Tensor | float | None,
        text_mask: Tensor | None,
        branch: object,
    ) -> None:
        sigma, outer = torch.as_tensor(1.0 if noise is None else noise), self._call
        learning = (each.requires_grad for each in (x, *self.module.parameters()))
        trains = torch.is_grad_enabled() and any(learning)
        inputs = {"x": x, "noise": sigma} | ({} if text_mask is None else {"text_mask": text_mask})
        # A call of the model can be forecast only if it is one pass.
        latents, outer.latents, outer.planned = outer.latents, None, None
        call = ModelCall(
            x,
            grid,
            lambda: float(sigma.max()),
            branch,
            self.info.fingerprint,
            inputs,
            trains,
            text=0 if text_mask is None else text_mask.shape[1],
            text_mask=text_mask,
            sampler_latents=latents,
        )
        planned = plan_call(self.runner, call)
        if latents is not None:
            outer.planned = planned
        if planned.context is None:
            raise _Forecast

    @torch.compiler.disable
    def shard(self, x: Tensor, dim: int) -> Tensor:
        division = self.runner.model.group and self.runner.model.group.last
        return division.shard(x, dim) if division else x

    @torch.compiler.disable
    def end(self, x: Tensor) -> Tensor:
        self.runner.model.passes.current().keep_alive(x)
        division = self.runner.model.group and self.runner.model.group.last
        return division.whole(x) if division else x

"""`foveate.VideoAttention`, which stands in for the attention calls of any DiT."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from foveate.integrations.hooks import around_calls
from foveate.ops.attention import autocast_inputs
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid, key_mask
from foveate.runtime.call import Call, is_plain, weights_of
from foveate.runtime.operators import Layer
from foveate.runtime.runner import Runner, Turn
from foveate.runtime.workload import Model

_UNPLANNED = "call VideoAttention.begin at the start of each forward pass"


class _Block:
    def __init__(self) -> None:
        self.layer: Layer | None = None
        self.begun = False
        self.text_mask: Tensor | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.layer is not None and not self.layer.exact:
            return self.layer(q, k, v, None)  # its pass has the mask
        if not self.begun:
            raise RuntimeError(_UNPLANNED)
        text = 0 if self.text_mask is None else self.text_mask.shape[1]
        mask = key_mask(self.text_mask, q.shape[1] - text, q.shape[1])
        q, k, v = autocast_inputs(q, k, v)
        return dense_attention(q, k, v, mask)

    def __getstate__(self) -> dict[str, object]:
        """A copy of the model is plain."""
        return {**vars(self), "layer": None}


class VideoAttention(nn.Module):
    """The self-attention of all of a model's blocks. It is dense until `foveate.apply(model)`.

    `attention[i]` is block i's call, from q, k and v to the output. All four are `[batch, tokens,
    heads, head_dim]`, with any text after the video. It has no parameters.
    """

    def __init__(self, blocks: int, heads: int, head_dim: int) -> None:
        super().__init__()
        for name, value in (("blocks", blocks), ("heads", heads), ("head_dim", head_dim)):
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a positive integer, not {value!r}")
        self._shape, self._blocks = (heads, head_dim), [_Block() for _ in range(blocks)]
        self._owner: OwnModel | None = None

    def __getitem__(self, block: int) -> _Block:
        return self._blocks[block]

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_owner": None}

    def begin(
        self,
        x: Tensor,
        grid: Grid,
        *,
        noise: Tensor | float | None = None,
        text_mask: Tensor | None = None,
        branch: object = None,
    ) -> Tensor:
        """Start a pass, and return this rank's rows of `x`.

        Args:
            x: the video's tokens `[batch, tokens, ...]`, in the raster order of `grid` (t, h, w).
            noise: the noise level, from 1 down to 0. Generation needs it to leave dense attention.
            text_mask: bool `[batch, text tokens]`, if the blocks attend jointly with text.
            branch: what tells guidance branches apart under reuse, such as the text or a name.
        """
        if len(grid) != 3 or x.ndim < 2 or math.prod(grid) != x.shape[1]:
            raise ValueError(f"x of shape {list(x.shape)} does not have the tokens of grid {grid}")
        for block in self._blocks:
            block.begun, block.text_mask = True, text_mask
        if self._owner is not None:
            self._owner.begin(x, (grid[0], grid[1], grid[2]), noise, text_mask, branch)
        return self.shard(x)

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's rows of anything else that has one for each token, such as positions."""
        return x if self._owner is None else self._owner.shard(x, dim)

    def end(self, x: Tensor) -> Tensor:
        """End the pass, and return all tokens of `x` `[batch, this rank's tokens, width]`."""
        return x if self._owner is None else self._owner.end(x)


class _Forecast(BaseException):
    """Ends a call of the model at `begin`, since its output is known. No model may catch it."""


class _ModelCall(threading.local):
    """The call of the model that this thread is in: the sampler's latents, and its plan."""

    latents: Tensor | None = None
    planned: tuple[Turn, Call] | None = None


class OwnModel:
    """Connects a model with a `VideoAttention` to the runtime."""

    def __init__(self, model: nn.Module, attention: VideoAttention, prefix: str) -> None:
        self.module, self.attention, self._call = model, attention, _ModelCall()
        names = [f"{prefix}blocks.{index}" for index in range(len(attention._blocks))]
        weights = sum(weight.numel() for weight in model.parameters())
        self.model = Model(names, *attention._shape, weights, _UNPLANNED)

    @contextmanager
    def attached(self, runner: Runner) -> Iterator[None]:
        self.runner, self.attention._owner = runner, self
        for index, block in enumerate(self.attention._blocks):
            block.layer = Layer(runner, index, dense_attention)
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
        return output if planned is None else self.runner.finish(*planned, output)

    @torch.compiler.disable
    def begin(
        self,
        x: Tensor,
        grid: Grid,
        noise: Tensor | float | None,
        text_mask: Tensor | None,
        branch: object,
    ) -> None:
        level, outer = torch.as_tensor(1.0 if noise is None else noise), self._call
        learning = (each.requires_grad for each in (x, *self.module.parameters()))
        trains = torch.is_grad_enabled() and any(learning)
        inputs = {"x": x, "noise": level} | ({} if text_mask is None else {"text_mask": text_mask})
        # A call of the model can be forecast only if it is one pass.
        latents, outer.latents, outer.planned = outer.latents, None, None
        call = Call(
            x,
            grid,
            lambda: float(level.max()),
            branch,
            functools.partial(weights_of, self.module),
            inputs,
            trains,
            text=0 if text_mask is None else text_mask.shape[1],
            text_mask=text_mask,
            sampled=latents,
        )
        turn = self.runner.begin(call)
        if latents is not None:
            outer.planned = turn, call
        if turn.running is None:
            raise _Forecast

    @torch.compiler.disable
    def shard(self, x: Tensor, dim: int) -> Tensor:
        division = self.runner.group and self.runner.group.last
        return division.shard(x, dim) if division else x

    @torch.compiler.disable
    def end(self, x: Tensor) -> Tensor:
        self.runner.current().keep_alive(x)
        division = self.runner.group and self.runner.group.last
        return division.whole(x) if division else x

"""The step benchmark: training compiled Wan blocks, untouched and with Foveate."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.bench import timing
from foveate.bench.operator import WrongResultError, relative_error
from foveate.devices import milliseconds
from foveate.integrations.apply import apply
from foveate.integrations.models import WAN
from foveate.integrations.spec import self_attentions
from foveate.ops.dense import fastest_dense
from foveate.ops.order import Grid
from foveate.pipelines import spec_for, weights
from foveate.pipelines.spec import Example
from foveate.predictors.learner import STEPS_PER_PROFILE
from foveate.train.step import Batch, distilling, loss_and_gradients, make_optimizer, train_step


class Shape(NamedTuple):
    blocks: int
    heads: int
    head_dim: int
    ffn_dim: int
    text_tokens: int
    text_dim: int


WAN_1_3B = Shape(4, 12, 128, 8960, 512, 4096)
"""Four of its thirty blocks, which fit on one GPU without checkpointing."""

SMALL = Shape(1, 2, 64, 256, 16, 64)

_NEARLY_ALL = 0.9999  # 1.0 would bypass the kernels
_MOST_ERROR = 0.05
_SETTLING_STEPS = 5


def random_batch(grid: Grid, text_tokens: int, text_dim: int, device: torch.device) -> list[Batch]:
    clean, noise = torch.randn(2, 1, 16, grid[0], 2 * grid[1], 2 * grid[2], device=device)
    text = torch.randn(1, text_tokens, text_dim, device=device)
    return [Batch(Example(clean, noise, torch.full((1,), 0.7, device=device), text))]


def _gradients(model: Any, batch: list[Batch]) -> dict[str, Tensor]:
    """The self-attention weights' gradients, where a wrong kernel shows most, and the rest."""
    loss_and_gradients(model, batch)
    parts: dict[str, list[Tensor]] = {"self-attention": [], "other": []}
    own = {weight for attn in self_attentions(model, WAN).values() for weight in attn.parameters()}
    for weight in model.parameters():
        parts["self-attention" if weight in own else "other"].append(weight.grad.flatten())
    return {name: torch.cat(part) for name, part in parts.items()}


def _require(what: str, got: dict[str, Tensor], want: dict[str, Tensor]) -> None:
    for name in want:
        if not (error := relative_error(got[name], want[name])) <= _MOST_ERROR:
            raise WrongResultError(f"{what}: the {name} gradients are off by {error:.3g}")


def _stage(
    model: Any, step: Callable[[], object], keep: float, stage: int, device: torch.device
) -> float:
    """A step's mean time over a whole period of the profiler, with the predictors' updates."""
    # The weights are random, so the stage is held by the recall that is asked for.
    recall, period = (1.0, 0.01)[stage - 1], STEPS_PER_PROFILE[stage - 1]
    with apply(model, keep=keep, selector="learned", dispatch="sparse", recall=recall) as handle:

        def steps(count: int) -> None:
            for _ in range(count):
                step()
                handle.step()

        steps(_SETTLING_STEPS)
        mean = milliseconds(functools.partial(steps, period), device, seconds=0) / period
    if {block.stage for block in handle.report().blocks} != {stage}:
        raise WrongResultError(f"the blocks did not stay in stage {stage}")
    return mean


def run_step(grid: Grid, keep: float, shape: Shape, device: torch.device) -> dict[str, Any]:
    """Forward, backward, clipping and AdamW, under autocast on a GPU.

    Both sides must first give the gradients of the untouched, uncompiled model.
    """
    with device:
        model = WAN.model_class(
            num_layers=shape.blocks,
            num_attention_heads=shape.heads,
            attention_head_dim=shape.head_dim,
            ffn_dim=shape.ffn_dim,
            text_dim=shape.text_dim,
        )
    batch = random_batch(grid, shape.text_tokens, shape.text_dim, device)
    with fastest_dense():
        dense = _gradients(model, batch)
    if device.type == "cuda":
        weights.compile_blocks(WAN.blocks(model).values())
    # A rate of zero does all the work of an update, and leaves both sides the same weights.
    optimizer = make_optimizer(model)

    step = functools.partial(train_step, model, optimizer, batch)

    def timed(step: Callable[[], object]) -> tuple[float, float | None]:
        with timing.PeakMemory(device) as memory:
            step()
        return milliseconds(step, device, seconds=2), memory.gib

    with fastest_dense():
        _require("compiled dense attention", _gradients(model, batch), dense)
        with apply(model, keep=_NEARLY_ALL, dispatch="sparse"):
            _require("Foveate with every key", _gradients(model, batch), dense)
        stages = [_stage(model, step, keep, 1, device)] if keep < 1 else []
        dense_ms, dense_gib = timed(step)
        stages += [_stage(model, step, keep, 2, device)] if keep < 1 else []
        with apply(model, keep=keep, dispatch="sparse") as handle:
            sparse = _gradients(model, batch)
            sparse_ms, sparse_gib = timed(step)
            taught = [Batch(batch[0].example, distilling(spec_for(None), teacher=model))]
            distilling_ms, _ = timed(functools.partial(train_step, model, optimizer, taught))
    return {
        "grid": grid,
        "tokens": math.prod(grid),
        "keep": keep,
        **shape._asdict(),
        "backend": handle.report().backends[0],
        "dense_ms": dense_ms,
        "ms": sparse_ms,
        "ratio": dense_ms / sparse_ms,
        "stages_ms": stages,
        "distilling_ms": distilling_ms,
        "gradient_error": relative_error(sparse["self-attention"], dense["self-attention"]),
        "dense_peak_gib": dense_gib,
        "peak_gib": sparse_gib,
    }

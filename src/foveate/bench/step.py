"""The step benchmark: training compiled Wan blocks, untouched and with Foveate."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.bench import timing
from foveate.bench.operator import WrongResultError, relative_error
from foveate.models import wan
from foveate.models.handle import apply
from foveate.models.step import loss_and_gradients, make_optimizer, train_step
from foveate.ops.dense import fastest_dense
from foveate.ops.order import Grid


class Shape(NamedTuple):
    blocks: int
    heads: int
    head_dim: int
    ffn_dim: int
    text_tokens: int
    text_dim: int


WAN_1_3B = Shape(4, 12, 128, 8960, 512, 4096)
"""Four of its thirty blocks, which fit on one card without checkpointing."""

SMALL = Shape(1, 2, 64, 256, 16, 64)

_NEARLY_ALL = 0.9999  # 1.0 would bypass the kernels
_MOST_ERROR = 0.05


def _batch(grid: Grid, shape: Shape, device: torch.device) -> list[Tensor]:
    clean, noise = torch.randn(2, 1, 16, grid[0], 2 * grid[1], 2 * grid[2], device=device)
    text = torch.randn(1, shape.text_tokens, shape.text_dim, device=device)
    return [clean, noise, torch.full((1,), 0.7, device=device), text]


def _gradients(model: Any, batch: list[Tensor]) -> dict[str, Tensor]:
    """Those of the self-attention weights, where a wrong kernel shows most, and all the others."""
    loss_and_gradients(model, *batch)
    parts: dict[str, list[Tensor]] = {"self-attention": [], "other": []}
    own = {weight for attn in wan.self_attentions(model).values() for weight in attn.parameters()}
    for weight in model.parameters():
        parts["self-attention" if weight in own else "other"].append(weight.grad.flatten())
    return {name: torch.cat(part) for name, part in parts.items()}


def _require(what: str, got: dict[str, Tensor], want: dict[str, Tensor]) -> None:
    for name in want:
        if not (error := relative_error(got[name], want[name])) <= _MOST_ERROR:
            raise WrongResultError(f"{what}: the {name} gradients are off by {error:.3g}")


def run_step(grid: Grid, keep: float, shape: Shape, device: torch.device) -> dict[str, Any]:
    """Forward, backward, clipping and AdamW, under autocast on a GPU.

    Both sides must first give the gradients of the untouched, uncompiled model.
    """
    with device:
        model = wan.TRANSFORMER(
            num_layers=shape.blocks,
            num_attention_heads=shape.heads,
            attention_head_dim=shape.head_dim,
            ffn_dim=shape.ffn_dim,
            text_dim=shape.text_dim,
        )
    batch = _batch(grid, shape, device)
    with fastest_dense():
        dense = _gradients(model, batch)
    if device.type == "cuda":
        wan.compile_blocks(model)
    # A rate of zero does all the work of an update, and leaves both sides the same weights.
    optimizer = make_optimizer(model, 0.0)

    def timed() -> tuple[float, float | None]:
        step = functools.partial(train_step, model, optimizer, *batch)
        with timing.PeakMemory(device) as memory:
            step()
        return timing.milliseconds(step, device, seconds=2), memory.gib

    with fastest_dense():
        _require("compiled dense attention", _gradients(model, batch), dense)
        with apply(model, keep=_NEARLY_ALL, dispatch="sparse"):
            _require("Foveate with every key", _gradients(model, batch), dense)
        dense_ms, dense_gib = timed()
        with apply(model, keep=keep, dispatch="sparse") as handle:
            sparse = _gradients(model, batch)
            sparse_ms, sparse_gib = timed()
    return {
        "grid": grid,
        "tokens": math.prod(grid),
        "keep": keep,
        **shape._asdict(),
        "backend": handle.report().backends[0],
        "dense_ms": dense_ms,
        "ms": sparse_ms,
        "ratio": dense_ms / sparse_ms,
        "gradient_error": relative_error(sparse["self-attention"], dense["self-attention"]),
        "dense_peak_gib": dense_gib,
        "peak_gib": sparse_gib,
    }

"""Keys and values in INT8. The forward kernels round their queries themselves, a row at a time.

Softmax ignores a vector that all keys have in common. So each channel is centred on its range, and
a head's widest range then sets one step for all of its keys. Values are only averaged, so each of
their channels has a step of its own, and counts up from its least value.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.pool import Shared
from foveate.kernels.replay import launch
from foveate.kernels.rows import load_rows, padded, store_rows, strided

_ROWS = tl.constexpr(64)


class Rounded(NamedTuple):
    """Keys as int8, or values as uint8.

    Attributes:
        rows, shared: those of the sequence, and those of `Shared`.
        scales: `[batch, heads, 2, padded d]`, the value of 0 and of one step in each channel.
    """

    rows: Tensor
    shared: Tensor
    scales: Tensor


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    return tl.floor(tl.clamp(x, -127.0, 127.0) + 0.5).to(tl.int8)


@triton.jit
def key_step(scales: tl.tensor, lane: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(scales + (2 * lane + 1) * WIDTH)


@triton.jit(do_not_specialize=["heads", "blocks"])
def _scale(
    ranges: tl.tensor, scales: tl.tensor, heads: tl.tensor, blocks: tl.tensor,
    WIDTH: tl.constexpr, OF_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    lane, columns = tl.program_id(0), tl.arange(0, WIDTH)
    least = tl.full([_ROWS, WIDTH], float("inf"), tl.float32)
    most = -least
    for start in range(0, blocks, _ROWS):
        block = tl.minimum(start + tl.arange(0, _ROWS), blocks - 1)
        at = ((lane // heads * blocks + block) * heads + lane % heads).to(tl.int64)
        pair = ranges + at[:, None] * 2 * WIDTH + columns
        least, most = tl.minimum(least, tl.load(pair)), tl.maximum(most, tl.load(pair + WIDTH))
    low, high = tl.min(least, 0), tl.max(most, 0)
    if OF_KEYS:
        origin, step = (low + high) / 2, tl.max(high - low) / 254 + tl.zeros_like(low)
    else:
        origin, step = low, (high - low) / 255
    tl.store(scales + 2 * lane * WIDTH + columns, origin)
    tl.store(scales + (2 * lane + 1) * WIDTH + columns, tl.maximum(step, 1e-10))


@triton.jit(do_not_specialize=["heads", "count"])
def _round(
    x: tl.tuple, out: tl.tuple, scales: tl.tensor, heads: tl.tensor, count: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, OF_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(count, _ROWS)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane, rows = sample * heads + head, block * _ROWS + tl.arange(0, _ROWS)
    rows, origins = (
        tl.where(rows < count, rows, -1),
        scales + 2 * lane * WIDTH + tl.arange(0, WIDTH),
    )
    centred = load_rows(x, sample, head, rows, DIM, WIDTH).to(tl.float32) - tl.load(origins)
    steps = centred * (1 / tl.load(origins + WIDTH))
    if OF_KEYS:
        store_rows(out, sample, head, rows, to_int8(steps), DIM)
    else:
        store_rows(out, sample, head, rows, (tl.clamp(steps, 0.0, 255.0) + 0.5).to(tl.uint8), DIM)


def _rounded(rows: Tensor, shared: Tensor, ranges: Tensor | None, dtype: torch.dtype) -> Rounded:
    assert ranges is not None
    (batch, blocks, heads, _, width), of_keys = ranges.shape, dtype == torch.int8
    scales = ranges.new_empty(batch, heads, 2, width)
    launch(_scale, batch * heads, ranges, scales, heads, blocks, width, of_keys, num_warps=8)

    def in_steps(x: Tensor) -> Tensor:
        out, (_, count, _, dim) = x.new_empty(x.shape, dtype=dtype), x.shape
        if count:
            launch(
                _round, batch * triton.cdiv(count, _ROWS.value) * heads, strided(x), strided(out),
                scales, heads, count, dim, padded(dim), of_keys,
            )  # fmt: skip
        return out

    return Rounded(in_steps(rows), in_steps(shared), scales)


def rounded_keys(k: Tensor, shared: Shared) -> Rounded:
    return _rounded(k, shared.k, shared.key_ranges, torch.int8)


def rounded_values(v: Tensor, shared: Shared) -> Rounded:
    return _rounded(v, shared.v, shared.value_ranges, torch.uint8)

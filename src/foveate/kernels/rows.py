"""What the Triton kernels share: addressing rows of strided tensors, and reading selections."""

import functools
import os
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch

GROUP = tl.constexpr(kernels.GROUP)
CUBE = tl.constexpr(kernels.CUBE)
LOG2E = tl.constexpr(1.4426950408889634)
_CLEARED = tl.constexpr(4096)


class GpuLimits(NamedTuple):
    multiprocessors: int
    shared_memory: int
    major: int


_CONSUMER_LIMITS: dict[str, int] = {}


def hold_to_consumer_limits() -> None:
    """For a benchmark: from now on use no more of a GPU than an RTX 30, 40 or 50 has.

    That is `mma.sync`, `cp.async` and 99 KiB of shared memory. No kernel may have run yet.
    """
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton's own switch
    _CONSUMER_LIMITS.update(shared_memory=99 * 1024, major=8)
    gpu_limits.cache_clear()


@functools.cache
def gpu_limits(device: torch.device) -> GpuLimits:
    if device.type != "cuda":  # Triton's interpreter
        return GpuLimits(2, 227 * 1024, 9)
    found: Any = torch.cuda.get_device_properties(device)
    own = GpuLimits(found.multi_processor_count, found.shared_memory_per_block_optin, found.major)
    return own._replace(**_CONSUMER_LIMITS)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied only if its rows cannot be read 16 bytes at a time."""
    sample, token, head, channel = x.stride()
    whole = x.data_ptr() % 16 == 0 and (sample | token | head) % 8 == 0
    return x if whole and channel == 1 else x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    """A `[batch, tokens, heads, ...]` tensor and its three outer strides, as one argument."""
    return x, x.stride(0), x.stride(1), x.stride(2)


def head_stride(order: Tensor) -> int:
    """From one head's order to the next one's. It is 0 if all heads have the same order."""
    return order.stride(-2) if order.ndim > 1 else 0


def padded(dim: int) -> int:
    """A power of two that is deep enough for any product."""
    return max(32, 1 << (dim - 1).bit_length())


def head_slices(heads: int, bytes_each: int, budget: int) -> list[slice]:
    """Runs of heads, as even as can be, whose working memory fits `budget` or is one head's."""
    pieces = -(-heads // max(1, budget // max(1, bytes_each)))
    return [slice(heads * i // pieces, heads * (i + 1) // pieces) for i in range(pieces)]


@functools.lru_cache(maxsize=1024)
def tiles_per_program(blocks: int, tiles: int, multiprocessors: int) -> int:
    """How to divide each block's tiles so that the last wave ends soonest. A start costs two."""

    def time(span: int) -> int:
        return -(-blocks * -(-tiles // span) // multiprocessors) * (span + 2)

    return min(range(1, min(tiles, 128) + 1), key=time)


@triton.jit
def _clear(x: tl.tensor, count: tl.tensor) -> None:
    index = tl.program_id(0).to(tl.int64) * _CLEARED + tl.arange(0, _CLEARED)
    tl.store(x + index, 0, index < count)


def zeros(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """`like.new_zeros`, by a launch that can be replayed."""
    x = like.new_empty(shape, dtype=dtype)
    if x.numel():
        launch(_clear, triton.cdiv(x.numel(), _CLEARED.value), x, x.numel())
    return x


@triton.jit
def row_starts(x: tl.tuple, sample: tl.tensor, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return x[0] + sample.to(tl.int64) * x[1] + head.to(tl.int64) * x[3] + rows.to(tl.int64) * x[2]


@triton.jit
def load_rows(
    x: tl.tuple,
    sample: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`[rows, WIDTH]`, with zeros in negative rows and past `DIM`."""
    columns = tl.arange(0, WIDTH)[None, :]
    real = rows[:, None] >= 0
    if DIM < WIDTH:
        real &= columns < DIM
    return tl.load(row_starts(x, sample, head, rows)[:, None] + columns, real, other=0.0)


@triton.jit
def gather_rows(
    x: tl.tuple,
    sample: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`load_rows` for inner loops, where a mask costs registers: every row must exist."""
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = row_starts(x, sample, head, rows)[:, None] + columns
    return tl.load(pointers, columns < DIM, other=0.0) if DIM < WIDTH else tl.load(pointers)


@triton.jit
def store_rows(
    x: tl.tuple,
    sample: tl.tensor,
    head: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    real = (rows[:, None] >= 0) & (columns < DIM)
    tl.store(row_starts(x, sample, head, rows)[:, None] + columns, values, real)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    # Spelt out because the interpreter has no libdevice. Masks make the signed shifts harmless.
    x = (words & 0x55555555) + ((words >> 1) & 0x55555555)
    x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F
    x += x >> 8
    return (x + (x >> 16)) & 0x3F

"""What the Triton kernels share: addressing rows of strided tensors, and reading selections."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels

GROUP = tl.constexpr(kernels.GROUP)
CUBE = tl.constexpr(kernels.CUBE)
LOG2E = tl.constexpr(1.4426950408889634)


class Card(NamedTuple):
    multiprocessors: int
    shared_memory: int
    major: int


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter
        return Card(2, 227 * 1024, 9)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, found.major)


def aligned(x: Tensor) -> Tensor:
    """`x`, copied only if its rows cannot be read 16 bytes at a time."""
    whole = x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in x.stride()[:3])
    return x if whole and x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> tuple[Tensor, int, int, int]:
    """A `[batch, tokens, heads, ...]` tensor and its three outer strides, as one argument."""
    return x, x.stride(0), x.stride(1), x.stride(2)


def padded(dim: int) -> int:
    return max(16, 1 << (dim - 1).bit_length())


def head_slices(heads: int, bytes_each: int, budget: int) -> list[slice]:
    """Runs of heads, as even as can be, whose working memory fits `budget` or is one head's."""
    pieces = -(-heads // max(1, budget // max(1, bytes_each)))
    return [slice(heads * i // pieces, heads * (i + 1) // pieces) for i in range(pieces)]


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

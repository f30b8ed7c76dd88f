"""The keys that every group attends: the mean of each cube, and the text."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch
from foveate.kernels.rows import CUBE, load_rows, padded, row_starts, store_rows, strided


class Shared(NamedTuple):
    """The `pooled` means of the tail's cubes, then the text. A *block* is a cube, or as much text.

    Attributes:
        k, v: `[batch, keys, heads, d]`.
        weights: `[batch, keys]`, how many tokens each stands for. A kernel subtracts from a cube's
            weight the keys that the group selected in it.
        longest: `[batch, blocks, heads]`, the largest norm of a value, if it was asked for.
        ranges: `[batch, blocks, heads, 2, padded d]`, the keys' least and most, likewise.
    """

    k: Tensor
    v: Tensor
    weights: Tensor
    pooled: int
    longest: Tensor | None
    ranges: Tensor | None


@triton.jit
def _share(
    x: tl.tensor, size: tl.tensor, to: tl.tuple, at: tl.tuple, text_rows: tl.tensor,
    DIM: tl.constexpr, TEXT: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, block, pooled = at
    columns = tl.arange(0, x.shape[1])
    mean = tl.sum(x, 0) / tl.maximum(size, 1.0)
    real = columns < tl.where(block < pooled, DIM, 0)
    tl.store(row_starts(to, sample, head, block) + columns, mean, real)
    if TEXT:
        store_rows(to, sample, head, text_rows, x, DIM)


@triton.jit(do_not_specialize=["heads", "blocks", "cubes", "pooled", "text", "text_start"])
def _pool(
    k: tl.tuple, v: tl.tuple, order: tl.tensor, text_mask: tl.tensor,
    shared_k: tl.tuple, shared_v: tl.tuple, weights: tl.tensor,
    longest: tl.tensor, ranges: tl.tensor,
    heads: tl.tensor, blocks: tl.tensor, cubes: tl.tensor, pooled: tl.tensor,
    text: tl.tensor, text_start: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    slots, weights = tl.arange(0, CUBE), weights + sample * (pooled + text)
    index = (block - cubes) * CUBE + slots  # within the text
    rows = tl.load(order + block * CUBE + slots, index < 0, other=-1)
    size = tl.sum((rows >= 0).to(tl.float32))
    tl.store(weights + block, size, (head == 0) & (block < pooled))
    text_rows = tl.where((index >= 0) & (index < text), pooled + index, -1)
    if text_mask is not None:
        weight = tl.load(text_mask + sample * text + index, text_rows >= 0, other=0).to(tl.float32)
        rows = tl.where(weight != 0, text_start + index, rows)
        tl.store(weights + text_rows, weight, tl.where(head == 0, text_rows, -1) >= 0)

    keys = load_rows(k, sample, head, rows, DIM, WIDTH).to(tl.float32)
    values = load_rows(v, sample, head, rows, DIM, WIDTH).to(tl.float32)
    at = sample, head, block, pooled
    _share(keys, size, shared_k, at, text_rows, DIM, text_mask is not None)
    _share(values, size, shared_v, at, text_rows, DIM, text_mask is not None)
    if longest is not None:
        tl.store(longest + program, tl.sqrt(tl.max(tl.sum(values * values, 1))))
    if ranges is not None:
        least = ranges + program.to(tl.int64) * 2 * WIDTH + tl.arange(0, WIDTH)
        tl.store(least, tl.min(tl.where(rows[:, None] >= 0, keys, float("inf")), 0))
        tl.store(least + WIDTH, tl.max(tl.where(rows[:, None] >= 0, keys, -float("inf")), 0))


def pool(
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    text_start: int,
    tail: bool,
    with_longest: bool,
    with_ranges: bool,
) -> Shared:
    batch, _, heads, dim = k.shape
    cubes = order.shape[0] // kernels.CUBE * (tail or with_longest or with_ranges)
    pooled, text = cubes * tail, 0 if text_mask is None else text_mask.shape[1]
    blocks = cubes + triton.cdiv(text, kernels.CUBE)
    shared_k, shared_v = (k.new_empty(batch, pooled + text, heads, dim) for _ in range(2))
    weights = k.new_empty(batch, pooled + text, dtype=torch.float32)
    longest = weights.new_empty(batch, blocks, heads) if with_longest else None
    ranges = weights.new_empty(batch, blocks, heads, 2, padded(dim)) if with_ranges else None
    if blocks:
        launch(
            _pool, batch * blocks * heads, strided(k), strided(v), order, text_mask,
            strided(shared_k), strided(shared_v), weights, longest, ranges,
            heads, blocks, cubes, pooled, text, text_start, dim, padded(dim),
            # Copying text keeps a whole block in registers, and one warp would spill it.
            num_warps=max(1, padded(dim) // 128) * (4 if text else 1),
        )  # fmt: skip
    return Shared(shared_k, shared_v, weights, pooled, longest, ranges)

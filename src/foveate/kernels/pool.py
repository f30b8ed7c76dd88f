"""The keys that every group attends: the mean of each cube, and the text."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch
from foveate.kernels.rows import CUBE, load_rows, padded, row_starts, store_rows, strided

_WEIGHT_RANGE = tl.constexpr(kernels.WEIGHT_RANGE)


class Shared(NamedTuple):
    """The `pooled` means of the tail's cubes, then the text. A *block* is a cube, or as much text.

    Attributes:
        k, v: `[batch, keys, heads, d]`.
        weights: `[batch, keys]`, how many tokens each stands for. A kernel subtracts from a cube's
            weight the keys that the group selected in it.
        longest: `[batch, blocks, heads]`, the largest norm of a value, if it was asked for.
        key_ranges, value_ranges: `[batch, blocks, heads, 2, padded d]`, least and most, likewise.
        key_weights: `[batch, heads, key order]`, likewise: the base 2 logarithm of each key's
            distance from its cube's mean, times that of its value.
    """

    k: Tensor
    v: Tensor
    weights: Tensor
    pooled: int
    longest: Tensor | None
    key_ranges: Tensor | None
    value_ranges: Tensor | None
    key_weights: Tensor | None


class Extras(NamedTuple):
    """Which of the optional fields of `Shared` to find."""

    longest: bool = False
    key_ranges: bool = False
    value_ranges: bool = False
    key_weights: bool = False


@triton.jit
def _share(
    x: tl.tensor, real: tl.tensor, to: tl.tuple, at: tl.tuple, text_rows: tl.tensor,
    ranges: tl.tensor, DIM: tl.constexpr, TEXT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store what is shared of a block of rows. Gives their squared distances from their mean."""
    sample, head, block, pooled = at
    WIDTH: tl.constexpr = x.shape[1]
    columns = tl.arange(0, WIDTH)
    mean = tl.sum(x, 0) / tl.maximum(tl.sum(real.to(tl.float32)), 1.0)
    stored = columns < tl.where(block < pooled, DIM, 0)
    tl.store(row_starts(to, sample, head, block) + columns, mean, stored)
    if TEXT:
        store_rows(to, sample, head, text_rows, x, DIM)
    if ranges is not None:
        least = ranges + tl.program_id(0).to(tl.int64) * 2 * WIDTH + columns
        tl.store(least, tl.min(tl.where(real[:, None], x, float("inf")), 0))
        tl.store(least + WIDTH, tl.max(tl.where(real[:, None], x, -float("inf")), 0))
    return tl.sum((x - mean[None, :]) * (x - mean[None, :]), 1)


@triton.jit(do_not_specialize=["heads", "blocks", "cubes", "pooled", "text", "text_start"])
def _pool(
    k: tl.tuple, v: tl.tuple, order: tl.tensor, text_mask: tl.tensor,
    shared_k: tl.tuple, shared_v: tl.tuple, weights: tl.tensor,
    longest: tl.tensor, key_ranges: tl.tensor, value_ranges: tl.tensor, key_weights: tl.tensor,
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
    at, real = (sample, head, block, pooled), rows >= 0
    TEXT: tl.constexpr = text_mask is not None
    of_keys = _share(keys, real, shared_k, at, text_rows, key_ranges, DIM, TEXT)
    of_values = _share(values, real, shared_v, at, text_rows, value_ranges, DIM, TEXT)
    if longest is not None:
        tl.store(longest + program, tl.sqrt(tl.max(tl.sum(values * values, 1))))
    if key_weights is not None:
        both = (tl.log2(tl.maximum(of_keys, 1e-18)) + tl.log2(tl.maximum(of_values, 1e-18))) / 2
        first = ((sample * heads + head).to(tl.int64) * cubes + block) * CUBE
        tl.store(key_weights + first + slots, tl.minimum(both, _WEIGHT_RANGE), index < 0)


def pool(
    k: Tensor,
    v: Tensor,
    order: Tensor,
    text_mask: Tensor | None,
    text_start: int,
    tail: bool,
    wanted: Extras,
) -> Shared:
    batch, _, heads, dim = k.shape
    cubes = order.shape[0] // kernels.CUBE * (tail or any(wanted))
    pooled, text = cubes * tail, 0 if text_mask is None else text_mask.shape[1]
    blocks = cubes + triton.cdiv(text, kernels.CUBE)
    shared_k, shared_v = (k.new_empty(batch, pooled + text, heads, dim) for _ in range(2))
    weights = k.new_empty(batch, pooled + text, dtype=torch.float32)
    ranges = batch, blocks, heads, 2, padded(dim)
    shapes = ranges[:3], ranges, ranges, (batch, heads, order.shape[0])
    extras = [weights.new_empty(x) if on else None for x, on in zip(shapes, wanted, strict=True)]
    if blocks:
        launch(
            _pool, batch * blocks * heads, strided(k), strided(v), order, text_mask,
            strided(shared_k), strided(shared_v), weights, *extras,
            heads, blocks, cubes, pooled, text, text_start, dim, padded(dim),
            # These two keep a whole block in registers, and one warp would spill it.
            num_warps=max(1, padded(dim) // 128) * (4 if text else 1 + wanted.key_weights),
        )  # fmt: skip
    return Shared(shared_k, shared_v, weights, pooled, *extras)

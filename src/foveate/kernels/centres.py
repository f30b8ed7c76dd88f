"""The few mean queries that score the keys for a group. `ops.selection` states the method."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.int8 import key_step, to_int8
from foveate.kernels.replay import launch
from foveate.kernels.rows import GROUP, LOG2E, head_stride, load_rows, padded, store_rows, strided

_CENTRES = tl.constexpr(kernels.CENTRES)
_SPLITS = tl.constexpr(kernels.CENTRES.bit_length() - 1)
_ROUNDS, _SEED_STEP = tl.constexpr(kernels.CLUSTERING_ROUNDS), tl.constexpr(kernels.SEED_STEP)
_LABELS = tl.constexpr(16)  # the smallest side that a product may have


@triton.jit
def _weighted_sums(q: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`q.T @ weights`. Triton 3.8 stores `q.T` beside q, and small GPUs lack room for two wide."""
    if q.shape[1] > 128:
        return tl.dot(weights.T, q).T
    else:
        return tl.dot(q.T, weights)


@triton.jit
def _means(member: tl.tensor, q: tl.tensor) -> tl.tuple:
    sizes = tl.sum(member.to(tl.float32), 0)
    return _weighted_sums(q, member.to(q.dtype)) / tl.maximum(sizes, 1.0)[None, :], sizes


@triton.jit
def _project(q: tl.tensor, middle: tl.tensor, member: tl.tensor, direction: tl.tensor) -> tl.tensor:
    direction = direction.to(q.dtype)
    return tl.where(member, tl.dot(q, direction) - tl.sum(middle * direction, 0), 0.0)


@triton.jit
def _group(order: tl.tuple, heads: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """A program's sample, head and group, and where that group's rows are listed."""
    program = tl.program_id(0)
    head, group = program % heads, program // heads % groups
    return program // heads // groups, head, group, order[0] + head * order[1] + group * GROUP


@triton.jit(do_not_specialize=["heads", "groups"])
def _centres(
    q: tl.tuple, order: tl.tuple, means: tl.tuple, sizes: tl.tensor,
    heads: tl.tensor, groups: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, group, listed = _group(order, heads, groups)
    index, labels = tl.arange(0, GROUP), tl.arange(0, _LABELS)
    rows = tl.load(listed + index)
    x = load_rows(q, sample, head, rows, DIM, WIDTH)
    label = tl.where(rows >= 0, 0, -2)
    squares = tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
    for _ in range(_SPLITS):
        # Column c belongs to cluster c. The centre is taken off each product and not off x, which
        # can then stay in shared memory.
        member = label[:, None] == labels[None, :]
        middle = _means(member, x)[0]
        spread = squares[:, None] - 2 * tl.dot(x, middle.to(x.dtype))
        farthest = tl.argmax(tl.where(member, spread, -float("inf")), 0)
        seed = (index[:, None] == farthest[None, :]).to(x.dtype)
        along = _project(x, middle, member, _weighted_sums(x, seed) - middle)
        weights = (along / (GROUP * tl.maximum(tl.max(tl.abs(along), 0), 1e-30))).to(x.dtype)
        direction = _weighted_sums(x, weights) - middle * tl.sum(weights.to(tl.float32), 0)
        label = 2 * label + (tl.sum(_project(x, middle, member, direction), 1) > 0)
    mean, size = _means(label[:, None] == labels[None, :], x)
    centre = group * _CENTRES + labels
    store_rows(means, sample, head, tl.where(labels < _CENTRES, centre, -1), mean.T, DIM)
    tl.store(sizes + (sample * heads + head) * groups * _CENTRES + centre, size, labels < _CENTRES)


@triton.jit(do_not_specialize=["heads", "groups"])
def _nearest_centres(
    q: tl.tuple, order: tl.tuple, means: tl.tuple, sizes: tl.tensor,
    key_scales: tl.tensor, units: tl.tensor, heads: tl.tensor, groups: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    sample, head, group, listed = _group(order, heads, groups)
    rows, labels = tl.load(listed + tl.arange(0, GROUP)), tl.arange(0, _LABELS)
    x, apart = load_rows(q, sample, head, rows, DIM, WIDTH), GROUP // COUNT
    seeds = tl.load(listed + labels * apart + labels * _SEED_STEP % apart, labels < COUNT, other=-1)
    mean, size = load_rows(q, sample, head, seeds, DIM, WIDTH).to(tl.float32), (seeds >= 0) * 1.0
    # With the centres as their rows, the products are too small for wgmma. Compiled to that by
    # Triton 3.6, this kernel read out of bounds.
    for _ in tl.static_range(_ROUNDS):
        middle = mean.to(x.dtype)
        squares = tl.sum(middle.to(tl.float32) * middle.to(tl.float32), 1)
        nearness = 2 * tl.dot(middle, x.T) - tl.where(size > 0, squares, float("inf"))[:, None]
        member = labels[:, None] == tl.where(rows >= 0, tl.argmax(nearness, 0), -1)[None, :]
        size = tl.sum(member.to(tl.float32), 1)
        mean = tl.dot(member.to(x.dtype), x) / tl.maximum(size, 1.0)[:, None]
    lane, centre = sample * heads + head, group * COUNT + labels
    step = tl.maximum(tl.max(tl.abs(mean)), 1e-8) / 127
    rounded = to_int8(mean * (1 / step))
    store_rows(means, sample, head, tl.where(labels < COUNT, centre, -1), rounded, DIM)
    unit = step * key_step(key_scales, lane, WIDTH) * (LOG2E * DIM**-0.5)
    tl.store(units + lane * groups + group, unit)
    tl.store(sizes + lane * groups * COUNT + centre, size, labels < COUNT)


def _empty(q: Tensor, order: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    (batch, _, heads, dim), means = q.shape, order.shape[-1] // kernels.GROUP * count
    sizes = q.new_empty(batch, heads, means, dtype=torch.float32)
    return q.new_empty(batch, means, heads, dim, dtype=dtype), sizes


def _launch(
    kernel: Any, q: Tensor, order: Tensor, outputs: Sequence[object], *last: int, **options: int
) -> None:
    (batch, _, heads, dim), groups = q.shape, order.shape[-1] // kernels.GROUP
    launch(
        kernel, batch * groups * heads, strided(q), (order, head_stride(order)), *outputs,
        heads, groups, dim, padded(dim), *last, num_stages=1, **options,
    )  # fmt: skip


def centres(q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The means `[batch, groups * CENTRES, heads, d]` and their sizes `[batch, heads, means]`."""
    means, sizes = _empty(q, order, kernels.CENTRES, q.dtype)
    registers = 96 if q.shape[3] <= 128 else 255  # few, so that programs hide each other's waits
    _launch(_centres, q, order, (strided(means), sizes), maxnreg=registers)
    return means, sizes


def nearest_centres(q: Tensor, order: Tensor, key_scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same for the weighted selection, whose means are int8, and each group's *unit*.

    That is the logit, in base 2, of a product of 1 with keys that have these `key_scales`.
    """
    count = kernels.WEIGHTED_CENTRES
    means, sizes = _empty(q, order, count, torch.int8)
    units = sizes.new_empty(*sizes.shape[:2], order.shape[-1] // kernels.GROUP)
    _launch(_nearest_centres, q, order, (strided(means), sizes, key_scales, units), count)
    return means, sizes, units

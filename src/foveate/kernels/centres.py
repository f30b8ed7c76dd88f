"""The few mean queries that score the keys for a group. `ops.selection` states the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch
from foveate.kernels.rows import GROUP, load_rows, padded, store_rows, strided

CENTRES = tl.constexpr(kernels.CENTRES)
_SPLITS = tl.constexpr(kernels.CENTRES.bit_length() - 1)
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


@triton.jit(do_not_specialize=["heads", "groups"])
def _centres(
    q: tl.tuple,
    order: tl.tensor,
    means: tl.tuple,
    sizes: tl.tensor,
    heads: tl.tensor,
    groups: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    head, group, sample = program % heads, program // heads % groups, program // heads // groups
    index, labels = tl.arange(0, GROUP), tl.arange(0, _LABELS)
    rows = tl.load(order + group * GROUP + index)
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
    centre = group * CENTRES + labels
    store_rows(means, sample, head, tl.where(labels < CENTRES, centre, -1), mean.T, DIM)
    tl.store(sizes + (sample * heads + head) * groups * CENTRES + centre, size, labels < CENTRES)


def centres(q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The means `[batch, groups * CENTRES, heads, d]` and their sizes `[batch, heads, means]`."""
    batch, _, heads, dim = q.shape
    groups = order.shape[0] // kernels.GROUP
    means = q.new_empty(batch, groups * kernels.CENTRES, heads, dim)
    sizes = q.new_empty(batch, heads, groups * kernels.CENTRES, dtype=torch.float32)
    registers = 96 if dim <= 128 else 255  # few, so that more programs hide each other's waits
    launch(
        _centres, batch * groups * heads, strided(q), order, strided(means), sizes, heads, groups,
        dim, padded(dim), num_warps=4, num_stages=1, maxnreg=registers,
    )  # fmt: skip
    return means, sizes

"""Fits an affine map of each head's queries, and adds it to the output. See `ops.repair`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch, replayed
from foveate.kernels.rows import aligned, load_rows, padded, row_starts, strided

_ROWS = tl.constexpr(64)
_COLUMNS = tl.constexpr(32)  # of a head's weights, that one program fits
_RIDGE = tl.constexpr(kernels.RIDGE)
_ITERATIONS = tl.constexpr(24)  # the ridge bounds the condition number, so these few are enough
_LARGEST_WEIGHT = tl.constexpr(60_000.0)  # that float16 holds

LARGEST_FITTED = 128
"""The head size up to which `fit` finds room in shared memory."""


@triton.jit
def _pairs(
    q: tl.tuple, errors: tl.tuple, at: tl.tuple, start: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Some queries, some columns of their errors, and which rows exist."""
    sample, head, columns, count = at
    rows = start + tl.arange(0, _ROWS)
    rows = tl.where(rows < count, rows, -1)
    real = (rows[:, None] >= 0) & (columns[None, :] < DIM)
    error = tl.load(row_starts(errors, sample, head, rows)[:, None] + columns, real, other=0.0)
    x = load_rows(q, sample, head, rows, DIM, WIDTH).to(tl.float32)
    return x, error.to(tl.float32), rows[:, None] >= 0


@triton.jit(do_not_specialize=["heads", "count"])
def _fit(
    q: tl.tuple, errors: tl.tuple, weights: tl.tensor, biases: tl.tensor,
    heads: tl.tensor, count: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Solves the ridge regression by conjugate gradients, for each column on its own."""
    lane, inner = tl.program_id(0) // (WIDTH // _COLUMNS), tl.arange(0, WIDTH)
    columns = tl.program_id(0) % (WIDTH // _COLUMNS) * _COLUMNS + tl.arange(0, _COLUMNS)
    at = lane // heads, lane % heads, columns, count
    mean, mean_error = tl.zeros([WIDTH], tl.float32), tl.zeros([_COLUMNS], tl.float32)
    for start in range(0, count, _ROWS):
        x, error, _ = _pairs(q, errors, at, start, DIM, WIDTH)
        mean, mean_error = mean + tl.sum(x, 0) / count, mean_error + tl.sum(error, 0) / count
    spread, rest = tl.zeros([WIDTH, WIDTH], tl.float32), tl.zeros([WIDTH, _COLUMNS], tl.float32)
    for start in range(0, count, _ROWS):
        x, error, real = _pairs(q, errors, at, start, DIM, WIDTH)
        x = tl.where(real, x - mean[None, :], 0.0)
        spread, rest = tl.dot(x.T, x, spread), tl.dot(x.T, error - mean_error[None, :], rest)
    ridge = tl.sum(tl.where(inner[:, None] == inner[None, :], spread, 0.0)) * (_RIDGE / DIM)
    spread, rest = spread * (1 / tl.maximum(ridge, 1e-20)), rest * (1 / tl.maximum(ridge, 1e-20))

    solution, direction, square = tl.zeros_like(rest), rest, tl.sum(rest * rest, 0)
    for _ in range(_ITERATIONS):
        moved = tl.dot(spread, direction, direction)
        length = (square / tl.maximum(tl.sum(direction * moved, 0), 1e-30))[None, :]
        solution, rest = solution + length * direction, rest - length * moved
        before, square = square, tl.sum(rest * rest, 0)
        direction = rest + (square / tl.maximum(before, 1e-30))[None, :] * direction
    solution = tl.clamp(solution, -_LARGEST_WEIGHT, _LARGEST_WEIGHT).to(weights.dtype.element_ty)
    to = weights + lane * DIM * DIM + inner[:, None] * DIM + columns[None, :]
    tl.store(to, solution, (inner[:, None] < DIM) & (columns[None, :] < DIM))
    bias = mean_error - tl.sum(mean[:, None] * solution.to(tl.float32), 0)
    tl.store(biases + lane * DIM + columns, bias, columns < DIM)


def fit(q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    """As `ops.repair.fit`."""
    return _launch_fit(aligned(q), aligned(errors))


@replayed
def _launch_fit(q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
    batch, count, heads, dim = q.shape
    weights = q.new_empty(batch, heads, dim, dim)
    biases = q.new_empty(batch, heads, 1, dim, dtype=torch.float32)
    launch(
        _fit, batch * heads * padded(dim) // _COLUMNS.value, strided(q), strided(errors),
        weights, biases, heads, count, dim, padded(dim), num_warps=8, num_stages=1,
    )  # fmt: skip
    return weights, biases


@triton.jit(do_not_specialize=["heads", "tokens"])
def _repair(
    out: tl.tuple, q: tl.tuple, weights: tl.tensor, biases: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(tokens, _ROWS)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane, rows = sample * heads + head, block * _ROWS + tl.arange(0, _ROWS)
    rows, inner = tl.where(rows < tokens, rows, -1), tl.arange(0, WIDTH)[:, None]
    x = load_rows(q, sample, head, rows, DIM, WIDTH)
    for first in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        real = (rows[:, None] >= 0) & (columns < DIM)
        own = row_starts(out, sample, head, rows)[:, None] + columns
        of_lane = weights + lane * DIM * DIM + inner * DIM + columns
        some = tl.load(of_lane, (inner < DIM) & (columns < DIM), other=0.0)
        added = tl.dot(x, some) + tl.load(biases + lane * DIM + columns, columns < DIM, other=0.0)
        tl.store(own, tl.load(own, real, other=0.0) + added, real)


def repair(out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
    """The last axis of `out` must be contiguous."""
    _launch_repair(out, aligned(q), weights.contiguous().to(q.dtype), biases.contiguous())


@replayed
def _launch_repair(out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> tuple[()]:
    batch, tokens, heads, dim = out.shape
    width = padded(dim)
    launch(
        _repair, batch * triton.cdiv(tokens, _ROWS.value) * heads, strided(out), strided(q),
        weights, biases, heads, tokens, dim, width, min(width, 128 * 128 // width),
    )  # fmt: skip
    return ()

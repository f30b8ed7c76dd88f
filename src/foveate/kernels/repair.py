"""An affine map of each head's rows, added to them in one pass. `ops.repair` says what for."""

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.replay import launch, replayed
from foveate.kernels.rows import load_rows, padded, row_starts, strided

_ROWS = tl.constexpr(64)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _repair(
    out: tl.tuple, weights: tl.tensor, biases: tl.tensor, heads: tl.tensor, tokens: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(tokens, _ROWS)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane, rows = sample * heads + head, block * _ROWS + tl.arange(0, _ROWS)
    rows, inner = tl.where(rows < tokens, rows, -1), tl.arange(0, WIDTH)[:, None]
    x = load_rows(out, sample, head, rows, DIM, WIDTH)
    for first in tl.range(0, DIM, COLUMNS, num_stages=1):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        real = (rows[:, None] >= 0) & (columns < DIM)
        own = row_starts(out, sample, head, rows)[:, None] + columns
        of_lane = weights + lane * DIM * DIM + inner * DIM + columns
        some = tl.load(of_lane, (inner < DIM) & (columns < DIM), other=0.0)
        added = tl.dot(x, some) + tl.load(biases + lane * DIM + columns, columns < DIM, other=0.0)
        repaired = tl.load(own, real, other=0.0) + added
        tl.debug_barrier()  # every thread has read these rows
        tl.store(own, repaired, real)


def repair(out: Tensor, weights: Tensor, biases: Tensor) -> None:
    """The last axis of `out` must be contiguous."""
    _launch(out, weights.contiguous().to(out.dtype), biases.contiguous())


@replayed
def _launch(out: Tensor, weights: Tensor, biases: Tensor) -> tuple[()]:
    batch, tokens, heads, dim = out.shape
    width = padded(dim)
    launch(
        _repair, batch * triton.cdiv(tokens, _ROWS.value) * heads, strided(out), weights, biases,
        heads, tokens, dim, width, min(width, 128 * 128 // width),
    )  # fmt: skip
    return ()

"""Means over runs of the token order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.rows import load_rows, padded, row_starts, strided


@triton.jit(do_not_specialize=["heads", "runs"])
def _pool(
    x: tl.tuple,
    order: tl.tensor,
    means: tl.tuple,
    sizes: tl.tensor,
    longest: tl.tensor,
    heads: tl.tensor,
    runs: tl.tensor,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    head, run, sample = program % heads, program // heads % runs, program // heads // runs
    rows = tl.load(order + run * SIZE + tl.arange(0, SIZE))
    values = load_rows(x, sample, head, rows, DIM, WIDTH).to(tl.float32)
    size = tl.sum((rows >= 0).to(tl.float32))
    columns = tl.arange(0, WIDTH)
    mean = tl.sum(values, 0) / tl.maximum(size, 1.0)
    tl.store(row_starts(means, sample, head, run) + columns, mean, columns < DIM)
    tl.store(sizes + run, size, (head == 0) & (sample == 0))
    if longest is not None:
        tl.store(longest + program, tl.sqrt(tl.max(tl.sum(values * values, 1))))


def pool(
    x: Tensor, order: Tensor, size: int, longest: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The mean `[batch, runs, heads, d]` of each run of `size` tokens, and its count of tokens.

    `longest` `[batch, runs, heads]`, if given, receives the largest norm of a row in each run.
    """
    batch, _, heads, dim = x.shape
    runs = order.shape[0] // size
    means = x.new_empty(batch, runs, heads, dim)
    sizes = x.new_empty(runs, dtype=torch.float32)
    _pool[(batch * runs * heads,)](
        strided(x), order, strided(means), sizes, longest, heads, runs, size, dim, padded(dim),
        num_warps=max(1, size * padded(dim) // 4096),
    )  # fmt: skip
    return means, sizes

"""The mean of each cube of keys or values."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.rows import CUBE, load_rows, padded, row_starts, strided


@triton.jit(do_not_specialize=["heads", "cubes"])
def _pool(
    x: tl.tuple,
    order: tl.tensor,
    means: tl.tuple,
    sizes: tl.tensor,
    longest: tl.tensor,
    heads: tl.tensor,
    cubes: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    head, cube, sample = program % heads, program // heads % cubes, program // heads // cubes
    rows = tl.load(order + cube * CUBE + tl.arange(0, CUBE))
    values = load_rows(x, sample, head, rows, DIM, WIDTH).to(tl.float32)
    size = tl.sum((rows >= 0).to(tl.float32))
    columns = tl.arange(0, WIDTH)
    mean = tl.sum(values, 0) / tl.maximum(size, 1.0)
    tl.store(row_starts(means, sample, head, cube) + columns, mean, columns < DIM)
    tl.store(sizes + cube, size, (head == 0) & (sample == 0))
    if longest is not None:
        tl.store(longest + program, tl.sqrt(tl.max(tl.sum(values * values, 1))))


def pool(x: Tensor, order: Tensor, longest: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean `[batch, cubes, heads, d]` of each cube, and its count of tokens.

    `longest` `[batch, cubes, heads]`, if given, receives the largest norm of a row in each cube.
    """
    batch, _, heads, dim = x.shape
    cubes = order.shape[0] // kernels.CUBE
    means = x.new_empty(batch, cubes, heads, dim)
    sizes = x.new_empty(cubes, dtype=torch.float32)
    _pool[(batch * cubes * heads,)](
        strided(x), order, strided(means), sizes, longest, heads, cubes, dim, padded(dim),
        num_warps=4,
    )  # fmt: skip
    return means, sizes

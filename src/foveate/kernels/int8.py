"""Keys in INT8. The forward kernels round their queries themselves, a row at a time.

Softmax ignores a vector that all keys have in common. So each channel is centred on its range, and
a head's widest range then sets one step for all of its keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.pool import Shared
from foveate.kernels.replay import launch
from foveate.kernels.rows import load_rows, padded, store_rows, strided

_ROWS = tl.constexpr(64)


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    return tl.floor(tl.clamp(x, -127.0, 127.0) + 0.5).to(tl.int8)


@triton.jit(do_not_specialize=["heads", "blocks"])
def _scale(
    ranges: tl.tensor, centres: tl.tensor, steps: tl.tensor, heads: tl.tensor, blocks: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    lane, columns = tl.program_id(0), tl.arange(0, WIDTH)
    least = tl.full([_ROWS, WIDTH], float("inf"), tl.float32)
    most = -least
    for start in range(0, blocks, _ROWS):
        block = tl.minimum(start + tl.arange(0, _ROWS), blocks - 1)
        at = ((lane // heads * blocks + block) * heads + lane % heads).to(tl.int64)
        pair = ranges + at[:, None] * 2 * WIDTH + columns
        least, most = tl.minimum(least, tl.load(pair)), tl.maximum(most, tl.load(pair + WIDTH))
    low, high = tl.min(least, 0), tl.max(most, 0)
    tl.store(centres + lane * WIDTH + columns, (low + high) / 2)
    tl.store(steps + lane, tl.maximum(tl.max(high - low) / 254, 1e-10))


@triton.jit(do_not_specialize=["heads", "count"])
def _round(
    x: tl.tuple, out: tl.tuple, centres: tl.tensor, steps: tl.tensor,
    heads: tl.tensor, count: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(count, _ROWS)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane, rows = sample * heads + head, block * _ROWS + tl.arange(0, _ROWS)
    rows = tl.where(rows < count, rows, -1)
    centre = tl.load(centres + lane * WIDTH + tl.arange(0, WIDTH))
    centred = load_rows(x, sample, head, rows, DIM, WIDTH).to(tl.float32) - centre
    store_rows(out, sample, head, rows, to_int8(centred * (1 / tl.load(steps + lane))), DIM)


def rounded(k: Tensor, shared: Shared) -> tuple[Tensor, Tensor, Tensor]:
    """k and the shared keys as int8, and the value `[batch, heads]` of one step."""
    assert shared.ranges is not None
    batch, blocks, heads, _, width = shared.ranges.shape
    centres, steps = (shared.ranges.new_empty(batch, heads, *last) for last in ([width], []))
    launch(_scale, batch * heads, shared.ranges, centres, steps, heads, blocks, width, num_warps=8)

    def in_steps(x: Tensor) -> Tensor:
        out, (_, count, _, dim) = x.new_empty(x.shape, dtype=torch.int8), x.shape
        if count:
            launch(
                _round, batch * triton.cdiv(count, _ROWS.value) * heads, strided(x), strided(out),
                centres, steps, heads, count, dim, padded(dim),
            )  # fmt: skip
        return out

    return in_steps(k), in_steps(shared.k), steps

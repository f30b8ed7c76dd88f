"""All that Wan's decoder does between two convolutions, in one pass over rows of channels."""

import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.replay import launch

_VALUES = 4096  # in one program


@triton.jit(do_not_specialize=["count"])
def _activate(
    x: tl.tensor, bias: tl.tensor, residual: tl.tensor, gain: tl.tensor, out: tl.tensor,
    count: tl.tensor, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    at, real = rows * CHANNELS + columns, (rows < count) & (columns < CHANNELS)
    total = tl.load(x + at, real, other=0.0).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + at, real, other=0.0).to(tl.float32)
        tl.store(x + at, total, real)
    total += tl.load(bias + columns, columns < CHANNELS, other=0.0)
    inverse = 1 / tl.maximum(tl.sqrt(tl.sum(total * total, 1)), 1e-12)
    normed = total * inverse[:, None] * tl.load(gain + columns, columns < CHANNELS, other=0.0)
    tl.store(out + at, normed * tl.sigmoid(normed), real)


def activate(x: Tensor, bias: Tensor, residual: Tensor | None, gain: Tensor, out: Tensor) -> None:
    """Add any `residual` to x. Then write SiLU of `gain` times `x + bias` at unit length to `out`.

    All are contiguous with channels last, and `bias` and `gain` are float32 `[channels]`.
    """
    channels = x.shape[-1]
    count, width = x.numel() // channels, triton.next_power_of_2(channels)
    rows = max(1, _VALUES // width)
    launch(
        _activate, triton.cdiv(count, rows), x, bias, residual, gain, out, count, channels, width,
        rows,
    )  # fmt: skip

"""Small samples of latents and of predictions, on which a request measures its steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_TOKENS, _SIDE = 2048, 20  # about how many tokens, or how many rows and columns, are taken
_MOST_CHANNELS = 512


def sample_of(x: Tensor, channel_axis: int = 1) -> Tensor:
    """A float32 copy of some positions of `x`, as `[batch, ..., channels]`."""
    x = x.detach()
    if x.ndim > 3:
        x = x.movedim(channel_axis, -1)
        stride = math.ceil(math.sqrt(x.shape[-3] * x.shape[-2]) / _SIDE)
        x = x[..., ::stride, ::stride, :]
    else:  # tokens, or a sequence such as audio, which may have its channels first
        x = x.reshape(len(x), 1, -1) if x.ndim < 3 else x
        x = x.mT if x.shape[2] > _MOST_CHANNELS else x
        x = x[:, :: math.ceil(x.shape[1] / _TOKENS)]
    return x.to(torch.float32, copy=True)


def common_part(tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """The leading part that all have. Hosts join conditions on after the latents."""
    if len({(x.ndim, len(x)) for x in tensors}) > 1:
        return None
    shape = tuple(slice(min(sizes)) for sizes in zip(*(x.shape for x in tensors), strict=True))
    return [x[shape] for x in tensors]


def mean_products(rows: Tensor) -> Tensor:
    """Of a few long rows with each other, in float64. A matrix product would not fill a GPU."""
    rows = rows.flatten(1).double()
    return (rows[:, None] * rows).mean(2)

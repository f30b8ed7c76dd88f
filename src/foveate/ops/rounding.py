"""Tensors in INT8, for caches and for transfers between nodes."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_RUN, _SCALE_BYTES = 128, 4  # values that share a scale in a parcel

PARCEL_SHARE = (1 + _SCALE_BYTES / _RUN) / 2
"""A parcel's bytes, over those of 16-bit values."""


def to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Integers, and a float32 scale for each row along the last axis."""
    scale = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True).float() / 127
    return (x / scale.clamp(min=1e-30)).round_().to(torch.int8), scale


def empty_parcel(x: Tensor) -> Tensor:
    return x.new_empty(-(-x.numel() // _RUN), _RUN + _SCALE_BYTES, dtype=torch.int8)


def parcel(x: Tensor) -> Tensor:
    """One int8 tensor, each of whose rows has a run of values and then its scale."""
    values, scale = to_int8(pad(x.flatten(), (0, -x.numel() % _RUN)).view(-1, _RUN))
    return torch.cat([values, scale.view(torch.int8)], 1)


def unpacked(packed: Tensor, like: Tensor) -> Tensor:
    values = packed[:, :_RUN] * packed.view(torch.float32)[:, -1:]
    return values.flatten()[: like.numel()].view(like.shape).to(like)


def rounded(x: Tensor) -> Tensor:
    """`x` as it would arrive in a parcel."""
    return unpacked(parcel(x), x)

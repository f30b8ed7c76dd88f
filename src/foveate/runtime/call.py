"""A call of a model as an integration describes it, and how two calls are compared."""

import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.order import Grid

_PLAIN = (Tensor, int, float, str, bytes, Enum, torch.dtype, torch.device, type(None))

LAST = -1
"""As `Call.video_start`: all other tokens come before the video."""


class Call(NamedTuple):
    """One call of a model.

    Attributes:
        latents: the model's input, whose batch and device attention has.
        timestep: reads it, as a share of the timestep of pure noise. That waits for the GPU.
        conditions: the other inputs, which tell guidance branches apart.
        weights: a value that changes whenever the model's weights or adapters do.
        inputs: what must be the same on all ranks.
        trains: something will get a gradient.
        text: how many tokens join the video's in self-attention, for estimates of cost.
        video_start: how many of them come before the video, or `LAST`. None if there may be none.
        text_mask: their mask, unless the model gives each layer one.
        sampled: the sampler's latents, where `latents` were made from them.
        dtype: attention's precision, where it may not be that of the latents.
        channels_last: the latents and the output have their channels on the last axis.
        other_cache: the name of another library's step cache that is on.
        may_skip: hooks may leave layers out.
        dense_backend: the name of the dense attention that the user chose, if it is known.
        digest: gives one of the weights and adapters, or None if they cannot be read.
    """

    latents: Tensor
    grid: Grid
    timestep: Callable[[], float]
    conditions: object
    weights: object
    inputs: Mapping[str, Tensor]
    trains: bool
    text: int = 0
    video_start: int | None = 0
    text_mask: Tensor | None = None
    sampled: Tensor | None = None
    dtype: torch.dtype | None = None
    channels_last: bool = False
    other_cache: str | None = None
    may_skip: bool = False
    dense_backend: str = ""
    digest: Callable[[], str | None] = lambda: None

    @property
    def moving(self) -> Tensor:
        """What the sampler changes from step to step."""
        return self.latents if self.sampled is None else self.sampled


def same(a: object, b: object) -> bool:
    """Whether two arguments, or collections of them, have equal values."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        return False
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or bool(a == b)


def copied(a: object) -> object:
    """A copy that is safe from a caller who overwrites a tensor afterwards."""
    if isinstance(a, dict):
        return {name: copied(x) for name, x in a.items()}
    if isinstance(a, (list, tuple)):
        return tuple(map(copied, a))
    return a.detach().clone() if isinstance(a, Tensor) else a


def is_plain(a: object) -> bool:
    """Whether `a` is mere data. A model may write to any other object, such as a KV cache."""
    if isinstance(a, dict):
        return all(map(is_plain, a.values()))
    return all(map(is_plain, a)) if isinstance(a, (list, tuple)) else isinstance(a, _PLAIN)


def sample_of(x: Tensor, channels_last: bool) -> Tensor:
    """A copy of some of the positions of latents or of an output, with all of their channels."""
    if x.ndim == 3:  # [batch, tokens, channels]
        x = x[:, :: math.ceil(x.shape[1] / 2048)]
    elif x.ndim > 3:
        x = x.movedim(-1, 1) if channels_last else x
        step = math.ceil(math.sqrt(x.shape[-2] * x.shape[-1]) / 20)
        x = x[..., ::step, ::step]
    return x.detach().to(torch.float32, copy=True)


def leading_part(x: Tensor, like: Tensor) -> Tensor | None:
    """The part of `x` that has the shape of `like`. Conditions are joined on after the latents."""
    if x.ndim != like.ndim or len(x) != len(like) or any(map(int.__lt__, x.shape, like.shape)):
        return None
    return x[tuple(map(slice, like.shape))]

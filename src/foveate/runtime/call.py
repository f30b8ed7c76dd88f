"""A call of a model as an integration describes it, and how two calls are compared."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.order import Grid
from foveate.runtime.samples import sample_of

_PLAIN = (Tensor, int, float, str, bytes, Enum, torch.dtype, torch.device, type(None))

LAST = -1
"""As `ModelCall.video_start`: all other tokens come before the video."""


class CallLabel(NamedTuple):
    """A call's place in its step. What is None has not been said by the host.

    Attributes:
        branch: the name of its CFG branch.
        window: which part of the video, or which of several videos, it denoises.
        branches: how many CFG branches its batch holds, one after another.
    """

    branch: Hashable = None
    window: Hashable = None
    branches: int | None = None


class SplitGuidance(NamedTuple):
    """For a host that runs each of two CFG branches on a rank of its own.

    Attributes:
        weight: of this rank's branch in the guided prediction.
        total: adds the other rank's tensor to this one's, in place.
    """

    weight: float
    total: Callable[[Tensor], None]


@dataclass(frozen=True, eq=False)
class ModelCall:
    """One call of a model.

    Attributes:
        hidden_states: the model's input, whose batch and device attention has.
        read_timestep: gives it as a share of the timestep of pure noise. That waits for the GPU.
        conditions: the other inputs that do not change by step, such as the prompt.
        read_weights: gives a value that changes whenever the weights, adapters or hooks do.
        inputs: what must be the same on all ranks.
        trains: something will get a gradient.
        switches: those `conditions` that change what the model does, such as blocks to skip.
        text: how many tokens join the video's in self-attention, for estimates of cost.
        video_start: how many of them come before the video, or `LAST`. None if there may be none.
        text_mask: their mask, unless the model gives each layer one.
        sampler_latents: the sampler's latents, where `hidden_states` were made from them.
        audio_latents: those of a model that makes sound too.
        channel_axis: of the latents and the output, if they have more than three axes.
        dtype: attention's precision, where it may not be that of the input.
        other_cache: the name of another library's step cache that is on.
        may_skip: hooks may leave layers out.
        dense_kernel: the name of the dense attention that the user chose, if it is known.
        scales: the weight of each CFG branch of the batch in the guided prediction, if known.
        split_guidance: if the host itself has given the other CFG branch to another rank.
    """

    hidden_states: Tensor
    grid: Grid
    read_timestep: Callable[[], float]
    conditions: object
    read_weights: Callable[[], object]
    inputs: Mapping[str, Tensor]
    trains: bool
    switches: object = None
    text: int = 0
    video_start: int | None = 0
    text_mask: Tensor | None = None
    sampler_latents: Tensor | None = None
    audio_latents: Tensor | None = None
    channel_axis: int = 1
    dtype: torch.dtype | None = None
    other_cache: str | None = None
    may_skip: bool = False
    dense_kernel: str = ""
    scales: tuple[float, ...] = ()
    split_guidance: SplitGuidance | None = None

    @property
    def latents(self) -> list[Tensor]:
        """What the sampler changes from step to step: the video, and then any audio."""
        video = self.hidden_states if self.sampler_latents is None else self.sampler_latents
        return [video] if self.audio_latents is None else [video, self.audio_latents]

    @functools.cached_property
    def samples(self) -> list[Tensor]:
        """Of the `latents`."""
        return [sample_of(x, self.channel_axis) for x in self.latents]

    @functools.cached_property
    def timestep(self) -> float:
        return self.read_timestep()

    @functools.cached_property
    def weights(self) -> object:
        return self.read_weights()

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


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

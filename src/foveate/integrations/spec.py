"""`foveate.ModelSpec`: the little that Foveate must be told of a model, and what it infers."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from foveate.ops.order import Grid

Arguments = dict[str, Any]
"""Those of a call of a model, by name."""

TIMESTEPS = 1000
"""The timestep of pure noise."""

_USUAL = re.compile(r"(?!.*(text|audio|refiner)).*\.\d+\.(.*\.)?(attn1?|self_attn|self_attention)")


def _timestep(_: nn.Module, given: Arguments) -> float:
    return float(torch.as_tensor(given["timestep"]).max()) / TIMESTEPS


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a transformer whose attention modules have a `processor`, as diffusers' do.

    Each function is given the model, and the arguments of a call by name.

    Attributes:
        attentions: the paths of the video's self-attentions, in the order that they run, with `*`
            for a block's number. By default, those with a usual name, such as `attn1`.
        latents: the argument that has the video's latents.
        grid: the axes of those latents, which `config.patch_size` cuts into tokens; or a function
            that gives the tokens' counts in time, height and width.
        video: where the video lies in a sequence that has other tokens too: "first", "last", or a
            function that gives the count of tokens before it.
        noise: a function that gives sigma, from 1 down to 0. By default, the argument
            `timestep` over 1000.
        moving: the other arguments that change at every step. The rest tell CFG branches apart.
    """

    attentions: tuple[str, ...] = ()
    latents: str = "hidden_states"
    grid: str | Callable[[nn.Module, Arguments], Grid] = "bcthw"
    video: str | Callable[[nn.Module, Arguments], int] | None = None
    noise: Callable[[nn.Module, Arguments], float] = _timestep
    moving: tuple[str, ...] = ("timestep",)

    def __post_init__(self) -> None:
        for name in ("attentions", "moving"):
            value = getattr(self, name)
            object.__setattr__(self, name, (value,) if isinstance(value, str) else tuple(value))
        if not callable(self.grid) and sorted(str(self.grid)) != sorted("bcthw"):
            raise ValueError(f"grid must be a function or axes such as 'bcthw', not {self.grid!r}")
        if not callable(self.video) and self.video not in (None, "first", "last"):
            raise ValueError(f"video must be 'first', 'last' or a function, not {self.video!r}")
        if not callable(self.noise):
            raise TypeError(f"noise must be a function, not {self.noise!r}")


def named_arguments(
    forward: inspect.Signature, model: nn.Module, args: tuple[object, ...], kwargs: Arguments
) -> Arguments:
    """A call's arguments by name. It raises a TypeError if `forward` does not take them."""
    _, *named = forward.bind(model, *args, **kwargs).arguments.items()
    return dict(named)


def modules_at(model: nn.Module, path: str) -> dict[str, nn.Module]:
    """By their own paths. A `*` in `path` stands for one name or number."""
    pattern = re.compile(re.escape(path).replace(r"\*", "[^.]+"))
    return {name: each for name, each in model.named_modules() if pattern.fullmatch(name)}


def self_attentions(model: nn.Module, spec: ModelSpec) -> dict[str, nn.Module]:
    """By their blocks' paths, or by their own where a block has several."""
    found = {name: each for name, each in model.named_modules() if _USUAL.fullmatch(name)}
    if spec.attentions:
        found = {name: x for at in spec.attentions for name, x in modules_at(model, at).items()}
    if not found:
        wanted = " or ".join(spec.attentions) or "that is named as a self-attention"
        raise ValueError(f"{type(model).__name__} has no module {wanted}; set ModelSpec.attentions")
    by_block = {re.sub(r"(?<=\d)(\.[^.\d][^.]*)+$", "", name): x for name, x in found.items()}
    return by_block if len(by_block) == len(found) else found


def grid_of(model: nn.Module, spec: ModelSpec, given: Arguments) -> Grid:
    if callable(spec.grid):
        frames, rows, columns = map(int, spec.grid(model, given))
        return frames, rows, columns
    shape = given[spec.latents].shape
    if len(shape) != len(spec.grid):
        raise ValueError(f"{spec.latents} of shape {list(shape)} lacks the axes {spec.grid}")
    sides = zip("thw", patch_of(model), strict=True)
    frames, rows, columns = (shape[spec.grid.index(axis)] // side for axis, side in sides)
    return frames, rows, columns


def patch_of(model: nn.Module) -> tuple[int, ...]:
    """A token's size in latents."""
    config = getattr(model, "config", None)
    if not isinstance(patch := getattr(config, "patch_size", 1), int):
        return tuple(patch)
    return getattr(config, "patch_size_t", None) or 1, patch, patch


def heads_of(attention: nn.Module) -> tuple[int, int]:
    """The count of an attention's heads, and their size. Its first projection is of the queries."""
    heads = getattr(attention, "heads", None) or getattr(attention, "num_heads", None)
    widths = [each.out_features for each in attention.modules() if hasattr(each, "out_features")]
    if not (heads and widths):
        raise ValueError(f"{type(attention).__name__} needs `heads`, and a linear layer for q")
    return int(heads), int(getattr(attention, "head_dim", None) or widths[0] // heads)

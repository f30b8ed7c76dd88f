"""Leaves each rank its own share of a diffusers model's tokens, and joins the outputs again."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from diffusers import ModelMixin
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from foveate.integrations.hooks import Shard, on_output, on_patches
from foveate.integrations.spec import Arguments, modules_at, patch_of
from foveate.runtime.context import ForwardContext
from foveate.runtime.sequence import TokenSequence

Divide = Callable[[ModelMixin, Arguments, Shard], list[RemovableHandle]]
"""Shards all that has tokens, by hooks and by changing the arguments. `proj_out` is then joined."""


def wan(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    if given["timestep"].ndim == 2:  # Wan 2.2 can give each token its own
        given["timestep"] = shard(given["timestep"], 1)

    def own(tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(shard(x, 1) for x in tables)

    return [on_patches(model.patch_embedding, patch_of(model), shard), on_output(model.rope, own)]


def hunyuan(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    def own(tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(shard(x, 0) for x in tables)

    return [on_patches(model.x_embedder, patch_of(model), shard), on_output(model.rope, own)]


def cogvideox(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    if given.get("image_rotary_emb") is not None:
        given["image_rotary_emb"] = tuple(shard(table, 0) for table in given["image_rotary_emb"])
    text = given["encoder_hidden_states"].shape[1]

    def own(x: Tensor) -> Tensor:
        return torch.cat([x[:, :text], shard(x[:, text:], 1)], 1)

    return [on_output(model.patch_embed, own)]


class Cut(NamedTuple):
    """A tensor whose tokens along `dim` are sharded or, if it `joins`, made whole again.

    `place` is the name of an argument of the modules at `path`, or the number of an output.
    """

    path: str
    place: str | int
    dim: int
    joins: bool = False


def planned_cuts(model: nn.Module, own: Sequence[Cut]) -> list[Cut]:
    """The model's `_cp_plan`, with our `own` cuts over it. Every rank keeps the whole text."""
    cuts = []
    for path, entry in (getattr(model, "_cp_plan", None) or {}).items():
        if isinstance(entry, dict):
            wanted = (place for place in entry if not str(place).startswith("encoder_"))
            cuts += [Cut(path, place, entry[place].split_dim) for place in wanted]
        else:
            cuts.append(Cut(path, 0, entry.gather_dim, joins=True))
    return list({cut[:2]: cut for cut in [*cuts, *own]}.values())


def _apply(cut: Cut, x: Tensor, sequence: TokenSequence) -> Tensor:
    """Tokens that are not the video's stay on every rank."""
    division = sequence.division
    assert division is not None
    size = division.rows if cut.joins else math.prod(sequence.grid)
    if x.ndim <= cut.dim or (others := x.shape[cut.dim] - size) < 0:
        return x  # it is the same for all tokens
    start = sequence.tokens_before(others)
    before, video, after = x.split([start, size, others - start], cut.dim)
    video = division.whole(video, partial=True) if cut.joins else division.shard(video, cut.dim)
    return torch.cat([before, video, after], cut.dim) if others else video


def follow(
    cuts: Sequence[Cut], model: nn.Module, given: Arguments, current: Callable[[], ForwardContext]
) -> Iterator[RemovableHandle]:
    """Make the `cuts`, in the arguments and by hooks. A hook works for the `current` pass."""
    for cut in cuts:

        def change(value: object, cut: Cut = cut) -> object:
            return tree_map_only(Tensor, lambda x: _apply(cut, x, current().sequence), value)

        if cut.path:
            hook = _on_argument if isinstance(cut.place, str) else _on_result
            yield from (hook(at, cut.place, change) for at in modules_at(model, cut.path).values())
        elif cut.place in given:
            given[cut.place] = change(given[cut.place])


def _on_result(
    module: nn.Module, place: str | int, change: Callable[[object], object]
) -> RemovableHandle:
    def changed(out: object) -> object:
        if not isinstance(out, tuple):
            return change(out)
        return tuple(change(x) if number == place else x for number, x in enumerate(out))

    return on_output(module, changed)


def _on_argument(
    module: nn.Module, place: str | int, change: Callable[[object], object]
) -> RemovableHandle:
    position = list(inspect.signature(type(module).forward).parameters).index(str(place)) - 1

    def changed(_: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> object:
        args = tuple(change(x) if number == position else x for number, x in enumerate(args))
        return args, {name: change(x) if name == place else x for name, x in kwargs.items()}

    return module.register_forward_pre_hook(torch.compiler.disable(changed), with_kwargs=True)

"""The models whose attention Foveate knows. Any other model gets forecasts alone."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from foveate.ops.order import Grid
from foveate.runtime.call import LAST
from foveate.runtime.workload import ModelShape

_NOT_BY_VIDEO_TOKEN = re.compile("adaln|mod|audio")  # linear layers that run on few tokens


class Family(NamedTuple):
    """Where a model's self-attentions are, and where the video lies in their sequence.

    Attributes:
        attentions: the paths of the modules that make those calls, with `*` for a block's number.
        before, after: the model's arguments whose tokens come before the video, and after it.
        video_is_last: all other tokens come before the video, whatever their arguments.
        guides: the argument that counts the tokens of guide frames at the end of the latents.
    """

    attentions: tuple[str, ...]
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    video_is_last: bool = False
    guides: str = ""


_WAN = "vace_blocks.*.self_attn", "blocks.*.self_attn"

# By the name of ComfyUI's class. A subclass has the entry of its nearest listed base.
_FAMILIES = {
    "WanModel": Family(_WAN, ("reference_latent",), ("time_dim_concat", "context_latents")),
    "WanModel_S2V": Family(_WAN, after=("reference_latent",)),
    "HumoWanModel": Family(_WAN, after=("reference_latent",)),
    "SCAILWanModel": Family(_WAN, ("reference_latent",), ("time_dim_concat", "pose_latents")),
    "CausalWanModel": None,  # it attends by chunks, through a KV cache
    "WanAnimate2Model": None,  # each frame attends on its own, to keys of its own
    "HunyuanVideo": Family(
        ("double_blocks.*", "single_blocks.*"), ("c_crossattn", "ref_latent"), video_is_last=True
    ),
    "LTXVModel": Family(("transformer_blocks.*.attn1",), guides="keyframe_idxs"),
    "MiniMaxH3Model": Family(("blocks.*.attn",), ("minimax_payload",), video_is_last=True),
}


class Tokens(NamedTuple):
    """The sequence of one call. The fields are as `grid`, `text` and `video_start` of a call."""

    grid: Grid
    others: int
    video_start: int


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def family_of(model: nn.Module) -> Family | None:
    names = [kind.__name__ for kind in type(model).__mro__]
    found = next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
    # HunyuanImage has HunyuanVideo's class, with patches of two axes.
    return found if found and len(_patch(model)) == 3 else None


def attentions_of(model: nn.Module, family: Family) -> dict[str, nn.Module]:
    """By their blocks' paths."""
    found = {}
    for path in family.attentions:
        blocks, _, inner = path.partition(".*")
        for number, block in enumerate(getattr(model, blocks, ())):
            found[f"{blocks}.{number}"] = uncompiled(uncompiled(block).get_submodule(inner[1:]))
    return found


def shape_of(model: nn.Module, attentions: Mapping[str, Any]) -> ModelShape:
    first = next(iter(attentions.values()))
    heads = getattr(first, "num_heads", None) or first.heads
    head_dim = getattr(first, "head_dim", None) or getattr(first, "dim_head", None)
    # Quantised weights are packed in many ways, so their layers' sizes are counted.
    weights = sum(
        getattr(layer, "in_features", 0) * getattr(layer, "out_features", 0)
        for block in attentions
        for name, layer in model.get_submodule(block).named_modules()
        if not _NOT_BY_VIDEO_TOKEN.search(name)
    )
    return ModelShape(list(attentions), heads, head_dim or first.hidden_size // heads, weights)


def _patch(model: nn.Module) -> tuple[int, ...]:
    return tuple(getattr(model, "patch_size", (1, 1, 1)))


def _grid(model: nn.Module, latents: Tensor) -> Grid:
    """Of `[batch, channels, frames, rows, columns]`, or of a picture with no axis of frames."""
    sides = zip((1, *latents.shape[2:])[-3:], _patch(model), strict=True)
    frames, rows, columns = (math.ceil(side / patch) for side, patch in sides)
    return frames, rows, columns


def _count(model: nn.Module, argument: Any, video_tokens: int) -> int:
    """How many tokens an argument adds to the sequence."""
    if isinstance(argument, Tensor):
        return argument.shape[1] if argument.ndim == 3 else math.prod(_grid(model, argument))
    if isinstance(argument, (list, tuple)):
        return sum(_count(model, each, video_tokens) for each in argument)
    if isinstance(argument, dict) and "layout" in argument:  # of H3's whole sequence
        return max(0, argument["layout"].seq_len - video_tokens)
    return 0


def tokens_of(model: nn.Module, family: Family, video: Tensor, given: Mapping[str, Any]) -> Tokens:
    """For a call with these `video` latents, and the other arguments `given`."""
    frames, rows, columns = _grid(model, video)
    before, after = (
        _count(model, [given.get(name) for name in names], frames * rows * columns)
        for names in (family.before, family.after)
    )
    if (guides := given.get(family.guides)) is not None:
        guide_frames = min(frames - 1, guides.shape[2] // (rows * columns))
        frames, after = frames - guide_frames, after + guide_frames * rows * columns
    return Tokens((frames, rows, columns), before + after, LAST if family.video_is_last else before)

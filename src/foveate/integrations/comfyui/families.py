"""What Foveate needs to know of ComfyUI's model classes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from foveate.integrations.spec import Arguments
from foveate.ops.order import Grid
from foveate.runtime.call import LAST


class Family(NamedTuple):
    """`start` gives `Call.video_start`, from the model, the call's arguments and the grid."""

    attentions: tuple[str, ...]
    start: Callable[[Any, Arguments, Grid], int]


def _wan_start(model: Any, given: Arguments, grid: Grid) -> int:
    referred = getattr(model, "ref_conv", None) is not None
    return grid[1] * grid[2] * (referred and given.get("reference_latent") is not None)


def _hunyuan_start(model: Any, given: Arguments, grid: Grid) -> int:
    if not getattr(model.double_blocks[0], "flipped_img_txt", False):
        return LAST  # as in ComfyUI's later releases
    reference = given.get("ref_latent")
    return 0 if reference is None else math.prod(grid_of(model, reference))


_FAMILIES = {
    "WanModel": Family(("vace_blocks.*.self_attn", "blocks.*.self_attn"), _wan_start),
    "HunyuanVideo": Family(("double_blocks.*", "single_blocks.*"), _hunyuan_start),
    "LTXVModel": Family(("transformer_blocks.*.attn1",), lambda *_: 0),
}


def family_of(model: nn.Module) -> Family:
    names = [kind.__name__ for kind in type(model).__mro__]
    found = next((_FAMILIES[name] for name in names if name in _FAMILIES), None)
    if found is None or len(getattr(model, "patch_size", "thw")) != 3 or names[0] == "LTXAVModel":
        raise TypeError(f"Foveate's node takes Wan, HunyuanVideo and LTX-Video, not {names[0]}")
    return found


def grid_of(model: nn.Module, latents: Tensor) -> Grid:
    sides = zip(latents.shape[2:], getattr(model, "patch_size", (1, 1, 1)), strict=True)
    frames, rows, columns = (math.ceil(side / patch) for side, patch in sides)
    return frames, rows, columns


def heads_of(attention: Any) -> tuple[int, int]:
    heads = getattr(attention, "num_heads", None) or attention.heads
    width = getattr(attention, "hidden_size", None) or getattr(attention, "dim", None)
    return heads, width // heads if width else attention.dim_head

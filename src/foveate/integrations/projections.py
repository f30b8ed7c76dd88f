"""Reads from a model's weights how much each attention head can add to the residual stream."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from foveate.policy.importance import Importance, importance_of

ReadWeight = Callable[[nn.Module], Tensor | None]
"""Gives a linear layer's weight, or None if that is not in memory."""

# In diffusers and in ComfyUI. A fused projection has the values last.
_VALUES = "to_v", "v", "to_qkv", "qkv_proj", "img_attn.qkv"
_OUTPUT = "to_out.0", "o", "out_proj", "img_attn.proj"
_SAMPLED = 64  # channels of the residual stream


def _matrix(attention: nn.Module, names: Sequence[str], read: ReadWeight) -> Tensor | None:
    """None also if it is quantised, sharded or packed, since its numbers are then not its own."""
    modules = dict(attention.named_modules())
    linear = next((modules[name] for name in names if name in modules), None)
    linear = getattr(linear, "base_layer", linear)  # of a LoRA, which changes little
    if linear is None or (weight := read(linear)) is None:
        return None
    shape = getattr(linear, "out_features", 0), getattr(linear, "in_features", 0)
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    return weight if plain and weight.shape == shape and not weight.is_meta else None


@torch.no_grad()
def read_importance(
    attentions: Iterable[nn.Module], heads: int, head_dim: int, read: ReadWeight
) -> Importance:
    """A layer whose projections cannot be read counts as an average one."""
    width, squares = heads * head_dim, []
    for attention in attentions:
        values, output = (_matrix(attention, names, read) for names in (_VALUES, _OUTPUT))
        if values is None or output is None or not len(values) >= output.shape[1] == width:
            squares.append([torch.full((width,), torch.nan, device="cpu")] * 2)
            continue
        written = values[-width:, :_SAMPLED].float().square().mean(1) * values.shape[1]
        squares.append([written, output[:_SAMPLED].float().square().mean(0) * width])
    by_projection = (
        np.stack([x.cpu().numpy() for x in each]) for each in zip(*squares, strict=True)
    )
    return importance_of(*(x.reshape(-1, heads, head_dim) for x in by_projection))

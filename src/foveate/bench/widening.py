"""Widens a small Wan to the width of Wan 1.3B, without changing the function that it computes.

The wide model takes a real model's time for each block, and still makes the small one's videos.
"""

from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

HEADS, HEAD_DIM, FFN_DIM = 12, 128, 8960
_MODULATIONS = 6  # vectors that one projection of the timestep makes


def _repeated(x: Tensor, axis: int, size: int, shared: bool = False) -> Tensor:
    """`x`, with its units repeated along `axis`. `shared` divides each among its copies."""
    sources = torch.arange(size, device=x.device) % x.shape[axis]
    wide = x.index_select(axis, sources)
    return wide / sources.bincount()[sources] if shared else wide


def widened(name: str, weight: Tensor, shape: torch.Size) -> Tensor:
    """The small model's `weight` of this name, in the wide model's `shape`."""
    if name.endswith("scale_shift_table"):
        return _repeated(weight, -1, shape[-1])
    if weight.ndim == 2:  # a linear layer adds up all the copies of each input
        weight = _repeated(weight, 1, shape[1], shared=True)
    parts = _MODULATIONS if ".time_proj." in name else 1
    return torch.cat([_repeated(part, 0, shape[0] // parts) for part in weight.chunk(parts)])


def widened_state(small: dict[str, Tensor], wide: dict[str, Tensor]) -> dict[str, Tensor]:
    """The small model's state of Foveate, with its heads repeated to the shapes in `wide`.

    Both arguments are as `Handle.state_dict` gives them.
    """
    state = dict(small)
    for name in small.keys() & wide.keys():
        for axis, size in enumerate(wide[name].shape[1:], 1):  # the first axis is the blocks
            state[name] = _repeated(state[name], axis, size)
    return state


@torch.no_grad()
def widen(pipeline: Any) -> None:
    """Replace the pipeline's transformer by a wide one."""
    small: Any = getattr(pipeline, "transformer", None)
    if type(small) is not WanTransformer3DModel:
        raise ValueError(f"only a Wan can be widened, and this is a {type(small).__name__}")
    heads, head_dim, ffn_dim = (
        small.config[name] for name in ("num_attention_heads", "attention_head_dim", "ffn_dim")
    )
    if HEADS % heads or head_dim != HEAD_DIM or ffn_dim > FFN_DIM:
        raise ValueError(
            f"a model with {heads} heads of {head_dim} cannot be widened to {HEADS} of {HEAD_DIM}"
        )
    with torch.device(small.device):
        wide = type(small).from_config(small.config, num_attention_heads=HEADS, ffn_dim=FFN_DIM)
    for (name, weight), own in zip(wide.named_parameters(), small.parameters(), strict=True):
        weight.data = widened(name, own.float(), weight.shape).to(own.dtype)
    pipeline.transformer = wide.eval().requires_grad_(False)

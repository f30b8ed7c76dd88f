"""The adapter for diffusers' `WanTransformer3DModel`."""

from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor

from foveate.models import hooks, processor
from foveate.ops.order import Grid

TRANSFORMER = WanTransformer3DModel
STOCK_PROCESSORS = (WanAttnProcessor,)
MASKS_TEXT = False
"""Whether `text_mask_of` can be false anywhere. Dense attention is faster with no mask."""

TIMESTEPS = 1000
"""The timestep of pure noise."""


def blocks(transformer: Any) -> list[Any]:
    return list(transformer.blocks)


def self_attentions(transformer: Any) -> dict[str, Any]:
    """The modules whose processors Foveate replaces, by name."""
    return {f"blocks.{index}": block.attn1 for index, block in enumerate(transformer.blocks)}


def grid_of(transformer: Any, latents: Tensor) -> Grid:
    (t, h, w), patch = latents.shape[2:], transformer.config.patch_size
    return t // patch[0], h // patch[1], w // patch[2]


def text_mask_of(given: dict[str, Any]) -> Tensor | None:
    """None, since Wan's self-attention sees no text."""
    return None


def check_divisible(transformer: Any) -> None:
    """Every Wan can be divided among ranks."""


def divide(transformer: Any, given: dict[str, Any], shard: hooks.Shard) -> list[Any]:
    """Hooks, and changes to `given`, that leave this rank its share of all that has tokens."""
    if given["timestep"].ndim == 2:  # Wan 2.2 can give each token its own
        given["timestep"] = shard(given["timestep"], 1)
    return [
        hooks.on_patches(transformer.patch_embedding, tuple(transformer.config.patch_size), shard),
        hooks.on_output(transformer.rope, lambda tables: tuple(shard(x, 1) for x in tables)),
    ]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    pairs = (even * cos - odd * sin).to(x.dtype), (even * sin + odd * cos).to(x.dtype)
    return torch.stack(pairs, -1).flatten(-2)


def project(attn: Any, hidden_states: Tensor, rotary_emb: Any) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as `[batch, tokens, heads, head_dim]`, normalised and rotated."""
    if attn.fused_projections:
        q, k, v = attn.to_qkv(hidden_states).chunk(3, -1)
    else:
        q, k, v = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
    q, k, v = (x.unflatten(2, (attn.heads, -1)) for x in (attn.norm_q(q), attn.norm_k(k), v))
    if rotary_emb is not None:
        q, k = _rotate(q, *rotary_emb), _rotate(k, *rotary_emb)
    return q, k, v


class Processor(processor.Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("Wan's self-attention takes no context and no mask")
        out = self.attend(*project(attn, hidden_states, rotary_emb))
        return attn.to_out[1](attn.to_out[0](out))

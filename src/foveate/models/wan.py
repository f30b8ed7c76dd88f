"""The adapter for diffusers' `WanTransformer3DModel`."""

from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import Tensor

from foveate.ops.order import Grid
from foveate.sparsity.plan import Plan, run

TRANSFORMER = WanTransformer3DModel
TIMESTEPS = 1000
"""The timestep of pure noise."""


def blocks(transformer: Any) -> list[Any]:
    return list(transformer.blocks)


def self_attentions(transformer: Any) -> dict[str, Any]:
    """The modules whose processors Foveate replaces, by name."""
    return {f"blocks.{index}": block.attn1 for index, block in enumerate(transformer.blocks)}


def check_replaceable(name: str, processor: Any) -> None:
    if type(processor) is not WanAttnProcessor:
        raise ValueError(
            f"{name} has the attention processor {type(processor).__name__}, whose work would be "
            "lost; Foveate replaces only WanAttnProcessor"
        )
    if processor._parallel_config is not None:
        raise ValueError("Foveate cannot be combined with diffusers' enable_parallelism")


def grid_of(transformer: Any, latents: Tensor) -> Grid:
    (t, h, w), patch = latents.shape[2:], transformer.config.patch_size
    return t // patch[0], h // patch[1], w // patch[2]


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


class Processor:
    """Wan's self-attention, by the plan that the handle sets before each forward pass."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.plan: Plan | None = None

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        if self.plan is None:
            raise RuntimeError("call the transformer itself, not its forward method or one block")
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("Wan's self-attention takes no context and no mask")
        out = run(self.plan, *project(attn, hidden_states, rotary_emb))
        return attn.to_out[1](attn.to_out[0](out.flatten(2)))


def compile_blocks(transformer: Any) -> None:
    """Compile one block's code, which all blocks share. A new shape compiles again."""
    # From PyTorch 2.10, this fusion leaves part of scale_shift_table's gradient unwritten.
    options: Any = {"triton.mix_order_reduction": False}
    for block in transformer.blocks:
        # The method and not the module, whose hooks FSDP needs to run uncompiled.
        block.forward = torch.compile(block.forward, fullgraph=True, dynamic=False, options=options)

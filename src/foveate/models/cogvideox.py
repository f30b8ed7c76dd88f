"""The adapter for diffusers' `CogVideoXTransformer3DModel`: text and then video, jointly."""

from typing import Any

import torch
from diffusers import CogVideoXTransformer3DModel
from diffusers.models.attention_processor import (
    CogVideoXAttnProcessor2_0,
    FusedCogVideoXAttnProcessor2_0,
)
from diffusers.models.embeddings import apply_rotary_emb
from torch import Tensor

from foveate.models import hooks, processor
from foveate.ops.order import Grid

TRANSFORMER = CogVideoXTransformer3DModel
STOCK_PROCESSORS = CogVideoXAttnProcessor2_0, FusedCogVideoXAttnProcessor2_0
TIMESTEPS = 1000
MASKS_TEXT = False


def blocks(transformer: Any) -> list[Any]:
    return list(transformer.transformer_blocks)


def self_attentions(transformer: Any) -> dict[str, Any]:
    return {f"transformer_blocks.{i}": block.attn1 for i, block in enumerate(blocks(transformer))}


def grid_of(transformer: Any, latents: Tensor) -> Grid:
    (_, t, _, h, w), config = latents.shape, transformer.config
    return t // (config.patch_size_t or 1), h // config.patch_size, w // config.patch_size


def text_mask_of(given: dict[str, Any]) -> Tensor | None:
    """Its padding is attended like any other text."""
    text = given["encoder_hidden_states"]
    return torch.ones(text.shape[:2], dtype=torch.bool, device=text.device)


def check_divisible(transformer: Any) -> None:
    """Every CogVideoX can be divided among ranks."""


def divide(transformer: Any, given: dict[str, Any], shard: hooks.Shard) -> list[Any]:
    if given.get("image_rotary_emb") is not None:
        given["image_rotary_emb"] = tuple(shard(table, 0) for table in given["image_rotary_emb"])
    text = given["encoder_hidden_states"].shape[1]

    def own(x: Tensor) -> Tensor:
        return torch.cat([x[:, :text], shard(x[:, text:], 1)], 1)

    return [hooks.on_output(transformer.patch_embed, own)]


class Processor(processor.Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        if attention_mask is not None:
            raise ValueError("CogVideoX's attention takes no mask")
        # The text goes last, as in every family. Attention does not mind.
        x, video = torch.cat([hidden_states, encoder_hidden_states], 1), hidden_states.shape[1]
        if isinstance(self.displaced, FusedCogVideoXAttnProcessor2_0):
            projected = attn.to_qkv(x).chunk(3, -1)
        else:
            projected = attn.to_q(x), attn.to_k(x), attn.to_v(x)
        q, k, v = (part.unflatten(2, (attn.heads, -1)) for part in projected)

        def placed(y: Tensor, norm: Any) -> Tensor:
            y = y if norm is None else norm(y)
            if image_rotary_emb is None:
                return y
            rotated = apply_rotary_emb(y[:, :video], image_rotary_emb, sequence_dim=1)
            return torch.cat([rotated, y[:, video:]], 1)

        out = self.attend(placed(q, attn.norm_q), placed(k, attn.norm_k), v)
        out = attn.to_out[1](attn.to_out[0](out))
        return out[:, :video], out[:, video:]

"""The adapter for diffusers' `HunyuanVideoTransformer3DModel`: video and then text, jointly."""

from typing import Any

import torch
from diffusers import HunyuanVideoTransformer3DModel
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_hunyuan_video import HunyuanVideoAttnProcessor2_0
from torch import Tensor

from foveate.models import hooks, processor
from foveate.ops.order import Grid

TRANSFORMER = HunyuanVideoTransformer3DModel
STOCK_PROCESSORS = (HunyuanVideoAttnProcessor2_0,)
MASKS_TEXT = True
TIMESTEPS = 1000


def blocks(transformer: Any) -> list[Any]:
    return [*transformer.transformer_blocks, *transformer.single_transformer_blocks]


def self_attentions(transformer: Any) -> dict[str, Any]:
    """The token refiner sees only text, and is left alone."""
    return {
        f"{stack}.{index}": block.attn
        for stack in ("transformer_blocks", "single_transformer_blocks")
        for index, block in enumerate(getattr(transformer, stack))
    }


def grid_of(transformer: Any, latents: Tensor) -> Grid:
    (t, h, w), config = latents.shape[2:], transformer.config
    return t // config.patch_size_t, h // config.patch_size, w // config.patch_size


def text_mask_of(given: dict[str, Any]) -> Tensor | None:
    """The model counts each prompt's real tokens, and takes them to come first."""
    lengths = given["encoder_attention_mask"].sum(1, keepdim=True, dtype=torch.int64)
    text = given["encoder_hidden_states"]
    return (torch.arange(text.shape[1], device=lengths.device) < lengths).expand(text.shape[:2])


def check_divisible(transformer: Any) -> None:
    if transformer.config.image_condition_type == "token_replace":
        raise ValueError("group does not support HunyuanVideo's token_replace conditioning")


def divide(transformer: Any, given: dict[str, Any], shard: hooks.Shard) -> list[Any]:
    frames, side = transformer.config.patch_size_t, transformer.config.patch_size
    return [
        hooks.on_patches(transformer.x_embedder, (frames, side, side), shard),
        hooks.on_output(transformer.rope, lambda tables: tuple(shard(x, 0) for x in tables)),
    ]


def _heads(attn: Any, x: Tensor, layers: tuple[Any, ...], norms: tuple[Any, ...]) -> list[Tensor]:
    projected = [layer(x).unflatten(2, (attn.heads, -1)) for layer in layers]
    pairs = zip(projected, (*norms, None), strict=True)
    return [part if norm is None else norm(part) for part, norm in pairs]


class Processor(processor.Processor):
    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        own = (attn.to_q, attn.to_k, attn.to_v), (attn.norm_q, attn.norm_k)
        for_text = own  # a single-stream block has one set of weights
        if attn.add_q_proj is not None:
            layers = attn.add_q_proj, attn.add_k_proj, attn.add_v_proj
            for_text = layers, (attn.norm_added_q, attn.norm_added_k)
        video, text = (
            _heads(attn, hidden_states, *own),
            _heads(attn, encoder_hidden_states, *for_text),
        )
        video[:2] = (apply_rotary_emb(x, image_rotary_emb, sequence_dim=1) for x in video[:2])
        q, k, v = (torch.cat(pair, 1) for pair in zip(video, text, strict=True))
        out = self.attend(q, k, v, attention_mask[:, 0, 0]).to(q.dtype)
        on_video, on_text = out.split([hidden_states.shape[1], encoder_hidden_states.shape[1]], 1)
        if attn.to_out is not None:
            on_video = attn.to_out[1](attn.to_out[0](on_video))
        return on_video, on_text if attn.to_add_out is None else attn.to_add_out(on_text)

"""What Foveate needs to know of each diffusers model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import diffusers
import torch
from diffusers import ModelMixin
from diffusers.models.attention import AttentionModuleMixin
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from foveate.integrations.hooks import Shard, on_output, on_patches
from foveate.ops.order import Grid

Arguments = dict[str, Any]
"""Those of a call of a model, by name."""

TIMESTEPS = 1000
"""The timestep of pure noise."""


@dataclass(frozen=True)
class ModelSpec:
    """One class of transformer.

    Attributes:
        stacks: the lists of its blocks, each of which has its self-attention at `attention`.
        processors: the stock classes of those attentions' processors.
        grid: the video's size in tokens, for these latents.
        divide: leaves this rank its share of all that has tokens, by hooks and by changing the
            arguments.
        joint: the text joins the video in self-attention: before it if `text_first`, else after.
        indivisible: why this model cannot be divided among ranks, if so.
    """

    name: str
    stacks: tuple[str, ...]
    attention: str
    processors: tuple[str, ...]
    grid: Callable[[ModelMixin, Tensor], Grid]
    divide: Callable[[ModelMixin, Arguments, Shard], list[RemovableHandle]]
    joint: bool = False
    text_first: bool = False
    indivisible: Callable[[ModelMixin], str | None] = lambda _: None

    @property
    def model_class(self) -> type[ModelMixin]:
        return getattr(diffusers, self.name)

    def blocks(self, model: nn.Module) -> dict[str, nn.Module]:
        return {
            f"{stack}.{index}": block
            for stack in self.stacks
            for index, block in enumerate(getattr(model, stack))
        }

    def self_attentions(self, model: nn.Module) -> dict[str, AttentionModuleMixin]:
        """By their blocks' names, in the order that they run."""
        return {name: getattr(block, self.attention) for name, block in self.blocks(model).items()}


def _patched(sides: tuple[int, ...], patch: tuple[int, ...]) -> Grid:
    return sides[0] // patch[0], sides[1] // patch[1], sides[2] // patch[2]


def _square_patch(model: ModelMixin) -> tuple[int, int, int]:
    return model.config.patch_size_t or 1, model.config.patch_size, model.config.patch_size


def _divide_wan(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    if given["timestep"].ndim == 2:  # Wan 2.2 can give each token its own
        given["timestep"] = shard(given["timestep"], 1)

    def own(tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(shard(x, 1) for x in tables)

    patch = tuple(model.config.patch_size)
    return [on_patches(model.patch_embedding, patch, shard), on_output(model.rope, own)]


def _divide_hunyuan(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    def own(tables: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(shard(x, 0) for x in tables)

    return [on_patches(model.x_embedder, _square_patch(model), shard), on_output(model.rope, own)]


def _divide_cogvideox(model: ModelMixin, given: Arguments, shard: Shard) -> list[RemovableHandle]:
    if given.get("image_rotary_emb") is not None:
        given["image_rotary_emb"] = tuple(shard(table, 0) for table in given["image_rotary_emb"])
    text = given["encoder_hidden_states"].shape[1]

    def own(x: Tensor) -> Tensor:
        return torch.cat([x[:, :text], shard(x[:, text:], 1)], 1)

    return [on_output(model.patch_embed, own)]


WAN = ModelSpec(
    "WanTransformer3DModel",
    ("blocks",),
    "attn1",
    ("WanAttnProcessor",),
    lambda model, latents: _patched(latents.shape[2:], model.config.patch_size),
    _divide_wan,
)

HUNYUAN = ModelSpec(
    "HunyuanVideoTransformer3DModel",
    ("transformer_blocks", "single_transformer_blocks"),
    "attn",
    ("HunyuanVideoAttnProcessor2_0",),
    lambda model, latents: _patched(latents.shape[2:], _square_patch(model)),
    _divide_hunyuan,
    joint=True,
    indivisible=lambda model: (
        "HunyuanVideo's token_replace conditioning"
        if model.config.image_condition_type == "token_replace"
        else None
    ),
)

COGVIDEOX = ModelSpec(
    "CogVideoXTransformer3DModel",
    ("transformer_blocks",),
    "attn1",
    ("CogVideoXAttnProcessor2_0", "FusedCogVideoXAttnProcessor2_0"),
    lambda model, latents: _patched(latents[:, :, 0].shape[1:], _square_patch(model)),
    _divide_cogvideox,
    joint=True,
    text_first=True,
)

SPECS = WAN, HUNYUAN, COGVIDEOX

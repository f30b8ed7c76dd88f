"""Writes a LoRA for ComfyUI, whose models name and fuse their layers as the original code does."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from foveate.pipelines.loras import Factors, factors_by_layer


class Naming(NamedTuple):
    """How one of ComfyUI's models differs from diffusers'.

    Attributes:
        renamed: parts of diffusers' names and their replacements, which are made in this order.
        fused: ComfyUI's layers that have the outputs of several layers, one after the other.
        swapped: ComfyUI's layers whose two halves of outputs are in the other order.
    """

    renamed: Mapping[str, str]
    fused: Mapping[str, tuple[str, ...]] = {}
    swapped: tuple[str, ...] = ()

    def name_of(self, name: str) -> str:
        for theirs, own in self.renamed.items():
            name = name.replace(theirs, own)
        return name


_QKV = "attn.to_q", "attn.to_k", "attn.to_v"

WAN_NAMING = Naming(
    {
        "attn1.": "self_attn.",
        "attn2.": "cross_attn.",
        ".to_out.0": ".o",
        ".to_": ".",
        "add_k_proj": "k_img",
        "add_v_proj": "v_img",
        "ffn.net.0.proj": "ffn.0",
        "ffn.net.2": "ffn.2",
    }
)
NAMINGS = {
    "WanTransformer3DModel": WAN_NAMING,
    "WanVACETransformer3DModel": WAN_NAMING,
    "LTX2VideoTransformer3DModel": Naming({}),
    "MiniMaxH3Transformer3DModel": Naming(
        {
            "token_refiner.refiner_blocks": "token_refiner.blocks",
            "transformer_blocks": "blocks",
            "to_out.0": "out_proj",
            "ff.net.0.proj": "mlp.fc1",
            "ff.net.2": "mlp.fc2",
        },
        fused={"attn.qkv_proj": _QKV},
        swapped=("mlp.fc1",),
    ),
    "HunyuanVideo15Transformer3DModel": Naming(
        {
            "transformer_blocks": "double_blocks",
            "attn.to_out.0": "img_attn_proj",
            "attn.to_add_out": "txt_attn_proj",
            "ff.net.0.proj": "img_mlp.fc1",
            "ff.net.2": "img_mlp.fc2",
            "ff_context.net.0.proj": "txt_mlp.fc1",
            "ff_context.net.2": "txt_mlp.fc2",
        },
        fused={
            "img_attn_qkv": _QKV,
            "txt_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
        },
    ),
}
"""By the class in diffusers."""

# The namings cover the attention and feed-forward layers of the main blocks.
_COVERED = re.compile(
    r"(transformer_|vace_|token_refiner\.refiner_)?blocks\.\d+\.\w*(attn\d?|ffn?|ff_context)\..*"
)


def uncovered_layers(weights: Mapping[str, Tensor]) -> list[str]:
    """The layers of a LoRA whose names in ComfyUI are not known."""
    return [layer for layer in factors_by_layer(weights) if not _COVERED.fullmatch(layer)]


def save(naming: Naming, weights: Mapping[str, Tensor], scale: float, file: Path) -> None:
    """`weights` have peft's names, such as `LAYER.lora_A.weight`. `scale` is alpha over rank."""
    layers = {naming.name_of(name): each for name, each in factors_by_layer(weights).items()}
    for whole, parts in naming.fused.items():
        blocks = {n.removesuffix(part) for n in layers for part in parts if n.endswith(f".{part}")}
        for block in blocks:
            layers[block + whole] = _fused([layers.pop(block + part, None) for part in parts])
    tensors = {}
    for name, (down, up) in layers.items():
        if name.endswith(naming.swapped):
            up = up.roll(len(up) // 2, 0)
        tensors[f"diffusion_model.{name}.lora_A.weight"] = down.contiguous()
        tensors[f"diffusion_model.{name}.lora_B.weight"] = up.contiguous()
        tensors[f"diffusion_model.{name}.alpha"] = torch.tensor(scale * len(down))
    save_file(tensors, file)


def _fused(parts: list[Factors | None]) -> Factors:
    """One LoRA, of the summed rank, for layers of equal size. A layer may have no LoRA."""
    down, up = next(each for each in parts if each is not None)
    downs, ups = zip(*(each or (down[:0], up[:, :0]) for each in parts), strict=True)
    return Factors(torch.cat(downs), torch.block_diag(*ups))

"""Loading, making and saving a transformer's weights and its LoRAs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveate.integrations.models import WAN
from foveate.pipelines.spec import PipelineSpec


def load_transformer(spec: PipelineSpec, name: str, folder: str, dtype: torch.dtype) -> Any:
    model, found = spec.MODEL.model_class.from_pretrained(
        name, subfolder=folder, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if model.config.get("pos_embed_seq_len"):
        raise ValueError(f"{name} needs a last frame too, which the commands cannot give it yet")
    if found["missing_keys"]:
        raise ValueError(f"the transformer of {name} lacks {sorted(found['missing_keys'])[0]}")
    return model


def new_transformer(config: dict[str, int], place: Callable[[nn.Module], nn.Module]) -> Any:
    """A Wan whose blocks go to `place` one by one, so that the whole is never in one memory."""
    single = {**config, "num_layers": 1}
    model = WAN.model_class(**single)
    place(model.blocks[0])
    while len(model.blocks) < config["num_layers"]:
        model.blocks.append(place(WAN.model_class(**single).blocks[0]))
    model.register_to_config(num_layers=config["num_layers"])
    return model


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile one block's code, which all blocks of its kind share. A new shape compiles again."""
    # From PyTorch 2.10, this fusion leaves part of scale_shift_table's gradient unwritten.
    options: Any = {"triton.mix_order_reduction": False}
    for block in blocks:
        # The method and not the module, whose hooks FSDP needs to run uncompiled.
        compiled = torch.compile(block.forward, fullgraph=True, dynamic=False, options=options)
        vars(block)["forward"] = compiled


def save_transformer(
    spec: PipelineSpec, model: Any, weights: dict[str, Tensor], folder: Path
) -> None:
    """`weights` are whole, and `model` may be sharded."""
    with torch.device("meta"):
        plain = spec.MODEL.model_class.from_config(model.config)
    buffers = {name: x.cpu() for name, x in model.named_buffers() if name in plain.state_dict()}
    plain.load_state_dict(buffers | weights, assign=True)
    plain.save_pretrained(folder)

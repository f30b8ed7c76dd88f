"""Loading, making and saving a transformer's weights and its LoRAs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from foveate.integrations.models import WAN
from foveate.pipelines.spec import SLOTS, PipelineSpec


def load_transformer(spec: PipelineSpec, name: str, folder: str, dtype: torch.dtype) -> Any:
    model, found = spec.MODEL.model_class.from_pretrained(
        name, subfolder=folder, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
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


def save_lora(spec: PipelineSpec, model: Any, weights: dict[str, Tensor], file: Path) -> None:
    from peft import get_peft_model_state_dict

    spec.pipeline_class.save_lora_weights(
        file.parent,
        get_peft_model_state_dict(model, weights, save_embedding_layers=False),
        weight_name=file.name,
        transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
    )


def load_lora(pipeline: Any, path: Path, name: str, transformer: int) -> None:
    """Add the LoRA in a file or a folder to those that are active in one of the transformers."""
    if path.is_file() and path.suffix != ".safetensors":
        raise ValueError(f"the LoRA {path} is not a .safetensors file; a pickle could run code")
    folder, file = (path, None) if path.is_dir() else (path.parent, path.name)
    slot, options = SLOTS[transformer - 1], {"weight_name": file, "use_safetensors": True}
    if getattr(pipeline, slot, None) is None:
        raise ValueError(f"{path} is a LoRA for a second transformer, and this model has one")
    options |= {"load_into_transformer_2": True} if transformer == 2 else {}
    try:
        if path.is_file():
            safe_open(path, "pt")
        pipeline.load_lora_weights(folder, name, **options)
    except SafetensorError as error:
        raise ValueError(f"the LoRA {path} is damaged: {error}") from None
    except (RuntimeError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is not a LoRA for this model: {str(error)[:200]}") from None
    if name not in (loaded := list(getattr(getattr(pipeline, slot), "peft_config", ()))):
        raise ValueError(f"{path} has no LoRA for the transformer")
    getattr(pipeline, slot).set_adapters(loaded)

"""Loading, making and saving a transformer's weights."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from diffusers import GGUFQuantizationConfig
from torch import Tensor, nn

from foveate.integrations.models import WAN
from foveate.pipelines.damage import naming_damage


def from_file(kind: Any, path: Path, place: tuple[str, str], dtype: torch.dtype) -> Any:
    """The transformer in a single file, with the configuration that lies at `place`."""
    if not hasattr(kind, "from_single_file"):
        raise ValueError(f"diffusers cannot load a {kind.__name__} from a single file")
    options = {"config": place[0], "subfolder": place[1], "torch_dtype": dtype}
    if path.suffix == ".gguf":
        options["quantization_config"] = GGUFQuantizationConfig(compute_dtype=dtype)
    with naming_damage(path):
        model = kind.from_single_file(str(path), **options)
    if absent := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"{path} is not this model's transformer: it lacks {absent[0]}")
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


def save_transformer(kind: Any, model: Any, weights: dict[str, Tensor], folder: Path) -> None:
    """`weights` are whole, and `model` may be sharded."""
    with torch.device("meta"):
        plain = kind.from_config(model.config)
    buffers = {name: x.cpu() for name, x in model.named_buffers() if name in plain.state_dict()}
    plain.load_state_dict(buffers | weights, assign=True)
    plain.save_pretrained(folder)

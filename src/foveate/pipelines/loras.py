"""Loading LoRAs as people share them, and writing those that are trained here."""

import copy
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from foveate.pipelines.spec import SLOTS, PipelineSpec

EXPERTS = {"high": (1,), "low": (2,), "both": (1, 2)}
"""The transformers of Wan 2.2, by the noise that they work at."""

_WAN_NAMES = {
    "attn1.": "self_attn.",
    "attn2.": "cross_attn.",
    ".to_out.0": ".o",
    ".to_": ".",
    "add_k_proj": "k_img",
    "add_v_proj": "v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
}


class Lora(NamedTuple):
    """A file or a folder. `transformers` is empty if nothing says which it is for."""

    path: Path
    strength: float = 1.0
    transformers: tuple[int, ...] = ()

    @classmethod
    def parse(cls, given: str | Path) -> "Lora":
        """From `PATH[:STRENGTH][:high|low|both]`."""
        found = re.fullmatch(
            r"(.+?)(?::(-?[\d.]*\d))?(?::(high|low|both))?", str(given), re.I | re.S
        )
        if Path(given).exists():
            return cls(Path(given))
        if found is None or not Path(found[1]).exists():
            raise FileNotFoundError(f"the LoRA {given} does not exist")
        return cls(Path(found[1]), float(found[2] or 1), EXPERTS.get((found[3] or "").lower(), ()))

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def named_expert(self) -> tuple[int, ...]:
        """The transformer that its name says, as in `style_high_noise` or `StyleLowNoise`."""
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", self.path.name)}
        named = [x for name, x in EXPERTS.items() if words & {name, f"{name}noise"}]
        if len(named) != 1:
            raise ValueError(
                f"this model has two transformers; say which {self.path} is for by adding :high "
                "(the first), :low or :both"
            )
        return named[0]


def _source(path: Path) -> tuple[Any, dict[str, Any]]:
    """What diffusers' loader takes for a file or a folder, and its options."""
    if path.is_dir():
        return path, {}
    if path.suffix != ".safetensors":
        raise ValueError(f"the LoRA {path} is not a .safetensors file; a pickle could run code")
    keys = safe_open(path, "pt").keys()
    if not (keys and all(re.fullmatch(r"blocks\..*\.default\.weight", key) for key in keys)):
        return path.parent, {"weight_name": path.name}
    # DiffSynth's has Wan's own names, with no prefix and with peft's name for an adapter.
    stored = load_file(path).items()
    return {"diffusion_model." + key.replace(".default.", "."): x for key, x in stored}, {}


def load(pipeline: Any, lora: Lora, name: str) -> None:
    """Add a LoRA to those that are active, in each of its transformers."""
    if not hasattr(pipeline, "load_lora_weights"):
        raise ValueError(f"diffusers has no loader of LoRAs for a {type(pipeline).__name__}")
    for number in lora.transformers:
        if (model := getattr(pipeline, SLOTS[number - 1], None)) is None:
            raise ValueError(
                f"{lora.path} is a LoRA for a second transformer, and this model has one"
            )
        (source, options), own = _source(lora.path), f"{name}_{number}"
        try:
            given = pipeline.lora_state_dict(copy.copy(source), use_safetensors=True, **options)
            options |= {"load_into_transformer_2": True} if number == 2 else {}
            pipeline.load_lora_weights(source, own, use_safetensors=True, **options)
        except (RuntimeError, KeyError, ValueError) as error:
            raise ValueError(
                f"{lora.path} is not a LoRA for this model: {str(error)[:200]}"
            ) from None
        if own not in getattr(model, "peft_config", ()):
            raise ValueError(f"{lora.path} has no LoRA for the transformer")
        layers = {f"transformer.{path}" for path, _ in model.named_modules()}
        wanted = (key.partition(".lora_A")[0] for key in given if ".lora_A" in key)
        if absent := [
            key for key in wanted if key.startswith("transformer.") and key not in layers
        ]:
            raise ValueError(f"{lora.path} is for a larger model: this one has no {absent[0]}")
        model.set_adapters([own], [lora.strength])
        for layer in model.modules():  # without touching the others' strengths
            if hasattr(layer, "merged_adapters"):
                layer.set_adapter(list(model.peft_config), inference_mode=True)


def save(spec: PipelineSpec, model: Any, weights: dict[str, Tensor], file: Path) -> None:
    from peft import get_peft_model_state_dict

    spec.pipeline_class.save_lora_weights(
        file.parent,
        get_peft_model_state_dict(model, weights, save_embedding_layers=False),
        weight_name=file.name,
        transformer_lora_adapter_metadata=model.peft_config["default"].to_dict(),
    )


def wan_layer_name(name: str) -> str:
    """Wan's own name for what has this one in a block of diffusers' Wan."""
    for theirs, own in _WAN_NAMES.items():
        name = name.replace(theirs, own)
    return name


def save_for_comfyui(weights: dict[str, Tensor], alpha: float, file: Path) -> None:
    """A Wan's LoRA under Wan's own names. `weights` are named as the model's parameters are."""
    tensors = {}
    for key, x in weights.items():
        layer, _, side = key.removesuffix(".default.weight").rpartition(".")
        layer = wan_layer_name(layer)
        tensors[f"diffusion_model.{layer}.{side}.weight"] = x.contiguous()
        tensors[f"diffusion_model.{layer}.alpha"] = torch.tensor(float(alpha))
    save_file(tensors, file)

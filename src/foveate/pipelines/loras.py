"""Loading LoRAs as people share them, and writing those that are trained here."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from diffusers.loaders import WanLoraLoaderMixin
from diffusers.loaders.lora_base import LORA_ADAPTER_METADATA_KEY, LORA_WEIGHT_NAME_SAFE
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from foveate.pipelines.spec import SLOTS

EXPERTS = {"high": (1,), "low": (2,), "both": (1, 2)}
"""The transformers of Wan 2.2, by the noise that they work at."""


class Lora(NamedTuple):
    """A LoRA's file or folder. `transformers` is empty if nothing says which it is for."""

    path: Path
    strength: float = 1.0
    transformers: tuple[int, ...] = ()

    @classmethod
    def parse(cls, given: str | Path) -> "Lora":
        """Parse `PATH[:STRENGTH][:high|low|both]`."""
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
    for number in lora.transformers:
        if (model := getattr(pipeline, SLOTS[number - 1], None)) is None:
            raise ValueError(
                f"{lora.path} is a LoRA for a second transformer, and this model has one"
            )
        if not hasattr(model, "load_lora_adapter"):
            raise ValueError(f"diffusers has no loader of LoRAs for a {type(model).__name__}")
        own = f"{name}_{number}"
        try:
            keys = _load_into(pipeline, number, lora.path, own)
        except (RuntimeError, KeyError, ValueError) as error:
            raise ValueError(
                f"{lora.path} is not a LoRA for this model: {str(error)[:200]}"
            ) from None
        if own not in getattr(model, "peft_config", ()):
            raise ValueError(f"{lora.path} has no LoRA for the transformer")
        layers = {f"transformer.{path}" for path, _ in model.named_modules()}
        wanted = (key.partition(".lora_A")[0] for key in keys if ".lora_A" in key)
        if absent := [
            key for key in wanted if key.startswith("transformer.") and key not in layers
        ]:
            raise ValueError(f"{lora.path} is for a larger model: this one has no {absent[0]}")
        model.set_adapters([own], [lora.strength])
        for layer in model.modules():  # without touching the others' strengths
            if hasattr(layer, "merged_adapters"):
                layer.set_adapter(list(model.peft_config), inference_mode=True)


def _load_into(pipeline: Any, transformer: int, path: Path, adapter: str) -> list[str]:
    """Returns the LoRA's keys, under diffusers' names."""
    source, options = _source(path)
    options |= {"use_safetensors": True}
    if hasattr(pipeline, "load_lora_weights"):
        keys = list(pipeline.lora_state_dict(copy.copy(source), **options))
        options |= {"load_into_transformer_2": True} if transformer == 2 else {}
        pipeline.load_lora_weights(source, adapter, **options)
        return keys
    # HunyuanVideo 1.5's pipeline has no loader. The model's own takes only diffusers' key names.
    file = path / LORA_WEIGHT_NAME_SAFE if path.is_dir() else path
    model = getattr(pipeline, SLOTS[transformer - 1])
    model.load_lora_adapter(file.parent, adapter_name=adapter, weight_name=file.name)
    return list(safe_open(file, "pt").keys())


class Factors(NamedTuple):
    """The two matrices of one layer's LoRA. It adds a multiple of `up @ down` to the weight."""

    down: Tensor
    up: Tensor


def factors_by_layer(weights: Mapping[str, Tensor]) -> dict[str, Factors]:
    """`weights` have peft's names, such as `LAYER.lora_A.weight`."""
    layers = (key.removesuffix(".lora_A.weight") for key in weights if ".lora_A." in key)
    return {
        name: Factors(weights[f"{name}.lora_A.weight"], weights[f"{name}.lora_B.weight"])
        for name in layers
    }


def save(weights: dict[str, Tensor], config: Any, file: Path) -> None:
    """A transformer's LoRA, with peft's `config`. Every pipeline has this format."""
    WanLoraLoaderMixin.save_lora_weights(
        file.parent,
        weights,
        weight_name=file.name,
        transformer_lora_adapter_metadata=config.to_dict(),
    )


def weight_changes(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Read a file that `save` wrote. Yields each layer's path, and what is added to its weight."""
    settings = json.loads(safe_open(file, "pt").metadata()[LORA_ADAPTER_METADATA_KEY])
    scale = settings["transformer.lora_alpha"] / settings["transformer.r"]
    for layer, (down, up) in factors_by_layer(load_file(file)).items():
        yield layer.removeprefix("transformer."), scale * up.float() @ down.float()

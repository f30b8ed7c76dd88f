"""Adds the LoRA that a job trains to a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from foveate.data.runs import Lora
from foveate.integrations.spec import ModelSpec, self_attentions
from foveate.train.step import trainable

ADAPTER = "default"
"""peft's name for it, which is part of each weight's name in a checkpoint."""

_FEED_FORWARD = "ff", "ffn", "feed_forward"


def check_takes_lora(kind: type) -> None:
    if not hasattr(kind, "load_lora_adapter"):
        raise ValueError(
            f"diffusers cannot load a LoRA into a {kind.__name__}; train all of its weights with "
            "`foveate train --tune full`"
        )


def check_other_loras(model: nn.Module) -> None:
    """Raise unless a new LoRA can learn beside those that the model has."""
    layers = (layer for layer in model.modules() if hasattr(layer, "merged_adapters"))
    if any(layer.merged or layer.disable_adapters for layer in layers):
        raise ValueError(
            "the pipeline has a LoRA that is fused or disabled, so peft cannot train another one. "
            "Call unload_lora_weights() first; a fused LoRA then stays in the weights"
        )


def _video_layers(model: nn.Module, spec: ModelSpec) -> list[str]:
    """The linear layers of each self-attention of the video, and of the feed-forward beside it."""
    attentions = set(self_attentions(model, spec).values())
    owners = [name for name, module in model.named_modules() if module in attentions]
    owners += [f"{name.rpartition('.')[0]}.{ff}" for name in owners for ff in _FEED_FORWARD]
    prefixes = tuple(f"{name}." for name in owners)
    return [
        name.removesuffix(".base_layer")  # where another LoRA has wrapped it
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(prefixes) and ".lora_" not in name
    ]


def add_lora(model: Any, spec: ModelSpec, lora: Lora, name: str = ADAPTER) -> None:
    """A new LoRA in float32, which becomes the only one that is active and that learns."""
    from peft import LoraConfig

    paths = [f".{path}" for path, _ in model.named_modules()]
    for target in lora.targets or ():
        if not any(path.endswith(f".{target}") for path in paths):
            raise ValueError(f"lora.targets names {target}, which the model does not have")
    alpha: Any = lora.alpha or lora.rank
    targets = list(lora.targets or _video_layers(model, spec))
    model.add_adapter(LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=targets), name)
    for weight in trainable(model).values():
        weight.data = weight.data.float()


@contextmanager
def temporary_lora(model: Any, spec: ModelSpec, lora: Lora, name: str) -> Iterator[None]:
    """A new LoRA on top of those that the model has. Afterwards the model is as it was."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    def wrapped() -> dict[str, BaseTunerLayer]:
        return {path: x for path, x in model.named_modules() if isinstance(x, BaseTunerLayer)}

    active = {layer: list(layer.active_adapters) for layer in wrapped().values()}
    learns = {weight: weight.requires_grad for weight in model.parameters()}
    try:
        add_lora(model.requires_grad_(False), spec, lora, name)
        for layer, names in active.items():
            layer.set_adapter([*names, name])
        for weight in learns:
            weight.requires_grad_(False)
        yield
    finally:
        if name in getattr(model, "peft_config", ()):
            model.delete_adapters(name)
        for path, layer in wrapped().items():
            if layer in active:
                layer.set_adapter(active[layer])
            else:
                model.set_submodule(path, layer.get_base_layer())
        for weight, learnt in learns.items():
            weight.requires_grad_(learnt)

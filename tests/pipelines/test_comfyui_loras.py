"""A LoRA for ComfyUI, read back by diffusers' own converters of the original names."""

import diffusers.loaders as loaders
import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

from foveate.data.runs import Lora
from foveate.integrations.apply import known_model_of
from foveate.pipelines import comfyui_loras
from foveate.train.adapters import add_lora
from tests import zoo

LOADERS = {
    "Wan": loaders.WanLoraLoaderMixin,
    "LTX2Video": loaders.LTX2LoraLoaderMixin,
    "MiniMaxH3": loaders.MiniMaxH3LoraLoaderMixin,
    "HunyuanVideo15": loaders.HunyuanVideoLoraLoaderMixin,
}


def random_lora(model, targets=None):
    add_lora(model, known_model_of(model), Lora(rank=2, targets=targets))
    return {key: torch.randn_like(x) for key, x in get_peft_model_state_dict(model).items()}


def changes(weights, prefix=""):
    """What each layer's weight gains, at a scale of 1, where that is not zero."""
    layers = (key.removesuffix(".lora_A.weight") for key in weights if ".lora_A." in key)
    found = {n: weights[f"{n}.lora_B.weight"] @ weights[f"{n}.lora_A.weight"] for n in layers}
    return {name.removeprefix(prefix): x for name, x in found.items() if x.any()}


@pytest.mark.parametrize("targets", [None, ("to_q", "to_v")])
@pytest.mark.parametrize("name", LOADERS)
def test_it_changes_each_layer_as_the_trained_one_does(name, targets, tmp_path):
    weights = random_lora(model := zoo.build(name)[0], targets)
    if name == "HunyuanVideo15" and targets:
        refiner = comfyui_loras.uncovered_layers(weights)
        assert refiner and all("token_refiner" in layer for layer in refiner)
        weights = {key: x for key, x in weights.items() if "token_refiner" not in key}
    assert not comfyui_loras.uncovered_layers(weights)
    naming, file = comfyui_loras.NAMINGS[type(model).__name__], tmp_path / "lora.safetensors"
    comfyui_loras.save(naming, weights, 1.0, file)
    stored = {key: x for key, x in load_file(file).items() if not key.endswith(".alpha")}
    got = LOADERS[name].lora_state_dict(stored)
    torch.testing.assert_close(changes(got, "transformer."), changes(weights))

"""The LoRAs that training writes, in ComfyUI's own loader and models."""

import pytest
import torch

from foveate.pipelines import comfyui_loras
from tests import oracle, zoo
from tests.comfyui.models import build
from tests.pipelines.test_comfyui_loras import changes, random_lora

# For each of ComfyUI's tiny models: diffusers' of the same sizes.
_SIZES = {"num_attention_heads": 2, "attention_head_dim": 24}
TWINS = {
    "wan": ("Wan", _SIZES | {"ffn_dim": 32}),
    "ltx2": ("LTX2Video", {}),
    "hunyuan 1.5": ("HunyuanVideo15", _SIZES | {"rope_axes_dim": (8, 8, 8)}),
    "h3": (
        "MiniMaxH3",
        {"hidden_size": 64, "ffn_dim": 64, "num_attention_heads": 1, "attention_head_dim": 128},
    ),
}


@oracle.cpu_sampling
@pytest.mark.parametrize("name", TWINS)
def test_every_layer_of_it_changes_the_model_by_its_scale(name, tmp_path):
    import comfy.sd
    from comfy.utils import load_torch_file

    twin = zoo.build(TWINS[name][0], **TWINS[name][1])[0]
    weights, file = random_lora(twin), tmp_path / "lora.safetensors"
    comfyui_loras.save(comfyui_loras.NAMINGS[type(twin).__name__], weights, 0.5, file)
    network = (model := build(name)).model.diffusion_model
    before = {key: x.clone() for key, x in network.state_dict().items()}
    comfy.sd.load_lora_for_models(model, None, load_torch_file(str(file)), 1.0, 0)[0].patch_model()
    got = [x - before[key] for key, x in network.state_dict().items() if (x != before[key]).any()]
    # Fusing and swapping reorder the values, which the test beside diffusers' converters checks.
    got, want = (
        torch.cat([x.flatten() for x in each]) for each in (got, changes(weights).values())
    )
    torch.testing.assert_close(got.sort().values, 0.5 * want.sort().values)

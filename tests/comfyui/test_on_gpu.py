"""The node with the real kernels and costs, in ComfyUI's own precision."""

import pytest
import torch

from tests.comfyui import models
from tests.comfyui.models import all_keys, build, error, faster, last_request, sample
from tests.comfyui.test_beside import compiled, quantised

pytestmark = pytest.mark.gpu

_FLUX = {"hidden_size": 1024, "num_heads": 8, "axes_dim": [16, 56, 56]}
_LTX = {"num_attention_heads": 8, "attention_head_dim": 128, "cross_attention_dim": 1024}
# By name: what makes its heads as large as real ones, and latents of 30,000 tokens or so.
LARGE = {
    "wan": ({"dim": 1024, "num_heads": 8}, [(1, 16, 20, 60, 104)]),
    "hunyuan 1.5": (_FLUX, [(1, 32, 20, 30, 52)]),
    "ltx2": (_LTX, [(1, 128, 20, 30, 52), (1, 8, 30, 16)]),
    "h3": ({"num_attention_heads": 8}, [(1, 24, 22, 60, 104), (1, 32, 2, 9)]),
}


@pytest.fixture(autouse=True)
def as_comfyui_runs():
    """In place of the fixture that changes the costs."""
    with torch.inference_mode():
        yield


def large(name, guides=False):
    changes, shapes = LARGE[name]
    options = {"name": name, "latents": models.empty(shapes), "prompts": [models.condition(1)] * 2}
    options |= models.with_guides(name, shapes, 0.6) if guides else {}
    return build(name, **changes), options | {"cfg": 1.0}


def check(model, options, report):
    want = sample(model, **options)
    assert error(sample(all_keys(model), **options), want) < 0.01
    assert (
        report().sparse_calls and not report().dense_calls and "reference" not in report().backends
    )
    fast = faster(model)
    assert error(sample(fast, **options), want) < 0.15
    assert report().sparse_calls and last_request(fast).forecast_steps >= 5


@pytest.mark.parametrize(("name", "guides"), [*((name, False) for name in LARGE), ("ltx2", True)])
def test_all_keys_match_and_the_whole_policy_comes_close(name, guides, report):
    check(*large(name, guides), report)


def test_beside_blocks_that_inductor_has_compiled(report):
    model, options = large("wan")
    check(compiled(model, "inductor", "wan", whole=False), options, report)


@pytest.mark.parametrize("kind", ["int8_tensorwise", "float8_e4m3fn"])
def test_beside_quantised_weights_a_lora_and_int8_attention(kind, report):
    from comfy.ldm.modules.attention import attention_comfy_kitchen_int8

    model, (_, options) = models.with_lora(quantised(kind, dim=1024)), large("wan")
    model.set_model_optimized_attention(attention_comfy_kitchen_int8)
    options["prompts"] = [models.condition(1, width=4096)] * 2
    fast = faster(model)
    assert error(sample(fast, **options), sample(model, **options)) < 0.15
    assert report().sparse_calls and last_request(fast).forecast_steps >= 5

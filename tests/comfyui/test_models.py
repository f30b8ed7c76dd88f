"""Every kind of model through ComfyUI's own sampler, beside the same model without the node."""

import math

import pytest
import torch

from foveate.runtime.runner import Runner
from tests import oracle
from tests.comfyui import models
from tests.comfyui.models import all_keys, build, condition, error, faster, sample, text_of

pytestmark = oracle.cpu_sampling


@pytest.mark.parametrize("name", models.VIDEO_MODELS)
def test_all_keys_match_and_the_whole_policy_comes_close(name, report):
    model = build(name)
    want = sample(model, name, steps=16)
    assert error(sample(all_keys(model), name, steps=16), want) < 1e-4
    assert report().sparse_calls and not report().dense_calls
    calls = report().blocks[0].calls

    fast = faster(model)
    assert 1e-4 < error(sample(fast, name, steps=16), want) < 0.15
    assert report().sparse_calls and report().request.forecast_steps >= 5
    assert calls == report().blocks[0].calls and calls % 16 == 0
    assert f"{report().request.computed_steps} steps computed" in text_of(fast)
    assert error(sample(model, name, steps=16), want) == 0 and not model.wrappers


@pytest.mark.parametrize("name", models.VIDEO_MODELS)
def test_a_change_to_one_token_shows_at_its_place_in_the_grid(name, monkeypatch):
    """So all other tokens of the sequence are known as such, and are attended exactly."""
    from foveate.runtime.context import ForwardContext

    calls, queries = [], []
    begin, run = Runner.begin_step_call, ForwardContext.run_layer
    monkeypatch.setattr(
        Runner, "begin_step_call", lambda *given: calls.append(given[2]) or begin(*given)
    )

    def noting(self, call):
        if not (call.layer or name == "vace") or (name, call.layer) == ("vace", 1):
            queries.append((call.placement.layout.video(call.inputs[0]), call.inputs[0].shape[1]))
        return run(self, call)

    monkeypatch.setattr(ForwardContext, "run_layer", noting)
    model, shapes = all_keys(build(name)), models.MODELS[name].shapes
    for value in (1.0, 50.0):
        latents = models.empty(shapes) + 1
        (latents.unbind()[0] if latents.is_nested else latents)[:, :, 2, -1, -1] = value
        sample(model, name, latents=latents, steps=1, cfg=1.0, denoise=0.5)
    (before, length), (after, _) = queries
    change = (after - before).norm(dim=(2, 3)).view(calls[0].grid)
    assert change.nonzero().tolist() == [[2, *(side - 1 for side in calls[0].grid[1:])]]
    assert math.prod(calls[0].grid) + calls[0].text == length


@pytest.mark.parametrize("strength", [1.0, 0.6, 1.5])
@pytest.mark.parametrize("name", ["ltx", "ltx2"])
def test_guides_are_attended_exactly_at_their_strength(name, strength, report):
    model, shapes = build(name), models.MODELS[name].shapes
    options = models.with_guides(name, shapes, strength)
    want = sample(model, **options)
    assert error(sample(all_keys(model), **options), want) < 1e-4
    assert report().sparse_calls and not report().dense_calls
    assert error(sample(faster(model), **options), want) < 0.15
    assert report().sparse_calls and report().request.forecast_steps >= 5


def test_padding_in_hunyuans_prompt_stays_hidden(report):
    mask = {"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}
    model, options = build("hunyuan"), {"prompts": [condition(1, **mask)] * 2, "cfg": 1.0}
    want = sample(model, "hunyuan", **options)
    assert error(sample(all_keys(model), "hunyuan", **options), want) < 1e-4
    assert report().sparse_calls and not report().dense_calls


@pytest.mark.parametrize("name", models.IMAGE_MODELS)
def test_any_other_model_gets_forecasts_and_is_told_what_it_lacks(name):
    model = build(name)
    network = model.model.diffusion_model
    runs = models.count_runs(network.final_layer if name == "flux" else network.out)
    want, dense = sample(model, name), sum(runs)
    fast = faster(model, "auto")
    assert 0 < error(sample(fast, name), want) < 0.12
    assert sum(runs) - dense == 2 * models.last_request(fast).computed_steps <= 0.75 * dense
    assert "no sparse attention: Foveate does not know this model's attention" in text_of(fast)


def test_a_short_video_gets_forecasts_with_no_hook_in_its_blocks(monkeypatch):
    monkeypatch.setattr("foveate.policy.costs.SHORTEST", 4096)
    model, patched = faster(build()), []
    attention = model.model.diffusion_model.blocks[0].self_attn
    attention.register_forward_hook(lambda *_: patched.append("forward" in vars(attention)))
    sample(model)
    assert models.last_request(model).forecast_steps >= 5 and patched and not any(patched)
    assert "400 tokens is too short" in text_of(model)

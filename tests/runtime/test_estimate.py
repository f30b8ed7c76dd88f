"""The estimate of the error depends on the model's function alone, and says when there is none."""

import math

import pytest
import torch

import foveate
from foveate.policy import fitted
from tests import oracle, wans

GRID = (4, 8, 16)


@pytest.fixture
def pipe(short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    return wans.smooth_pipeline()


def run(pipe, **settings):
    with foveate.apply(pipe, **{"tolerance": 0.1} | settings) as handle:
        latents = wans.sample(pipe, GRID, guidance_scale=1)
    return latents, handle.report()


def move_offset(attention):
    offset = 3 * torch.randn(32)
    attention.to_v.bias += offset
    attention.to_out[0].bias -= attention.to_out[0].weight @ offset


def moving_factor(channels_alike):
    def move(attention):
        factors = 2.0 ** torch.randint(-6, 7, (32 // channels_alike,))
        factors = factors.repeat_interleave(channels_alike)
        attention.to_v.weight *= factors[:, None]
        attention.to_v.bias *= factors
        attention.to_out[0].weight /= factors

    return move


def swap_heads(attention):
    for layer in (
        attention.to_q,
        attention.to_k,
        attention.to_v,
        attention.norm_q,
        attention.norm_k,
    ):
        for weight in layer.parameters():
            weight.copy_(weight.roll(16, 0))
    attention.to_out[0].weight.copy_(attention.to_out[0].weight.roll(16, 1))


SCALE_CHANNELS = moving_factor(1)
REWRITES = [move_offset, moving_factor(32), moving_factor(16), SCALE_CHANNELS, swap_heads]


def before_and_after(pipe, rewrite, **settings):
    """Both reports, and the true error afterwards over the one before."""
    (latents, before), dense = run(pipe, **settings), wans.sample(pipe, GRID, guidance_scale=1)
    with torch.no_grad():
        for block in pipe.transformer.blocks:
            rewrite(block.attn1)
    assert oracle.error(wans.sample(pipe, GRID, guidance_scale=1), dense) < 1e-5
    assert before.sparse_calls and oracle.error(latents, dense) > 1e-4
    rewritten, after = run(pipe, **settings)
    return before, after, oracle.error(rewritten, dense) / oracle.error(latents, dense)


@pytest.mark.parametrize("rewrite", REWRITES)
def test_other_weights_for_one_function_get_the_same_estimate(pipe, rewrite):
    fixed = {"dispatch": "sparse", "keep": 0.3, "reuse": True, "cache_gib": 0, "offload_gib": 0}
    before, after, _ = before_and_after(pipe, rewrite, **fixed)
    assert after.request.error == pytest.approx(before.request.error, rel=0.05)


@pytest.mark.parametrize("rewrite", REWRITES)
def test_they_get_the_same_plan_if_plans_follow_every_stream_gain(pipe, rewrite, monkeypatch):
    monkeypatch.setattr(fitted, "USUAL_GAINS", (fitted.MEAN_GAIN, fitted.MEAN_GAIN))
    before, after, growth = before_and_after(pipe, rewrite, tolerance=0.2)
    # The repair and the selection depend a little on the channels' scales, as does the true error.
    of_error, of_keep = (0.1, 0.05) if rewrite is SCALE_CHANNELS else (1e-3, 1e-3)
    assert after.request.error / growth == pytest.approx(before.request.error, rel=of_error)
    assert after.keep == pytest.approx(before.keep, rel=of_keep)


@pytest.mark.parametrize("quiet", [0, 1])
def test_a_layer_that_adds_less_to_the_residual_stream_gets_fewer_keys(pipe, quiet):
    pipe.transformer.blocks[quiet].attn1.to_out[0].weight.data *= 0.03
    keep = [1 - (1 - (x.keep or 1)) * x.sparse_calls / x.calls for x in run(pipe)[1].blocks]
    assert keep[quiet] < 0.5 * keep[1 - quiet]


@pytest.mark.parametrize("steps", [2, 12])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("argument", ["prompt_embeds", "latents"])
def test_latents_that_are_not_finite_are_reported_as_that(pipe, argument, value, steps):
    shape = (1, 5, 32) if argument == "prompt_embeds" else (1, 16, 4, 16, 32)
    broken = torch.randn(shape)
    broken.view(-1)[77] = value
    given = {"prompt_embeds": torch.randn(1, 5, 32), argument: broken, "guidance_scale": 1}
    size = {"num_frames": 13, "height": 128, "width": 256, "num_inference_steps": steps}
    with foveate.apply(pipe) as handle:
        pipe(**given, **size, output_type="latent")
    request = handle.report().request
    assert request.error is None and not request.is_finite
    assert "latents are not finite" in str(request).split("\n")[0]

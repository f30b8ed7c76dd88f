"""The report's first lines name each saving that went unused, and why."""

import diffusers
import pytest
import torch

import foveate
from foveate.policy.reasons import Reason
from tests import wans
from tests.runtime.test_requests import ALL, FORECASTS


@pytest.mark.parametrize(
    ("settings", "options", "line"),
    [
        (
            {},
            {},
            "no forecasts, sparse attention, sharing between CFG branches or cache: a sequence",
        ),
        (ALL, {"steps": 3}, "no forecasts: the request has too few steps"),
        (
            ALL | {"reuse": False},
            {},
            "no forecasts, sharing between CFG branches or cache: reuse is off",
        ),
        (ALL | {"cache_gib": 0}, {}, "no sharing between CFG branches or cache: nothing fits"),
        (
            FORECASTS,
            {"guidance_scale": 1},
            "no sparse attention or cache: the settings ask for dense",
        ),
        (FORECASTS | {"tolerance": 1e-6}, {}, "no forecasts: the error would be too large"),
    ],
)
def test_what_went_unused_is_named_with_its_reason(settings, options, line):
    pipe = wans.smooth_pipeline()
    with foveate.apply(pipe, **settings) as handle:
        wans.sample(pipe, **{"steps": 16} | options)
    assert str(handle.report()).splitlines()[1].startswith(line)


@pytest.mark.parametrize("cause", ["no request", "gradients", "a new prompt at each step"])
def test_what_a_hand_written_loop_lacks_is_named(cause):
    model, given = wans.smooth_transformer().requires_grad_(False), wans.inputs()
    handle, x = foveate.apply(model, reuse=True), given["hidden_states"]
    request = torch.no_grad() if cause == "no request" else handle.request(12)
    with request, torch.set_grad_enabled(cause == "gradients"):
        for timestep in torch.linspace(1000, 50, 12):
            text = given["encoder_hidden_states"] + timestep * ("prompt" in cause)
            x = x - model(x, timestep[None], text).sample / 12
    says = {"no request": "handle.request", "gradients": "torch.no_grad"}.get(cause, "the prompt")
    first = handle.report().request.unused[0]
    assert first.startswith("no forecasts") and says in first


def test_the_schedule_has_a_legend():
    pipe = wans.smooth_pipeline()
    with foveate.apply(pipe, **ALL) as handle:
        wans.sample(pipe, steps=16)
    _, steps, legend, *_ = str(handle.report()).splitlines()
    assert steps == f"Steps: {handle.report().request.schedule}"
    assert "'F' computed with few keys" in legend and "'.' forecast" in legend


def test_what_another_cache_skips_is_no_saving_of_foveates():
    pipe = wans.smooth_pipeline()
    pipe.transformer.enable_cache(diffusers.SeaCacheConfig(0.9))
    with foveate.apply(pipe, keep=1.0) as handle:
        wans.sample(pipe, steps=12)
    report = handle.report()
    assert "-" in report.request.schedule and report.request.forecast_steps == 0
    assert report.request.speedup == report.work == report.keep == 1
    assert report.skipped_calls == sum(block.left_out_calls for block in report.blocks) > 0


@pytest.mark.parametrize("reason", Reason)
def test_every_reason_can_be_shown(reason):
    facts = {
        "tokens": 1,
        "break_even": 0.5,
        "allowed_error": 0.1,
        "other_cache": "a",
        "sampler": "b",
    }
    assert "{" not in reason.label(facts) + reason.explanation(facts)

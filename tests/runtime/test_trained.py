"""A model that was trained sparse keeps that attention, and gets forecasts on top of it."""

import pytest
import torch

import foveate
from foveate.generate.loading import load_sampler
from foveate.ops.placement import Placement
from foveate.runtime.context import ForwardContext
from tests import oracle, wans

GRID = (4, 8, 16)


def sample(pipe, guidance=1, **settings):
    with foveate.apply(pipe, keep=0.1, **settings) as handle:
        return wans.sample(pipe, GRID, steps=20, guidance_scale=guidance), handle.report()


@pytest.fixture
def pipe():
    pipe = wans.smooth_pipeline()
    for block in pipe.transformer.blocks:  # so that sparse attention makes another video
        block.attn1.norm_q.weight.data *= 5
        block.attn1.to_out[0].weight.data *= 5
    return pipe


@pytest.mark.parametrize("guidance", [1, 5])
def test_the_tolerance_is_spent_on_forecasts_of_the_sparse_model(pipe, guidance, short_is_long):
    own, dense = (sample(pipe, guidance, dispatch=x)[0] for x in ("sparse", "dense"))
    got, report = sample(pipe, guidance, dispatch="trained")
    assert report.request.forecast_steps >= 2 and not report.dense_calls
    assert all(block.keep == pytest.approx(0.1, abs=0.01) for block in report.blocks)
    assert 0 < oracle.error(got, own) < min(0.12, oracle.error(dense, own)) and report.request.error
    assert "cache: the model attends just as it did in training" in str(report)
    for settings in ({"tolerance": 1e-6}, {"reuse": False}):
        assert torch.equal(sample(pipe, guidance, dispatch="trained", **settings)[0], own)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, None),
        ({"tolerance": "careful"}, "by more than the tolerance"),
        ({"reuse": False}, "reuse is off"),
        ({"cache_gib": 0}, "cache_gib"),
    ],
)
def test_cfg_branches_share_a_selection_or_the_report_says_why_not(
    pipe, settings, cause, monkeypatch, short_is_long
):
    selections, real = [], ForwardContext.attend_over
    monkeypatch.setattr(
        ForwardContext, "attend_over", lambda *x: selections.append(x[1].layer) or real(*x)
    )
    request = sample(pipe, 5, dispatch="trained", **settings)[1].request
    steps, why_not = request.schedule.count("F"), [x for x in request.unused if "shar" in x]
    if cause is None:  # the first step shows which calls there are
        assert selections.count(0) == steps + 1 and not why_not
    else:
        assert selections.count(0) == 2 * steps and cause in why_not[0]


def test_a_follower_attends_to_the_keys_that_its_leader_chose(pipe, monkeypatch, short_is_long):
    chosen, real = [], Placement.forward
    monkeypatch.setattr(Placement, "forward", lambda *x: chosen.append(x[2]) or real(*x))
    sample(pipe, 5, dispatch="trained")
    layers = len(pipe.transformer.blocks)
    last = torch.stack(chosen[-2 * layers :]).unflatten(0, (2, layers))
    assert torch.equal(*last) and not torch.equal(chosen[layers - 1], chosen[2 * layers - 1])


def test_a_new_run_is_forecast_with_no_flags(run, short_is_long):
    sampler = load_sampler(str(run))
    request = sampler.request(prompt=sampler.prompts[0], steps=30)
    with foveate.apply(sampler.pipeline, run) as handle:
        sampler.denoise(request, None)
    assert handle.config == sampler.attention and handle.config.dispatch == "trained"
    assert set(handle.report().request.schedule) == set("F.") and not handle.report().dense_calls

"""A model that was trained sparse keeps that attention, and gets forecasts on top of it."""

import pytest
import torch

import foveate
from foveate.generate.loading import load_sampler
from tests import oracle, wans

GRID = (4, 8, 16)


def sample(pipe, guidance=1, **settings):
    with foveate.apply(pipe, keep=0.1, **settings) as handle:
        return wans.sample(pipe, GRID, steps=20, guidance_scale=guidance), handle.report()


@pytest.mark.parametrize("guidance", [1, 5])
def test_the_tolerance_is_spent_on_forecasts_of_the_sparse_model(guidance, short_is_long):
    pipe = wans.smooth_pipeline()
    for block in pipe.transformer.blocks:  # so that sparse attention makes another video
        block.attn1.norm_q.weight.data *= 5
        block.attn1.to_out[0].weight.data *= 5
    own, dense = (sample(pipe, guidance, dispatch=x)[0] for x in ("sparse", "dense"))
    got, report = sample(pipe, guidance, dispatch="trained")
    assert report.request.forecast_steps >= 2 and not report.dense_calls
    assert all(block.keep == pytest.approx(0.1, abs=0.01) for block in report.blocks)
    assert 0 < oracle.error(got, own) < min(0.12, oracle.error(dense, own)) and report.request.error
    assert "cache: the model attends just as it did in training" in str(report)
    for settings in ({"tolerance": 1e-6}, {"reuse": False}):
        assert torch.equal(sample(pipe, guidance, dispatch="trained", **settings)[0], own)


def test_a_new_run_is_forecast_with_no_flags(run, short_is_long):
    sampler = load_sampler(str(run))
    request = sampler.request(prompt=sampler.prompts[0], steps=30)
    with foveate.apply(sampler.pipeline, run) as handle:
        sampler.denoise(request, None)
    assert handle.config == sampler.attention and handle.config.dispatch == "trained"
    assert set(handle.report().request.schedule) == set("F.") and not handle.report().dense_calls

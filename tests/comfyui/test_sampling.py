"""Samplers, conditions, masks and windows, beside the same sampling without the node."""

import gc
from itertools import pairwise

import pytest
import torch

from foveate.integrations.comfyui.samplers import SigmaScale
from foveate.runtime.trajectory import Trajectory
from foveate.runtime.window import Branch
from tests import oracle
from tests.comfyui import models
from tests.comfyui.models import build, condition, error, faster, last_request, sample, text_of

pytestmark = oracle.cpu_sampling
SMALL = 1, 16, 2, 8, 8


def in_sampler(model, latents):
    return model.model.process_latent_in(latents)


@pytest.mark.parametrize("name", ["wan", "unet"])
def test_every_sampler_is_forecast_as_well_as_euler_or_is_named(name, monkeypatch):
    import comfy.samplers

    monkeypatch.setattr("foveate.policy.costs.SHORTEST", 4096)
    model, forecast = build(name), {}
    fast, latents = faster(model, "auto"), torch.zeros(SMALL) if name == "wan" else None
    for sampler in comfy.samplers.SAMPLER_NAMES:
        results = []
        for each in (fast, model):
            torch.manual_seed(0)
            results.append(in_sampler(model, sample(each, name, None, latents, sampler)))
        if last_request(fast).forecast_steps:
            forecast[sampler] = error(*results)
        else:
            assert f"no forecasts: {sampler} " in text_of(fast).replace(" or sparse attention", "")
            torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert {"heun", "lms", "dpmpp_2m", "res_multistep", "uni_pc", "ddim"} <= forecast.keys()
    assert max(forecast.values()) < max(3 * forecast["euler"], 0.02), forecast


def custom(model, function, **options):
    import comfy.sample
    import comfy.samplers

    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", 20)
    sampler, prompts = comfy.samplers.KSAMPLER(function, options), (condition(1), condition(2))
    start, sigmas = models.noise(0, *SMALL), sigmas.flip(0)[1:-1] if function is invert else sigmas
    return comfy.sample.sample_custom(
        model, start, 3.0, sampler, sigmas, *prompts, start * 0, disable_pbar=True, seed=0
    )


def stepping(model, x, sigmas, extra_args, renoise=0.0, **_):
    generator = torch.Generator().manual_seed(0)
    for sigma, following in pairwise(sigmas):
        x = x + (following - sigma) * (x - model(x, sigma[None], **extra_args)) / sigma
        x = x + renoise * following * torch.randn(x.shape, generator=generator)
    return x


def invert(*args, **kwargs):
    return stepping(*args, **kwargs)


def by_tiles(model, x, sigmas, extra_args, **_):
    def tiled(x, sigma, **extra):
        return torch.cat([model(tile, sigma, **extra) for tile in x.chunk(2, -1)], -1)

    return stepping(tiled, x, sigmas, extra_args)


@pytest.mark.parametrize(
    ("function", "options", "why"),
    [
        (stepping, {}, None),
        (stepping, {"renoise": 0.3}, "the latents do not follow"),
        (by_tiles, {}, "by_tiles does not go through its sigmas with one set of latents"),
        (invert, {}, "invert does not go through its sigmas"),
    ],
)
def test_another_nodes_sampler_is_judged_by_what_it_does(function, options, why):
    model = build()
    fast = faster(model, "auto")
    assert error(custom(fast, function, **options), custom(model, function, **options)) < 0.05
    assert bool(last_request(fast).forecast_steps) == (why is None)
    assert why is None or why in text_of(fast)


def test_churn_makes_a_deterministic_sampler_stochastic():
    from comfy.k_diffusion.sampling import sample_euler

    custom(fast := faster(build()), sample_euler, s_churn=0.5)
    assert not last_request(fast).forecast_steps and "euler adds noise" in text_of(fast)


def test_two_samplers_are_each_planned_for_their_own_part(monkeypatch):
    firsts, start = [], Trajectory.__init__
    monkeypatch.setattr(
        Trajectory, "__init__", lambda *given: firsts.append(given[4]) or start(*given)
    )

    def both(high, low):
        halfway = sample(high, last_step=10)
        return sample(low, latents=halfway, start_step=10, disable_noise=True)

    experts = [build("wan", seed) for seed in (0, 1)]
    fast = [*map(faster, experts)]
    assert error(both(*fast), both(*experts)) < 0.15
    for each in map(last_request, fast):
        assert len(each.schedule) == 10 and each.forecast_steps > 2 and each.schedule[-1] != "."
    high, low = firsts
    assert high.steps == low.steps == 20 and len(high.own_sigmas) == len(low.own_sigmas) == 10
    assert high.schedule.final_sigma == pytest.approx(low.sigma) and not low.schedule.final_sigma


def test_the_rest_of_a_schedule_is_estimated():
    import comfy.samplers

    sampling = build().model.model_sampling
    sigmas, scale = comfy.samplers.calculate_sigmas(sampling, "simple", 20), SigmaScale(sampling)
    for first, last in ((0, 21), (0, 9), (5, 12)):
        before, whole = scale.whole_schedule(sigmas[first:last])
        assert before == first and whole[: 20 - first] == pytest.approx(sigmas[first:20], abs=0.01)
    assert scale.whole_schedule(sigmas.flip(0)) is None


def masked(*where, value=1.0):
    mask = torch.zeros(1, 1, 5, 15, 20)
    mask[(..., *where)] = value
    return {"latents": models.noise(5, 1, 16, 5, 15, 20), "noise_mask": mask}


def areas():
    halves = [condition(3 + n, area=(5, 15, 10, 0, 0, 10 * n))[0] for n in (0, 1)]
    return {"prompts": [condition(1) + halves, condition(2)]}


def two_prompts_in_turn():
    early, late = condition(1, end_percent=0.5), condition(3, start_percent=0.5)
    return {"prompts": [early + late, condition(2)], "steps": 30}


@pytest.mark.parametrize(
    "options",
    [
        masked(slice(3, 12), slice(4, 16)),
        masked(slice(1, None), slice(None), slice(None)),
        masked(slice(3, 12), slice(4, 16), value=0.5),
        {"prompts": [condition(1), condition(2, 97)]},
        {"prompts": [condition(1) + condition(3, 97), condition(2)]},
        {"prompts": [condition(1) + condition(3, mask=torch.eye(15, 20)[None]), condition(2)]},
        areas(),
        two_prompts_in_turn(),
        {"latents": torch.zeros(2, 16, 5, 15, 20)},
        {"latents": models.noise(5, 1, 16, 5, 15, 20), "denoise": 0.6},
    ],
    ids=[
        *("a box", "all but the first frame", "a soft mask", "separate calls", "three prompts"),
        *("a masked prompt", "areas", "two prompts in turn", "a batch", "video to video"),
    ],
)
def test_masks_and_conditions_keep_their_forecasts(options, report):
    model = build()
    runs = models.count_runs(model.model.diffusion_model.head)
    want, dense = in_sampler(model, sample(model, **options)), sum(runs)
    assert error(in_sampler(model, sample(faster(model, "auto"), **options)), want) < 0.03
    assert sum(runs) - dense <= 0.7 * dense
    assert error(in_sampler(model, sample(faster(model), **options)), want) < 0.15
    assert report().sparse_calls


def test_no_forecast_crosses_a_change_of_prompt():
    sample(fast := faster(build()), **two_prompts_in_turn())
    schedule = last_request(fast).schedule
    assert "." not in schedule[16:18] and "." in schedule[:15] and "." in schedule[18:]


@pytest.mark.parametrize("kind", ["standard_static", "standard_uniform"])
def test_context_windows_take_nothing_from_each_other(kind, report, monkeypatch):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    weights, guidance = [], Trajectory._guidance
    monkeypatch.setattr(
        Trajectory, "_guidance", lambda *given: weights.append(guidance(*given)) or weights[-1]
    )
    options = 3, 1, kind, 1, False, "pyramid", 2, False
    model = ContextWindowsManualNode.execute(build(), *options).result[0]
    assert error(sample(faster(model)), sample(model)) < 0.15
    assert report().sparse_calls and report().request.forecast_steps >= 5
    assert sorted(weights[0]) == pytest.approx([-2, 3])


@pytest.mark.parametrize("name", ["wan", "ltx2"])
def test_skip_layer_guidance_shares_nothing_with_the_plain_calls(name, report):
    from comfy_extras.nodes_lt import LTXVSpatioTemporalGuidance
    from comfy_extras.nodes_slg import SkipLayerGuidanceDiT

    if name == "wan":
        model = SkipLayerGuidanceDiT.execute(build(), 3.0, 0.0, 1.0, "0").result[0]
    else:
        model = LTXVSpatioTemporalGuidance.execute(build(name), 3.0, "0", 0.0, 1.0).result[0]
    want = sample(model, name)
    assert error(sample(models.all_keys(model), name), want) < 1e-4
    assert error(sample(faster(model, "auto"), name), want) < 0.03
    assert report().request.forecast_steps >= 5 and report().blocks[0].left_out_calls


def test_an_interrupted_run_leaves_nothing_behind():
    from comfy.model_management import InterruptProcessingException

    def stored():
        return any(x.cache for x in gc.get_objects() if type(x) is Branch)

    def stop(step, *_):
        if step == 9 and stored():
            raise InterruptProcessingException

    model = faster(build())
    want = sample(model)
    with pytest.raises(InterruptProcessingException):
        sample(model, callback=stop)
    assert not stored() and not any("forward" in vars(m) for m in model.model.modules())
    assert torch.equal(sample(model), want)

"""SGLang's own models and loops with the plugin, beside SGLang alone and Foveate in diffusers."""

import functools
import json
from pathlib import Path

import pytest
import torch
from diffusers import UniPCMultistepScheduler, WanTransformer3DModel

import foveate
from tests import oracle

_TWO = {"num_gpus": 2, "sp_degree": 2, "enable_cfg_parallel": False}
LAYOUTS = {
    "one rank": {},
    "Ulysses": _TWO | {"ulysses_degree": 2},
    "the default of two ranks": _TWO,
    "CFG parallel": {"splits_guidance": True},
}
FAMILIES = "wan", "h3", "ltx2"
ROUNDING = {"wan": 1e-5, "h3": 2e-3, "ltx2": 1e-5}  # H3 has only bfloat16

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def results(start, wan_folder, tmp_path_factory):
    """A function from a layout to each rank's results, as `worker.py` saves them."""

    @functools.cache
    def run(layout):
        folder, given = tmp_path_factory.mktemp("results"), LAYOUTS[layout]
        ranks, script = range(2 if given else 1), Path(__file__).with_name("worker.py")
        port = 29600 + [*LAYOUTS].index(layout)
        workers = [
            start("python", script, wan_folder, folder, rank, port, json.dumps(given))
            for rank in ranks
        ]
        return folder, [(process.wait(400), log) for process, log in workers]

    def loaded(layout):
        folder, ended = run(layout)
        for status, log in ended:
            assert status == 0, log.read_text()[-3000:]
        return [torch.load(folder / f"{rank}.pt") for rank in range(len(ended))]

    return loaded


def error(case, other):
    pairs = zip(case["latents"], other["latents"], strict=True)
    return max(oracle.error(got, want.double()) for got, want in pairs)


@every_layout
@every_family
def test_an_exact_plan_gives_sglangs_own_latents(results, layout, family):
    cases = results(layout)[0][family]
    assert error(cases["exact"], cases["plain"]) < 1e-6 and not cases["plain"]["report"]
    assert "16 steps computed" in cases["exact"]["report"]
    assert error(cases["all keys"], cases["plain"]) < ROUNDING[family]


@every_layout
@every_family
def test_the_whole_policy_saves_what_it_can_and_names_the_rest(results, layout, family):
    cases = results(layout)[0][family]
    fast, plain = cases["whole policy"], cases["plain"]
    schedule = fast["report"].split("Steps: ")[1].split()[0]
    assert error(fast, plain) < 0.03
    assert fast["runs"] == plain["runs"] * (16 - schedule.count(".")) / 16
    if family == "ltx2" and layout in ("Ulysses", "the default of two ranks"):
        assert "no forecasts: each rank holds a part of the latents" in fast["report"]
    else:
        assert schedule.count(".") >= 5
    if family == "ltx2" and layout == "CFG parallel":
        assert "no sparse attention: Foveate cannot plan attention in this" in fast["report"]
    else:
        assert "F" in schedule and 3 * ROUNDING[family] < error(cases["few keys"], plain) < 0.03


@pytest.mark.parametrize("layout", [*LAYOUTS][1:])
@every_family
def test_ranks_compute_the_same_steps_and_a_forecast_sends_nothing(results, layout, family):
    first, second = (rank[family]["whole policy"] for rank in results(layout))
    assert first["steps"] == second["steps"] and error(first, second) == 0
    assert all("model" in events for events in first["steps"] if events)


@pytest.mark.parametrize("family", ["h3", "ltx2"])
def test_a_share_of_the_keys_gives_the_same_on_two_ranks_as_on_one(results, family):
    """Wan is left out, since SGLang itself attends to its padding."""
    one, two = (results(layout)[0][family] for layout in ("one rank", "Ulysses"))
    by_ranks = max(error(two["plain"], one["plain"]), ROUNDING[family])
    assert error(two["few keys"], one["few keys"]) < 1.5 * by_ranks


def test_split_cfg_branches_are_estimated_as_their_guided_sum(results):
    one, two = (results(x)[0]["wan"]["few keys, measured"] for x in ("one rank", "CFG parallel"))
    want, got = (float(x["report"].split("estimated error ")[1].split()[0]) for x in (one, two))
    assert error(two, one) < ROUNDING["wan"] and want > 0.01
    assert got == pytest.approx(want, rel=0.01)


@every_layout
@every_family
def test_a_cancelled_request_leaves_nothing_behind(results, layout, family):
    cases = results(layout)[0][family]
    for name in ("plain", "whole policy"):
        assert error(cases[f"{name} after a failure"], cases[name]) == 0


def test_ltx2s_skip_layer_guidance_is_forecast_whole(results):
    cases = results("one rank")[0]["ltx2"]
    plain, exact, fast = (
        cases[f"{name} with skip-layer guidance"] for name in ("plain", "exact", "whole policy")
    )
    assert error(exact, plain) < 1e-6 < error(plain, cases["plain"])
    assert error(fast, plain) < 0.03 and fast["runs"] < 0.7 * plain["runs"]


def test_a_loop_out_of_reach_is_reported_and_tolerances_share_no_batch(results):
    found = results("one rank")[0]["other paths"]
    assert found["batches"] == [0, 0, 2, 3] and "the request ran unchanged" in found["report"][0]


@torch.no_grad()
def in_diffusers(folder, case, **settings):
    """The same request by diffusers' Wan and UniPC."""
    model = WanTransformer3DModel.from_pretrained(folder / "transformer")
    scheduler = UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    scheduler.set_timesteps(len(case["timesteps"]))
    scheduler.sigmas, scheduler.timesteps = case["sigmas"], case["timesteps"]
    latents = case["noise"].float()
    with foveate.apply(model, **settings) as handle, handle.request(sigmas=case["sigmas"]) as own:
        for sigma, timestep in zip(case["sigmas"], case["timesteps"], strict=False):

            def predict(_, x, timestep=timestep):
                cond, uncond = (model(x, timestep[None], text).sample for text in case["prompts"])
                return uncond + case["cfg"] * (cond - uncond)

            latents = scheduler.step(own.step(sigma, latents, predict), timestep, latents)[0]
    return {"latents": [latents]}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("few keys", {"dispatch": "sparse", "keep": 0.3}),
        ("forecasts", {"dispatch": "dense", "reuse": True, "tolerance": "fast"}),
    ],
)
def test_wan_gets_the_latents_that_foveate_gives_in_diffusers(results, wan_folder, name, settings):
    cases = results("one rank")[0]["wan"]
    want = in_diffusers(wan_folder, cases[name], **settings)
    assert error(cases[name], want) < error(cases[name], cases["plain"]) / 4

"""Whole requests, beside the untouched model."""

import contextlib
import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import diffusers
import pytest
import torch
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

import foveate
from foveate.integrations.apply import attach
from foveate.policy.setup import Rules
from foveate.runtime.model import Variant
from tests import families, oracle, wans
from tests.runtime.frozen import held_bytes

FORECASTS = {"dispatch": "dense", "reuse": True}
ALL = {"dispatch": "sparse", "keep": 0.3, "reuse": True, "tolerance": 0.2}
FLOW = diffusers.FlowMatchEulerDiscreteScheduler
UNIPC = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def run(pipe, settings, **options):
    """The relative error of the final latents, and the report."""
    want = wans.sample(pipe, **options)
    with foveate.apply(pipe, **settings) as handle:
        return oracle.error(wans.sample(pipe, **options), want), handle.report()


@pytest.mark.parametrize(
    ("scheduler", "steps", "guidance"),
    [
        (FLOW(shift=5.0), 50, 5),
        (FLOW(shift=1.0), 20, 1),
        (diffusers.UniPCMultistepScheduler(**UNIPC, flow_shift=3.0), 20, 5),
        (diffusers.UniPCMultistepScheduler(**UNIPC, flow_shift=12.0), 50, 1),
    ],
)
def test_forecasts_keep_the_tolerance_under_any_schedule(scheduler, steps, guidance):
    pipe, options = wans.smooth_pipeline(), {"steps": steps, "guidance_scale": guidance}
    pipe.scheduler, found = scheduler, []
    for tolerance in (0.01, 0.1):
        error, report = run(pipe, {**FORECASTS, "tolerance": tolerance}, **options)
        assert 0 < error < tolerance and len(report.request.schedule) == steps
        found.append(report.request.computed_steps)
    assert found[1] < min(found[0], 0.6 * steps)


def test_the_correction_takes_out_most_of_the_forecasts_error():
    pipe, errors = wans.smooth_pipeline(), []
    want = wans.sample(pipe, steps=40)
    for corrections in (True, False):
        variant = Variant(Rules(corrections=corrections))
        with attach(pipe, foveate.Config(**FORECASTS, tolerance=0.02), variant=variant):
            errors.append(oracle.error(wans.sample(pipe, steps=40), want))
    assert errors[0] < 0.7 * errors[1]


def test_v_prediction_with_batched_guidance_is_forecast():
    pipe = families.build(families.cogvideox)
    pipe.transformer.time_embedding.linear_1.weight.data *= 0.02
    want = families.sample(pipe, steps=30)
    with foveate.apply(pipe, **FORECASTS) as handle:
        assert oracle.error(families.sample(pipe, steps=30), want) < 0.07
    assert handle.report().request.forecast_steps >= 10


@pytest.mark.parametrize(
    "scheduler",
    [
        FLOW(shift=5.0, stochastic_sampling=True),
        diffusers.FlowMatchLCMScheduler(shift=5.0),
        diffusers.DPMSolverMultistepScheduler(**UNIPC, algorithm_type="sde-dpmsolver++"),
    ],
)
def test_samplers_that_add_noise_are_never_forecast(scheduler):
    pipe, videos = wans.smooth_pipeline(), []
    pipe.scheduler = scheduler
    for settings in ({"keep": 1.0}, {**FORECASTS, "tolerance": 1.0}):
        torch.manual_seed(0)
        with foveate.apply(pipe, **settings) as handle:
            videos.append(wans.sample(pipe, steps=20))
    assert torch.equal(*videos) and not handle.report().skipped_calls


@torch.no_grad()
def euler(model, x, steps=24, each_step=lambda number: {}):
    text, levels = wans.inputs()["encoder_hidden_states"] * 0 + 1, torch.linspace(1, 0, steps + 1)
    for number, (level, following) in enumerate(itertools.pairwise(levels)):
        out = model(x, 1000 * level[None], text, **each_step(number)).sample
        x = x + (following - level) * out
    return x


@pytest.mark.parametrize("told", [{}, {"steps": 24}, {"sigmas": torch.linspace(1, 0, 25)}])
def test_a_hand_written_sampler_is_forecast_whatever_it_tells(told):
    model, x = wans.smooth_transformer(), wans.inputs()["hidden_states"]
    want = euler(model, x)
    with foveate.apply(model, **FORECASTS) as handle:
        assert torch.equal(euler(model, x), want)  # outside a request
        with handle.request(**told):
            assert 0 < oracle.error(euler(model, x), want) < 0.03
    assert handle.report().request.forecast_steps > 10


@pytest.mark.parametrize("sigmas", [[], [0.2, 0.9], [14.6, 3.0], [float("nan")]])
def test_wrong_sigmas_are_refused(sigmas):
    handle = foveate.apply(wans.transformer())
    with pytest.raises(ValueError, match="sigmas must"), handle.request(sigmas=sigmas):
        pass


@pytest.mark.parametrize("make", [type("KeyValues", (), {"append": lambda *_: None}), list])
def test_a_call_that_writes_to_an_argument_is_never_forecast(make):
    model, x, writes = wans.smooth_transformer(), wans.inputs()["hidden_states"], []

    def write(_, args, kwargs):
        writes.append(kwargs["attention_kwargs"]["cache"].append(1))

    model.register_forward_pre_hook(write, with_kwargs=True)
    shared = make()
    with foveate.apply(model, **FORECASTS, tolerance=1.0) as handle, handle.request():
        euler(model, x, 24, lambda _: {"attention_kwargs": {"cache": shared or make()}})
    assert len(writes) == 24


def test_latents_that_a_callback_replaces_are_not_answered_by_a_forecast():
    pipe = wans.smooth_pipeline()

    def disturb(pipe, step, _, given):
        return {"latents": given["latents"] + 0.3 * given["latents"].flip(3) * (step == at)}

    calm = run(pipe, FORECASTS, steps=30)[1].request.schedule
    at = calm.rindex("..")
    error, report = run(pipe, FORECASTS, steps=30, callback_on_step_end=disturb)
    assert report.request.schedule[at : at + 2] == ".A" and error < 0.03


def stop_at(number, how):
    def callback(pipe, step, *_):
        if step == number:
            how(pipe)
        return {}

    return {"callback_on_step_end": callback}


def test_no_request_depends_on_an_earlier_one_and_diffusers_is_restored():
    gc.collect()  # which detaches the models of other tests
    pipe, bar = wans.smooth_pipeline(), diffusers.DiffusionPipeline.progress_bar
    with foveate.apply(pipe, **ALL) as handle:
        want = wans.sample(pipe, steps=14)
    assert handle.report().skipped_calls and handle.report().sparse_calls
    assert diffusers.DiffusionPipeline.progress_bar is bar
    foveate.apply(pipe, **ALL)
    wans.sample(pipe, (2, 4, 5), steps=14)
    with pytest.raises(ZeroDivisionError):
        wans.sample(pipe, steps=14, seed=1, **stop_at(6, lambda _: 1 / 0))
    assert not held_bytes()
    assert torch.equal(wans.sample(pipe, steps=14), want)


def test_requests_in_threads_and_on_other_pipelines_equal_one_alone():
    first, meeting = wans.smooth_pipeline(), threading.Barrier(2)
    foveate.apply(first, **ALL)
    second = diffusers.WanPipeline(**{**first.components, "scheduler": FLOW(shift=5.0)})
    alone = [wans.sample(first, steps=14, seed=seed) for seed in (0, 1)]

    def overlap(*_):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(0.5)

    first.transformer.blocks[0].register_forward_hook(overlap)
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(wans.sample, p, steps=14, seed=n) for n, p in enumerate((first, second))
        ]
    torch.testing.assert_close([job.result() for job in jobs], alone)


@pytest.mark.parametrize("guidance", ["off", "sequential", "ended", "begun", "changing"])
def test_no_state_crosses_a_branch_that_comes_or_goes(guidance):
    model, x = wans.smooth_transformer(), wans.inputs()["hidden_states"]
    texts = 30 * torch.randn(3, 1, 5, 32)
    active = {
        "off": lambda n: [0],
        "sequential": lambda n: [0, 1],
        "ended": lambda n: [0, 1][: 1 + (n < 15)],
        "begun": lambda n: [1, 0][n < 15 :],
        "changing": lambda n: [0, 1 + n // 15],
    }[guidance]

    @torch.no_grad()
    def sample(x):
        for number in range(30):
            timestep = torch.tensor([1000 - number * 1000 / 30])
            first, *others = (model(x, timestep, texts[n]).sample for n in active(number))
            x = x - (first + sum(3 * (first - other) for other in others)) / 30
        return x

    want = sample(x)
    with foveate.apply(model, **FORECASTS, tolerance=0.03) as handle, handle.request(30):
        error = oracle.error(sample(x), want)
    assert error < 0.03 and handle.report().skipped_calls, handle.report().request


def test_windows_of_one_step_are_each_as_right_as_alone():
    model, video = wans.smooth_transformer(), wans.inputs((6, 6, 9))
    text = video["encoder_hidden_states"]

    @torch.no_grad()
    def sample(starts):
        windows = [video["hidden_states"][:, :, start : start + 3] for start in starts]
        with handle.request(20):
            for timestep in torch.linspace(1000, 50, 20):
                windows = [x - model(x, timestep[None], text).sample / 20 for x in windows]
        return windows

    handle = foveate.apply(model, **ALL | {"tolerance": 0.6})
    torch.testing.assert_close(sample([0, 1, 3]), [sample([start])[0] for start in (0, 1, 3)])
    assert handle.report().skipped_calls and handle.report().sparse_calls


def test_a_second_order_sampler_stays_near_its_dense_video():
    model, given = wans.smooth_transformer(), wans.inputs()

    @torch.no_grad()
    def heun(x, text=given["encoder_hidden_states"]):
        for level in torch.linspace(1000, 50, 20):
            first = model(x, level[None], text).sample
            x = x - (first + model(x - first / 20, level[None] - 50, text).sample) / 40
        return x

    want = heun(given["hidden_states"])
    with foveate.apply(model, **FORECASTS) as handle, handle.request():
        assert oracle.error(heun(given["hidden_states"]), want) < 0.03
    assert handle.report().skipped_calls


def test_the_cache_is_freed_for_the_second_transformer_and_before_decoding():
    pipe = wans.smooth_pipeline(True, transformer_2=wans.smooth_transformer(), boundary_ratio=0.8)
    dense, counts = wans.sample(pipe, steps=30), []
    handle = foveate.apply(pipe, **ALL)

    def count_once(*_):
        counts.append(held_bytes())
        hooks.pop(0).remove()

    watched = pipe.transformer_2.blocks[0], pipe.vae.decoder
    hooks = [module.register_forward_pre_hook(count_once) for module in watched]
    wans.sample(pipe, steps=30, output_type="pt")
    assert counts == [0, 0] and all(block.skipped_calls for block in handle.report().blocks)
    assert oracle.error(wans.sample(pipe, steps=30), dense) < 0.05
    assert len(handle.report().request.schedule) == 30


@pytest.mark.parametrize("change", ["a LoRA on v", "its strength", "a weight"])
def test_weights_that_change_within_a_request_get_nothing_from_before(change):
    model, x = wans.smooth_transformer(), wans.inputs()["hidden_states"]
    lora = LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False)
    if change == "its strength":
        model.add_adapter(lora)

    def each_step(number):
        if number == at:
            {
                "a LoRA on v": lambda: model.add_adapter(lora),
                "its strength": lambda: model.set_adapters("default", 3.0),
                "a weight": lambda: model.proj_out.weight.mul_(2),
            }[change]()
        return {}

    with foveate.apply(model, **FORECASTS) as handle:
        with handle.request(24):
            euler(model, x)
        at = handle.report().request.schedule.rindex("..")
        with handle.request(24):
            euler(model, x, 24, each_step)
    assert handle.report().request.schedule[at : at + 2] == "AA"


@pytest.mark.parametrize(
    ("options", "reuses"),
    [
        ({}, True),
        ({"reuse": False}, False),
        ({"keep": 1.0}, False),
        ({"dispatch": "dense"}, False),
        ({"dispatch": "sparse"}, False),
        ({"dispatch": "dense", "reuse": True}, True),
        ({"mass": 0.5}, False),
    ],
)
def test_what_turns_reuse_on(options, reuses, short_is_long):
    report = run(wans.smooth_pipeline(), options, steps=12)[1]
    assert bool(report.blocks[0].schedule) == bool(report.skipped_calls) == reuses


def test_with_no_room_for_a_cache_it_still_forecasts_and_runs_sparse():
    error, report = run(wans.smooth_pipeline(), {**ALL, "cache_gib": 0}, steps=20)
    assert report.skipped_calls and report.sparse_calls > report.dense_calls and error < 0.05
    assert "no block's fits" in report.cache


def test_forecasts_go_on_when_offloading_puts_the_models_forward_back():
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    pipe = wans.smooth_pipeline()
    add_hook_to_module(pipe.transformer, ModelHook())
    handle, videos = foveate.apply(pipe, **FORECASTS), []
    for _ in range(2):
        handle.reset_report()
        videos.append(wans.sample(pipe, steps=14))
        assert handle.report().skipped_calls
        remove_hook_from_module(pipe.transformer)
        add_hook_to_module(pipe.transformer, ModelHook())
    assert torch.equal(*videos)


def test_compiled_blocks_share_one_graph_over_all_steps_and_actions():
    pipe, counter = wans.smooth_pipeline(), CompileCounterWithBackend("aot_eager")
    handle = foveate.apply(pipe, **ALL | {"tolerance": 0.6})
    want = wans.sample(pipe, steps=14)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=counter)
    torch.testing.assert_close(wans.sample(pipe, steps=14), want)
    assert counter.frame_count == 1 and set(handle.report().request.schedule) == set("AF.")


def test_the_report_opens_with_the_last_request_and_shows_what_ran():
    pipe, ran = wans.smooth_pipeline(), set()
    handle = foveate.apply(pipe, **ALL)
    wans.sample(pipe, steps=9)
    pipe.transformer.blocks[0].register_forward_hook(lambda *_: ran.add(pipe.scheduler.step_index))
    wans.sample(pipe, steps=20)
    report = handle.report()
    computed = {step for step, mark in enumerate(report.request.schedule) if mark != "."}
    assert computed == {step or 0 for step in ran} and report.blocks[0].calls == 2 * (9 + 20)
    assert report.request.seconds > 0 and report.request.speedup > 1
    assert (
        f"{len(ran)} steps computed and {20 - len(ran)} forecast; estimated error"
        in str(report).split("\n")[0]
    )
    handle.reset_report()
    assert handle.report().request is None and "no attention has run" in str(handle.report())


@pytest.mark.parametrize("branch", [0, 1])
def test_when_memory_runs_out_the_cache_is_dropped_and_the_request_goes_on(branch):
    pipe, calls = wans.smooth_pipeline(), itertools.count()
    want = wans.sample(pipe, steps=20)

    def crowded(*_):
        if next(calls) % 2 == branch and held_bytes():
            raise torch.OutOfMemoryError

    pipe.transformer.blocks[1].register_forward_hook(crowded)
    with foveate.apply(pipe, **ALL) as handle:
        assert oracle.error(wans.sample(pipe, steps=20), want) < 0.1
    report = handle.report()
    assert "memory ran out" in report.cache and report.blocks[0].dense_calls["memory ran out"]
    assert report.request.forecast_steps and len(report.request.schedule) == 20

    pipe.transformer.blocks[0].register_forward_hook(mock.Mock(side_effect=torch.OutOfMemoryError))
    with foveate.apply(pipe, **ALL), pytest.raises(torch.OutOfMemoryError):
        wans.sample(pipe)

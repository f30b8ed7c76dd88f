"""Foveate beside diffusers' caches, guiders and modular pipelines, and peft's wrapper."""

import diffusers
import pytest
import torch
from diffusers.hooks import HookRegistry, LayerSkipConfig
from diffusers.hooks.layer_skip import AttentionProcessorSkipHook
from peft import LoraConfig, get_peft_model

import foveate
from foveate.integrations.schedulers import schedule_of
from tests import oracle, wans

ALL = {"dispatch": "sparse", "keep": 0.3, "reuse": True, "tolerance": 0.2}
EVERY_KEY = {**ALL, "keep": 0.9999}


def caches(pipe):
    now = {"current_timestep_callback": lambda: pipe.current_timestep}
    return {
        "FirstBlockCache": diffusers.FirstBlockCacheConfig(threshold=0.5),
        "SeaCache": diffusers.SeaCacheConfig(0.9),
        "MagCache": diffusers.MagCacheConfig(
            threshold=0.5, num_inference_steps=12, mag_ratios=[1.0] * 12
        ),
        "TaylorseerCache": diffusers.TaylorSeerCacheConfig(
            cache_interval=3,
            taylor_factors_dtype=torch.float32,
            cache_identifiers=[r"blocks.1.attn1"],
        ),
        "PyramidAttentionBroadcast": diffusers.PyramidAttentionBroadcastConfig(2, **now),
        "FasterCache": diffusers.FasterCacheConfig(
            is_guidance_distilled=True, attention_weight_callback=lambda _: 0.5, **now
        ),
    }


@pytest.mark.parametrize("settings", [{"keep": 1.0}, EVERY_KEY])
@pytest.mark.parametrize("name", [*caches(None), "cache-dit"])
def test_another_cache_keeps_its_video_and_the_report_counts_what_ran(name, settings):
    pipe, ran = wans.smooth_pipeline(), []
    if name == "cache-dit":
        cache_dit = pytest.importorskip("cache_dit")
        config = cache_dit.DBCacheConfig(
            Fn_compute_blocks=1, residual_diff_threshold=0.5, max_warmup_steps=2
        )
        cache_dit.enable_cache(pipe, cache_config=config)
    else:
        pipe.transformer.enable_cache(caches(pipe)[name])
    try:
        for block in pipe.transformer.blocks:
            block.attn1.to_q.register_forward_hook(lambda *_: ran.append(1))
        want, count = wans.sample(pipe, steps=12), len(ran)
        with foveate.apply(pipe, **settings) as handle:
            assert oracle.error(wans.sample(pipe, steps=12), want) < 1e-3
    finally:
        if name == "cache-dit":
            cache_dit.disable_cache(pipe)
    report = handle.report()
    assert report.sparse_calls + report.dense_calls == count == 48 - report.skipped_calls < 48
    assert f"since {name} is on" in report.cache


def modular(guider=None):
    pipe = diffusers.WanBlocks().sub_blocks["denoise"].init_pipeline()
    parts = wans.smooth_pipeline()
    pipe.update_components(transformer=parts.transformer, scheduler=parts.scheduler)
    if guider is not None:
        pipe.update_components(guider=guider)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe):
    generator = torch.Generator().manual_seed(0)
    prompt, negative = torch.randn(2, 1, 5, 32, generator=generator)
    return pipe(
        prompt_embeds=prompt,
        negative_prompt_embeds=negative,
        num_frames=9,
        height=96,
        width=144,
        num_inference_steps=30,
        generator=generator,
        output="latents",
    )


@pytest.mark.parametrize(
    "guider",
    [
        lambda: diffusers.ClassifierFreeGuidance(4.0),
        lambda: diffusers.ClassifierFreeGuidance(4.0, start=0.2, stop=0.7),
        lambda: diffusers.AdaptiveProjectedGuidance(4.0),
        lambda: diffusers.SkipLayerGuidance(
            4.0, skip_layer_guidance_stop=0.6, skip_layer_config=LayerSkipConfig([1], "blocks")
        ),
    ],
)
def test_a_modular_pipeline_gets_the_whole_policy_with_any_guider(guider):
    pipe = modular(guider())
    want = generate(pipe)
    with foveate.apply(pipe, **EVERY_KEY | {"reuse": False}):
        assert oracle.error(generate(pipe), want) < 1e-4
    with foveate.apply(pipe, **ALL) as handle:
        assert oracle.error(generate(pipe), want) < 0.1
    report = handle.report()
    assert report.request.forecast_steps > 5 and any(b.reuse_error for b in report.blocks)
    assert torch.equal(generate(pipe), want)


def test_a_modular_pipeline_plans_as_the_plain_one_does():
    plain = wans.smooth_pipeline()
    pipe = modular(diffusers.ClassifierFreeGuidance(5.0))
    pipe.update_components(transformer=plain.transformer)
    with foveate.apply(pipe, **ALL):
        assert oracle.error(generate(pipe), wans.sample(plain, steps=30)) < 1e-4
        assert torch.equal(
            *(wans.sample(each, steps=30) for each in (plain, type(plain).from_pipe(plain)))
        )


@torch.no_grad()
def test_a_hook_that_perturbs_attention_still_does():
    model, given = wans.transformer(), wans.inputs()
    plain, hooks = (
        model(**given).sample,
        HookRegistry.check_if_exists_or_initialize(model.blocks[1].attn1),
    )
    hooks.register_hook(AttentionProcessorSkipHook(None, skip_attention_scores=True), "perturb")
    want = model(**given).sample
    with foveate.apply(model, **EVERY_KEY) as handle:
        assert oracle.error(model(**given).sample, want) < 1e-5 < oracle.error(plain, want)
        hooks.remove_hook("perturb")
        assert oracle.error(model(**given).sample, plain) < 1e-5
    assert (handle.report().sparse_calls, handle.report().skipped_calls) == (3, 1)


@torch.no_grad()
def test_a_peft_model_is_sparse_and_keeps_its_adapter():
    config = LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
    model, given = get_peft_model(wans.transformer(), config), wans.inputs()
    want = model(**given).sample
    with foveate.apply(model, keep=0.9999, dispatch="sparse") as handle:
        assert oracle.error(model(**given).sample, want) < 1e-5
    assert handle.report().sparse_calls == 2


def test_predictors_that_never_became_ready_give_way_to_the_pooled_selector():
    pipe, videos = wans.smooth_pipeline(), []
    for selector in ("learned", "pooled"):
        for reuse in (True, False):
            with foveate.apply(pipe, **ALL | {"selector": selector, "reuse": reuse}) as handle:
                videos.append(wans.sample(pipe, steps=12))
            assert handle.report().sparse_calls
    assert torch.equal(torch.stack(videos[:2]), torch.stack(videos[2:]))


def test_a_refusal_leaves_nothing_patched():
    pipe, stock = (
        wans.pipeline(transformer_2=wans.transformer()),
        diffusers.DiffusionPipeline.progress_bar,
    )
    pipe.transformer_2.blocks[1].attn1.processor = object()
    before = dict(vars(pipe.transformer)), pipe.transformer.attn_processors
    with pytest.raises(ValueError, match="processor object"):
        foveate.apply(pipe)
    assert before == (vars(pipe.transformer), pipe.transformer.attn_processors)
    assert diffusers.DiffusionPipeline.progress_bar is stock
    pipe.transformer = pipe.transformer_2 = None
    with pytest.raises(TypeError, match="WanPipeline is not a pipeline with a video transformer"):
        foveate.apply(pipe)


@pytest.mark.parametrize(
    "scheduler",
    [
        diffusers.EDMEulerScheduler(),
        diffusers.EulerDiscreteScheduler(),
        diffusers.DDIMScheduler(prediction_type="v_prediction"),
        diffusers.MiniMaxH3Scheduler(),
        diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    ],
)
def test_every_kind_of_scheduler_gives_levels_that_fall_from_noise(scheduler):
    scheduler.set_timesteps(20)
    _, levels, timesteps, *_ = schedule_of(scheduler, 1.0)
    assert 0.85 < levels[0] <= 1 and 0 <= levels[-1] < 0.5
    assert all(list(each) == sorted(each, reverse=True) for each in (levels, timesteps))

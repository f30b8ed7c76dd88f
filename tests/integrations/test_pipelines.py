"""diffusers' own pipelines, whose timesteps and schedulers each follow other conventions."""

import diffusers
import pytest
import torch

import foveate
from foveate.integrations.apply import attach
from foveate.runtime.model import Variant
from tests import families, oracle, wans, zoo

FLOW, STEPS = diffusers.FlowMatchEulerDiscreteScheduler, 24
TEXTS = {"prompt_embeds": zoo.noise(1, 5, 16), "negative_prompt_embeds": zoo.noise(2, 5, 16)[:1]}
MASKS = {f"{which}prompt_attention_mask": zoo.words()[:1] for which in ("", "negative_")}


def around(kind, name, scheduler, **changes):
    model, parts = (
        zoo.build(name, **changes)[0],
        {"vae": None, "text_encoder": None, "tokenizer": None},
    )
    for key, weight in model.named_parameters():
        if "time" in key and "linear_1.weight" in key:  # as smooth in time as a trained model
            weight.data *= 0.02
    return kind(**parts, transformer=model, scheduler=scheduler)


def mochi():
    pipe = around(diffusers.MochiPipeline, "Mochi", FLOW(invert_sigmas=True))
    return pipe, {**TEXTS, **MASKS, "num_frames": 13, "height": 160, "width": 192}


def ltx():
    pipe = around(diffusers.LTXPipeline, "LTXVideo", FLOW(use_dynamic_shifting=True))
    return pipe, {**TEXTS, **MASKS, "num_frames": 17, "height": 320, "width": 384}


def skyreels():
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=8.0
    )
    pipe = around(diffusers.SkyReelsV2Pipeline, "SkyReelsV2", scheduler)
    return pipe, {**TEXTS, "num_frames": 9, "height": 160, "width": 192}


def allegro():
    # Read as noise, an untrained model's output would make the latents grow without bound.
    pipe = around(
        diffusers.AllegroPipeline,
        "Allegro",
        diffusers.EulerDiscreteScheduler(prediction_type="v_prediction"),
        attention_head_dim=48,
        cross_attention_dim=96,
    )
    return pipe, {
        **TEXTS,
        **MASKS,
        "num_frames": 12,
        "height": 160,
        "width": 192,
        "guidance_scale": 2,
        "negative_prompt": None,
    }


def from_image(family):
    return families.build(family), {"prompt": "cat", "image": families.IMAGE, **families.SIZE}


def wan_image():
    return from_image(families.wan_image)


def wan_first_frame():
    return from_image(families.wan_per_token)


def wan_video():
    parts = families.build(wans.whole_pipeline).components
    pipe = diffusers.WanVideoToVideoPipeline(
        *(parts[name] for name in ("tokenizer", "text_encoder", "transformer", "vae", "scheduler"))
    )
    return pipe, {"prompt": "cat", "video": [families.IMAGE] * 9, "height": 48, "width": 80}


@pytest.mark.parametrize(
    "make", [mochi, ltx, skyreels, allegro, wan_image, wan_first_frame, wan_video]
)
def test_the_noise_levels_are_known_and_steps_are_forecast(make):
    (pipe, request), seen = make(), []
    pipe.set_progress_bar_config(disable=True)

    def sample():
        options = {"num_inference_steps": STEPS, "output_type": "latent"}
        return pipe(**request, **options, generator=torch.Generator().manual_seed(0)).frames

    want, config = sample(), foveate.Config(dispatch="sparse", keep=0.4, reuse=True, tolerance=0.5)
    with attach(pipe, config, variant=Variant(recorder=lambda x: seen.append(x.sigmas))) as handle:
        assert oracle.error(sample(), want) < 0.25
    report = handle.report()
    assert seen[0][0] > 0.9 and len(seen[0]) == len(report.request.schedule) >= 0.75 * STEPS
    assert report.sparse_calls and report.request.forecast_steps >= 4

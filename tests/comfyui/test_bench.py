"""The benchmarks that run in ComfyUI."""

import torch

from foveate.bench import curves, videos
from foveate.bench.comfyui import videos as in_comfyui
from tests import oracle, wans
from tests.comfyui.models import noise

pytestmark = oracle.cpu_sampling


def subject_and_pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler

    pipe = wans.smooth_pipeline()
    pipe.scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    request = {"prompt_embeds": noise(1, 1, 5, 32), "negative_prompt_embeds": noise(2, 1, 5, 32)}
    request |= {"num_frames": 9, "height": 96, "width": 96, "num_inference_steps": 20}
    request |= {"guidance_scale": 3.0, "generator": torch.Generator().manual_seed(7)}

    def decode(latents):
        return (128 + 30 * latents[:3].movedim(0, -1)).clamp(0, 255).byte()

    return in_comfyui.subject_of(pipe, {"a": request}, decode), pipe, request


def test_comfyui_makes_the_video_that_diffusers_makes():
    subject, pipe, request = subject_and_pipeline()
    want = pipe(**request, output_type="latent").frames[0]
    assert oracle.error(subject.cases[0].denoise(None), want) < 0.02  # the last sigmas differ


def test_the_node_is_measured_beside_easycache(tmp_path):
    methods = videos.chosen_methods(["Foveate fast", "EasyCache 0.4*30%"], in_comfyui.all_methods())
    subject, out = subject_and_pipeline()[0], tmp_path / "curves.json"
    videos.run(lambda: subject, {"compiled": False}, methods, out, in_comfyui.ComfyBench)
    ours, theirs = curves.load(out)["rows"]
    computed = 20 - ours["request"]["schedule"].count(".")
    assert ours["blocks_run"] == computed * ours["dense_blocks_run"] / 20 < ours["dense_blocks_run"]
    assert theirs["blocks_run"] < theirs["dense_blocks_run"] and 10 < theirs["psnr"] < ours["psnr"]

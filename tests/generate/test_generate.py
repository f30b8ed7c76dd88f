import json
import math

import pytest
import torch
from diffusers import WanPipeline
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from foveate import Config
from foveate.data.video import read_video
from foveate.fidelity import psnr, ssim
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_sampler
from foveate.generate.subjects import of_sampler
from foveate.runtime.model import Variant
from tests import oracle
from tests.jobs import SETTINGS


def test_psnr_and_ssim_agree_with_scikit_image():
    a = (
        torch.randint(256, (2, 6, 8, 3), dtype=torch.uint8)
        .repeat_interleave(4, 1)
        .repeat(1, 1, 4, 1)
    )
    b = (a + 20 * torch.randn(a.shape)).clamp(0, 255).to(torch.uint8)
    options = {"channel_axis": -1, "gaussian_weights": True, "use_sample_covariance": False}
    theirs = [
        structural_similarity(x, y, **options) for x, y in zip(a.numpy(), b.numpy(), strict=True)
    ]
    assert ssim(a, b) == pytest.approx(sum(theirs) / 2, abs=1e-6)
    assert psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a.numpy(), b.numpy()))
    assert psnr(a, a) == math.inf


def test_a_run_brings_its_settings_and_a_seed_repeats(run):
    sampler = load_sampler(str(run))
    assert sampler.attention == Config(
        **SETTINGS["attention"], dispatch="trained", selector="learned"
    )

    def video(**changes):
        return sampler(sampler.request(**{"prompt": "red", "steps": 2, "frames": 3, **changes}))

    assert video().shape == (3, 48, 64, 3) and torch.equal(video(), video())
    for change in ({"seed": 1}, {"prompt": "blue"}, {"negative_prompt": "blue"}, {"guidance": 1}):
        assert not torch.equal(video(**change), video())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"height": 100}, "height must be a multiple of 16"),
        ({"width": 2**20}, "up to 16384"),
        ({"frames": 5000}, "at most 1024"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"guidance": math.nan}, "guidance must be"),
    ],
)
def test_a_bad_request_is_named(run, change, cause):
    with pytest.raises(ValueError, match=cause):
        load_sampler(str(run)).request(**change)


@pytest.mark.parametrize("keep", [0.1, 1.0])
def test_compare_stores_figures_and_both_videos(run, tmp_path, keep):
    sampler = load_sampler(str(run))
    request = sampler.request(prompt="red", steps=2, frames=8, height=64, width=128)
    compare_subject(
        of_sampler(sampler, [request]), Config(keep=keep, dispatch="sparse"), Variant(), tmp_path
    )
    (row,) = json.loads((tmp_path / "compare.json").read_text())["videos"]
    assert row["keep"] == pytest.approx(keep) and (row["psnr"] is None) == (keep == 1)
    both = read_video(tmp_path / row["video"], 99, 64, 256)
    assert psnr(both[:, :, :128], sampler(request)) > psnr(
        both[:, :, :128], both[:, :, 128:].flip(1)
    )


@oracle.cpu_sampling
def test_a_diffusers_folder_gives_the_video_of_its_own_pipeline(pretrained):
    sampler = load_sampler(str(pretrained))
    video = sampler(sampler.request(prompt="cat", frames=5, height=32, width=48, steps=2))
    options = {"num_inference_steps": 2, "generator": torch.Generator().manual_seed(0)}
    pipe = WanPipeline.from_pretrained(pretrained)
    want = pipe("cat", "", 32, 48, 5, output_type="pt", **options).frames[0].permute(0, 2, 3, 1)
    assert video.dtype == torch.uint8 and (video - 255 * want).abs().max() < 0.51
    with pytest.raises(ValueError, match=r"4n \+ 1"):
        sampler.request(frames=8)


def test_predictors_that_a_model_lacks_are_refused(pretrained):
    with pytest.raises(ValueError, match="has no predictors"):
        load_sampler(str(pretrained)).accelerated(Config(selector="learned"))

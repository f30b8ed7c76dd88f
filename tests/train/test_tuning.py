import shutil

import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

from foveate.data import runs
from foveate.data.encoders import Pretrained
from foveate.generate.loading import load_sampler
from foveate.pipelines import spec_for
from foveate.pipelines.spec import Example
from foveate.train import checkpoint
from foveate.train.settings import merged
from foveate.train.trainer import train
from tests import oracle, wans
from tests.jobs import SETTINGS

SMALL = {"learning_rate": 0.01, "data": {"sizes": [(32, 64)], "frames": [5]}}


def tuning(model, **changes):
    return merged(SETTINGS, SMALL, {"model": str(model), "steps": 2}, changes)


def video_of(sampler):
    return sampler(sampler.request(prompt="red", frames=5, height=32, width=48, steps=2))


def test_full_tuning_moves_every_part_and_plain_diffusers_loads_it(clips, pretrained, tmp_path):
    train(clips, tmp_path, tuning(pretrained, log={"sample_every": 2, "prompts": ["cat"]}))
    before, after = (
        WanTransformer3DModel.from_pretrained(folder / "transformer").state_dict()
        for folder in (pretrained, tmp_path)
    )
    moved = [float((after[name] - before[name]).abs().max()) for name in before]
    assert 0 < min(moved) and max(moved) < 0.05  # noqa: SIM300
    sampler = load_sampler(str(tmp_path))
    usual = sampler.request()
    assert (usual.frames, usual.height, usual.steps) == (5, 32, 50)
    assert (
        video_of(sampler).shape == (5, 32, 48, 3) and (tmp_path / "samples/step-2-1.mp4").exists()
    )


@oracle.cpu_sampling
def test_a_lora_resumes_and_is_the_same_in_plain_diffusers(clips, pretrained, tmp_path):
    given = tuning(pretrained, tune="lora", lora={"rank": 2, "alpha": 8}, steps=3)
    train(clips, tmp_path / "a", given)
    train(clips, tmp_path / "b", {**given, "steps": 1})
    train(clips, tmp_path / "b", given)
    stored = [load_file(tmp_path / name / runs.LORA) for name in "ab"]
    torch.testing.assert_close(*stored, rtol=0, atol=0)

    (shard,) = checkpoint.latest(tmp_path / "a").glob("shards/*.safetensors")
    trained, pipe = load_file(shard), WanPipeline.from_pretrained(pretrained)
    base = pipe.transformer.blocks[0].attn1.to_q.weight.clone()
    pipe.load_lora_weights(tmp_path / "a")
    pipe.fuse_lora()
    a, b = (trained[f"weight/blocks.0.attn1.to_q.lora_{x}.default.weight"] for x in "AB")
    torch.testing.assert_close(pipe.transformer.blocks[0].attn1.to_q.weight, base + 4 * b @ a)
    assert all("lora" in name for name in trained) and b.any()

    by_run, by_flag = (
        load_sampler(str(tmp_path / "a")),
        load_sampler(str(pretrained), tmp_path / "a"),
    )
    assert torch.equal(video_of(by_run), video_of(by_flag))
    assert not torch.equal(video_of(by_run), video_of(load_sampler(str(pretrained))))
    assert by_flag.attention.selector == "learned"


def test_predictors_are_fitted_to_a_frozen_model_and_used(clips, pretrained, tmp_path):
    train(clips, tmp_path, tuning(pretrained, tune="predictors", steps=4))
    sampler = load_sampler(str(tmp_path))
    assert torch.equal(video_of(sampler), video_of(load_sampler(str(pretrained))))
    assert (sampler.attention.selector, sampler.attention.dispatch) == ("learned", "auto")
    with sampler.accelerated(
        type(sampler.attention)(selector="learned", dispatch="sparse")
    ) as held:
        video_of(sampler)
    assert held.report().dense_calls == 0 and not (tmp_path / runs.TRANSFORMER).exists()


def test_a_run_is_a_starting_point_with_its_codec_and_predictors(clips, run, tmp_path):
    base = shutil.copytree(run, tmp_path / "base")
    train(clips, tmp_path / "new", {**SETTINGS, "model": str(base), "steps": 1, "tune": "lora"})
    assert load_file(tmp_path / "new/foveate.safetensors")["ready"].all()
    torch.testing.assert_close(*(load_file(f / runs.CODEC) for f in (run, tmp_path / "new")))
    assert video_of(load_sampler(str(tmp_path / "new"))).shape == (5, 32, 48, 3)
    shutil.rmtree(base)
    with pytest.raises(FileNotFoundError, match="which is gone"):
        load_sampler(str(tmp_path / "new"))


def test_a_preset_can_use_a_pipelines_encoders(clips, pretrained, tmp_path):
    data = {"clip_frames": 5}
    train(clips, tmp_path, tuning("tiny", encoders=str(pretrained), steps=1, data=data))
    sampler = load_sampler(str(tmp_path))
    assert sampler.pipeline.transformer.config.text_dim == 32 and len(video_of(sampler)) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": {"frames": [8]}}, r"4n \+ 1"),
        ({"data": {"clip_frames": 9}}, "needs the built-in codec"),
        ({"tune": "lora", "lora": {"targets": ["to_x"]}}, "names to_x"),
        ({"tune": "predictors", "attention": {"selector": "pooled"}}, "needs selector='learned'"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_named(clips, pretrained, tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        train(clips, tmp_path, tuning(pretrained, **change))


@pytest.mark.parametrize("name", ["weights.bin", "other.safetensors"])
def test_a_pickle_or_another_file_is_no_lora(pretrained, run, tmp_path, name):
    shutil.copy(run / runs.CODEC, tmp_path / name)
    with pytest.raises(ValueError, match=r"a pickle could run code|LoRA for"):
        load_sampler(str(pretrained), tmp_path / name)


@oracle.cpu_sampling
def test_latents_are_scaled_as_the_image_to_video_pipeline_scales_them(pretrained):
    from diffusers import WanImageToVideoPipeline

    image = torch.randint(256, (1, 32, 48, 3), dtype=torch.uint8)
    parts = WanPipeline.from_pretrained(pretrained).components
    pixels = image.permute(0, 3, 1, 2) / 127.5 - 1
    _, condition = WanImageToVideoPipeline(**parts).prepare_latents(
        pixels, 1, 16, 32, 48, 1, torch.float32
    )
    torch.testing.assert_close(Pretrained(str(pretrained)).encode(image), condition[0, 4:])


def test_the_objective_and_its_shift_are_the_schedulers():
    scheduler = wans.pipeline().scheduler
    scheduler.set_timesteps(sigmas=[0.8, 0.3])
    levels = spec_for(None).levels(torch.tensor([0.8, 0.3]).logit(), 5.0, 1.0)
    torch.testing.assert_close(levels, scheduler.sigmas[:2])
    clean, noise = torch.randn(2, 1, 16, 1, 2, 2)

    def perfect(hidden_states, timestep, **_):
        torch.testing.assert_close(timestep, scheduler.timesteps[1:])
        velocity = ((noisy := hidden_states) - clean) / levels[1]
        scheduler.set_begin_index(1)
        torch.testing.assert_close(scheduler.step(velocity, timestep[0], noisy).prev_sample, clean)
        return (velocity,)

    assert spec_for(None).loss(perfect, Example(clean, noise, levels[1:], None)) < 1e-10

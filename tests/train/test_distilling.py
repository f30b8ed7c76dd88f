"""Distilling, beside the untouched dense model and its own pipeline."""

import copy
import shutil

import pytest
import torch
from diffusers import WanPipeline
from peft import LoraConfig
from safetensors.torch import load_file

import foveate
from foveate import ranks
from foveate.data import parts, runs
from foveate.fidelity import psnr
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_sampler, load_subject
from foveate.runtime.model import Variant
from foveate.train.loop import learning_rate
from foveate.train.metrics import read_metrics
from foveate.train.recording import RecordedCall
from foveate.train.settings import merged, new_job
from foveate.train.trainer import train
from tests import families, oracle, processes, wans
from tests.train.test_trainer import on_cpu

PROMPTS = [f"{a} {b} cat" for a in ("red", "blue", "cat") for b in ("red", "blue", "circle", "cat")]
SPARSE = {"keep": 0.1, "dispatch": "sparse"}


def distilling(model, *more):
    given = {"model": str(model), "steps": 4, "compile": False}
    given |= {"warm_up_steps": 0, "decay_steps": 0}
    given |= {"attention": {"selector": "pooled", "taper": 2}, "lora": {"rank": 2}}
    given |= {"sampling": {"frames": 9, "height": 48, "width": 80, "steps": 3}}
    return merged(given, {"log": {"every": 1}}, *more)


def add_lora(model, name):
    options = {"target_modules": ["to_q", "to_v"], "init_lora_weights": False}
    model.add_adapter(LoraConfig(r=2, lora_alpha=6, **options), name)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_teacher_is_the_dense_model_with_only_the_lora_that_learns_turned_off(autocast):
    model, given = wans.transformer().requires_grad_(False), wans.inputs()
    add_lora(model, "few_steps")
    original = copy.deepcopy(model)
    add_lora(model, "sparse")
    model.set_adapters(["few_steps", "sparse"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(".sparse." in name)
    handle = foveate.apply(model, **SPARSE)
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    with torch.autocast("cpu", enabled=autocast):
        got = foveate.distillation_loss(model, given)
    assert (handle.report().sparse_calls, handle.report().dense_calls) == (2, 0)
    with torch.autocast("cpu", enabled=autocast):
        target = original(**given).sample.detach().float()
        want = (model(**given).sample.float() - target).square().mean()
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, learning)] for x in (got, want)))


def test_other_weights_that_learn_need_a_frozen_copy():
    model, given = wans.transformer(), wans.inputs()
    teacher = copy.deepcopy(model)
    with foveate.apply(model, **SPARSE):
        with pytest.raises(ValueError, match="give a frozen copy"):
            foveate.distillation_loss(model, given)
        assert foveate.distillation_loss(model, given, teacher) > 1e-6
    assert foveate.distillation_loss(model, given, teacher) == 0


def test_the_share_of_keys_falls_to_its_target():
    model, given, shares = wans.transformer(), wans.inputs(), []
    handle = foveate.apply(model, **SPARSE, taper=3)
    for _ in range(5):
        handle.reset_report()
        model(**given)
        handle.step()
        shares.append(handle.report().keep)
    assert 0.6 > shares[0] > shares[1] > shares[2] > 0.15
    assert shares[3:] == pytest.approx([0.1, 0.1])


@on_cpu
@pytest.mark.parametrize("family", [families.wan_two, families.hunyuan, families.cogvideox_1_5])
def test_it_trains_on_calls_that_the_pipeline_itself_makes(family, tmp_path, monkeypatch):
    (pipe := families.build(family)).save_pretrained(tmp_path / "model")
    ours, theirs, real = [], [], RecordedCall.example
    monkeypatch.setattr(RecordedCall, "example", lambda *x: ours.append(real(*x)) or ours[-1])
    given = {"sampling": {"guidance": 3}, "steps": 8}
    train(None, tmp_path / "run", distilling(tmp_path / "model", given), prompts=["red cat"])
    pipe.transformer.register_forward_hook(lambda *x: theirs.append(x[2:]), with_kwargs=True)
    options = {"num_inference_steps": 3, "guidance_scale": 3, "output_type": "latent"}
    options |= {} if family is families.hunyuan else {"negative_prompt": ""}
    pipe(
        prompt="red cat", **families.SIZE, **options, generator=torch.Generator().manual_seed(2**32)
    )
    assert len(ours) == 8
    assert len({place_among(theirs, call) for call in ours}) > 1


def place_among(calls, call):
    """The number of the one that has all of its arguments, and its output."""

    def same(other):
        try:
            torch.testing.assert_close(call, other)
        except AssertionError:
            return False
        return True

    return [*map(same, calls)].index(True)


@on_cpu
def test_the_sparse_model_comes_nearer_to_the_dense_video_of_an_unseen_prompt(pretrained, tmp_path):
    given = {"steps": 120, "learning_rate": 0.003, "lora": {"rank": 8}, "sampling": {"guidance": 1}}
    given["attention"] = {"tail": False, "keep": 0.05}
    train(None, tmp_path, distilling(pretrained, given), prompts=PROMPTS)
    tuned, plain = load_sampler(str(tmp_path)), load_sampler(str(pretrained))
    request = tuned.request(prompt="circle")
    assert (request.steps, request.guidance, tuned.attention.taper) == (3, 1, 0)
    want, errors = plain.denoise(request, None), []
    for sampler in (plain, tuned):
        with sampler.accelerated(tuned.attention):
            errors.append(oracle.error(sampler.denoise(request, None), want))
    assert errors[1] < 0.7 * errors[0]
    assert 0 < read_metrics(tmp_path / runs.METRICS)[-1]["validation_loss"] < 0.1


def jobs(pretrained, run):
    clips = {"data": {"sizes": [(48, 80)], "frames": [5], "held_out": 0}, "accumulate": 2}
    full = {"tune": "full", "learning_rate": 1e-4, "attention": {"keep": 0.3}}
    return {"lora": distilling(pretrained, clips), "full": distilling(run, clips, full)}


def weights_of(run):
    (file,) = [*run.glob(runs.LORA), *run.glob("transformer/*.safetensors")]
    return {name: x for name, x in load_file(file).items() if "to_k.bias" not in name}


def in_ranks(folder, clips, jobs):
    with ranks.launched(120):
        for name, given in jobs.items():
            train(clips, folder / name, {**given, "context": 2}, prompts=PROMPTS[:3])


@on_cpu
def test_on_prompts_and_clips_it_resumes_exactly_and_two_ranks_agree(
    pretrained, run, clips, tmp_path
):
    for name, given in (found := jobs(pretrained, run)).items():
        train(clips, tmp_path / "whole" / name, given, prompts=PROMPTS[:3])
        train(clips, resumed := tmp_path / name, {**given, "steps": 1}, prompts=PROMPTS[:3])
        shutil.rmtree(resumed / runs.CACHE)
        train(clips, resumed, given, prompts=PROMPTS[:3])
        want = weights_of(tmp_path / "whole" / name)
        torch.testing.assert_close(weights_of(resumed), want, rtol=0, atol=0)
    assert processes.as_ranks(2, in_ranks, tmp_path / "two", clips, found) == [0, 0]
    for name in found:
        one, two = (
            read_metrics(tmp_path / each / name / runs.METRICS) for each in ("whole", "two")
        )
        assert [x["loss"] for x in two] == pytest.approx([x["loss"] for x in one], rel=0.02)


@pytest.mark.parametrize("prompts", [(), ("cat",)])
def test_a_lora_that_goes_on_is_its_own_teacher(pretrained, clips, tmp_path, prompts):
    data = {"data": {"sizes": [(48, 80)], "frames": [5]}, "learning_rate": 0.05, "tune": "lora"}
    train(clips, tmp_path / "style", distilling(pretrained, data))
    every_key = {"attention": {"keep": 0.9999}, "steps": 1, "distil": True}
    given = distilling(tmp_path / "style", every_key)
    train(None if prompts else clips, tmp_path / "sparse", given, prompts=prompts)
    assert read_metrics(tmp_path / "sparse" / runs.METRICS)[0]["loss"] < 1e-4


def test_a_run_opens_after_its_copy_for_comfyui_was_moved_away(pretrained, tmp_path):
    train(None, run := tmp_path / "run", distilling(pretrained), prompts=["cat"])
    before = load_sampler(str(run)).pipeline.transformer.state_dict()
    (run / parts.COMFYUI_LORA).rename(tmp_path / "sparse.safetensors")
    torch.testing.assert_close(load_sampler(str(run)).pipeline.transformer.state_dict(), before)
    (run / "foveate.safetensors").unlink()
    with pytest.raises(ValueError, match=r"foveate\.safetensors is missing"):
        load_sampler(str(run))


@on_cpu
def test_generating_fuses_a_distilled_lora_unless_the_weights_are_rounded(pretrained, tmp_path):
    train(None, tmp_path, distilling(pretrained, {"learning_rate": 0.05}), prompts=["cat"])
    pipe, given = WanPipeline.from_pretrained(pretrained), wans.inputs()
    plain = pipe.transformer(**given).sample
    pipe.load_lora_weights(tmp_path)
    fused, rounded = (
        load_sampler(str(tmp_path), fp8=x).pipeline.transformer for x in (False, True)
    )
    assert not any("lora" in name for name in fused.state_dict())
    assert any("lora" in name for name in rounded.state_dict())
    torch.testing.assert_close(got := fused(**given).sample, pipe.transformer(**given).sample)
    assert not torch.allclose(got, plain, atol=1e-4)


def test_the_rate_decays_over_the_steps_that_are_asked_for_unless_it_is_given(pretrained):
    given = {"model": str(pretrained), "distil": True, "steps": 300}
    usual, own = (new_job(given | x).settings for x in ({}, {"learning_rate": 2e-5}))
    assert [learning_rate(usual, step) for step in (100, 201)] == pytest.approx([1e-3, 5e-4])
    assert learning_rate(own, 100) == 2e-5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "tiny"}, "needs a trained --model"),
        ({"attention": {"dispatch": "dense"}}, "needs sparse attention"),
        ({"sampling": {"height": 50}}, "multiple of 16"),
        ({"sampling": {"scheduler": "quick"}}, "a class of diffusers"),
    ],
)
def test_what_cannot_be_distilled_is_named(pretrained, tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        train(None, tmp_path, distilling(pretrained, change), prompts=["cat"])


@on_cpu
def test_a_distilled_run_is_compared_with_the_original_at_the_runs_schedule(pretrained, tmp_path):
    own = {"learning_rate": 0.05, "sampling": {"shift": 2.0}}
    train(None, run := tmp_path / "run", distilling(pretrained, own), prompts=["cat"])
    subject = load_subject(str(run), ["red"], 0, {})
    results = compare_subject(subject, subject.config, Variant(), tmp_path / "compare")
    original = load_sampler(str(pretrained), shift=2.0)
    want = original(original.request(prompt="red", frames=9, height=48, width=80, steps=3))
    with subject.accelerated(subject.config, Variant()):
        got = subject.cases[0].video()
    assert results["mean"]["psnr"] == pytest.approx(psnr(want, got))
    assert results["mean"]["psnr"] != pytest.approx(psnr(subject.cases[0].video(), got))

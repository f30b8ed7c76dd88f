"""Training over frozen weights that are stored in FP8 or on the host, beside plain training."""

import diffusers
import pytest
import torch
from diffusers.hooks.group_offloading import ModuleGroup
from safetensors.torch import load_file

import foveate
from foveate.data import runs
from foveate.devices import best_device
from foveate.integrations.apply import known_model_of
from foveate.train import memory, weights
from foveate.train.adapters import add_lora
from foveate.train.settings import merged, new_job
from foveate.train.step import Batch, loss_and_gradients
from foveate.train.trainer import train
from tests import wans, zoo
from tests.train.test_distilling import distilling as quick
from tests.train.test_trainer import on_cpu

FP8 = torch.float8_e4m3fn
CLIPS = {"tune": "lora", "data": {"sizes": [(48, 80)], "frames": [5]}, "learning_rate": 0.01}


@pytest.fixture
def away(monkeypatch):
    """The groups that are on the host. On a CPU their weights are NaN, so that a read shows."""
    held = {}

    def offload(group):
        if group not in held:
            held[group] = [weight.data for weight in group.parameters]
            for weight in group.parameters:
                weight.data = torch.full_like(weight, torch.nan)

    def onload(group):
        for weight, values in zip(group.parameters, held.pop(group), strict=True):
            weight.data = values.clone()

    monkeypatch.setattr(ModuleGroup, "offload_", offload)
    monkeypatch.setattr(ModuleGroup, "onload_", onload)
    return held


def lora_of(run, given, clips, prompts=()):
    train(clips, run, given, prompts=prompts)
    return load_file(run / runs.LORA)


@on_cpu
@pytest.mark.parametrize("prompts", [(), ("cat",)])
def test_streamed_weights_train_the_same_lora(pretrained, clips, tmp_path, away, prompts):
    given = merged(quick(pretrained, CLIPS), {"attention": {"dispatch": "sparse"}})
    clips = None if prompts else clips
    want = lora_of(tmp_path / "plain", given, clips, prompts)
    assert not away
    lora_of(tmp_path / "streamed", given | {"offload": "activations", "steps": 2}, clips, prompts)
    got = lora_of(tmp_path / "streamed", given | {"offload": "all"}, clips, prompts)
    torch.testing.assert_close(got, want)
    assert len(away) == 2 * 10  # every linear layer of both blocks has gone back


@on_cpu
@pytest.mark.parametrize("offload", ["none", "all"])
def test_fp8_trains_as_a_model_whose_weights_were_rounded(pretrained, tmp_path, away, offload):
    pipe = diffusers.WanPipeline.from_pretrained(pretrained)
    for layer in pipe.transformer.blocks.modules():
        for weight in layer.parameters() if isinstance(layer, torch.nn.Linear) else ():
            weight.data = weight.data.to(FP8).float()
    pipe.save_pretrained(rounded := tmp_path / "rounded")
    want = lora_of(tmp_path / "plain", quick(rounded), None, ["cat"])
    given = quick(pretrained, {"fp8": True, "offload": offload})
    torch.testing.assert_close(lora_of(tmp_path / "fp8", given, None, ["cat"]), want)


@pytest.mark.parametrize(
    "options", [{"fp8": True}, {"offload": "all"}, {"fp8": True, "offload": "all"}]
)
def test_after_a_backward_pass_every_frozen_layer_is_stored_small_again(pretrained, options):
    job = new_job({"model": str(pretrained), "tune": "lora", **options})
    model = weights.build(job, None, device := best_device())
    loss_and_gradients(model, [Batch(wans.inputs(device=device), foveate.distillation_loss)])
    for name, weight in model.blocks.named_parameters():
        is_large = ".base_layer." in name
        assert (weight.dtype == FP8) == (is_large and job.settings.fp8), name
        assert weight.device.type == ("cpu" if is_large and "offload" in options else device.type)
        assert (weight.grad is not None) == (".lora_" in name)


def test_a_block_that_ends_in_a_linear_layer_puts_that_back_too(away):
    model, given = zoo.build("WanVACE")
    add_lora(model.requires_grad_(False), known := known_model_of(model), runs.Lora(rank=2))
    memory.to_device_streamed(model, known.blocks(model).values(), torch.device("cpu"))
    memory.recompute_blocks(model)
    streamed = len(away)
    model(**given).sample.sum().backward()
    assert len(away) == streamed > 0


def test_no_weight_is_copied_back_to_the_host(away):
    model, given = zoo.build("Wan")
    add_lora(model.requires_grad_(False), known := known_model_of(model), runs.Lora(rank=2))
    places = {weight.data_ptr() for weight in model.parameters()}
    memory.to_device_streamed(model, known.blocks(model).values(), torch.device("cpu"))
    model(**given)
    assert away and all(x.data_ptr() in places for held in away.values() for x in held)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"fp8": True, "tune": "full"}, "for frozen weights"),
        ({"offload": "all", "compile": True}, "cannot compile"),
        ({"offload": "activations", "checkpointing": False}, "only with checkpointing"),
        ({"offload": "group"}, "'none', 'activations' or 'all'"),
    ],
)
def test_settings_that_cannot_save_memory_are_named(pretrained, change, cause):
    with pytest.raises(ValueError, match=cause):
        new_job({"model": str(pretrained), "tune": "lora", **change})

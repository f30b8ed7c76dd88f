"""MiniMax-H3 as it is published: with a second transformer, which only references use."""

import json
import shutil

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import MiniMaxH3ImageReference
from PIL import Image

import foveate
from foveate.data import runs
from foveate.fidelity import psnr
from foveate.generate.loading import load_subject
from foveate.runtime import stored
from foveate.runtime.model import Variant
from tests import checkpoints
from tests.release.store import command
from tests.train import test_distil
from tests.train.test_trainer import on_cpu
from tests.train.test_whole_pipelines import write_pictures

pytestmark = on_cpu
SIZE = {"num_frames": 124, "height": 64, "width": 64, "num_inference_steps": 3}
FLAGS = "--size 64x64 --frames 124 --sampling-steps 3 --steps 2 --selector pooled"
QUICK = test_distil.QUICK | {"learning_rate": 0.5}
RED = Image.new("RGB", (64, 64), "red")
WITH_REFERENCE = {**SIZE, "prompt": "cat", "references": [MiniMaxH3ImageReference(image=RED)]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return checkpoints.save(checkpoints.h3, tmp_path_factory.mktemp("checkpoints") / "h3")


def load(model, workflow=None):
    pipe = diffusers.ModularPipeline.from_pretrained(str(model))
    pipe.load_components(workflow=workflow)
    return pipe


def video(pipe, request):
    seeded = {"generator": torch.Generator().manual_seed(0), "output_type": "pt"}
    frames = pipe(**request, **seeded, output="videos")[0]
    return (255 * frames.permute(0, 2, 3, 1)).round().byte()


def test_a_hub_id_is_distilled_from_pictures_without_the_second_transformer(
    model, tmp_path, monkeypatch, hub_snapshot
):
    snapshot = hub_snapshot("some/h3")
    shutil.copytree(model, snapshot, ignore=shutil.ignore_patterns("transformer_ref"))
    index = snapshot / "modular_model_index.json"
    index.write_text(index.read_text().replace(json.dumps(str(model)), '"some/h3"'))
    shutil.copy(index, snapshot / "model_index.json")  # the published one has both
    for part in ("processor", "tokenizer"):  # the cache also notes which files the hub lacks
        (absent := snapshot.parents[1] / ".no_exist" / snapshot.name / part).mkdir(parents=True)
        (absent / "config.json").touch()
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")
    command(f"train --images pictures --model some/h3 --out run {FLAGS}")
    RED.save("red.png")
    subject = load_subject("run", ["red"], 0, {"image": "red.png"})
    with subject.accelerated(subject.config, Variant()):
        got = subject.cases[0].video()

    pipe = load(model)
    pipe.load_lora_weights("run")
    with foveate.apply(pipe, "run") as handle:
        assert psnr(video(pipe, {**SIZE, "prompt": "red", "image": RED}), got) > 60
        assert handle.report().sparse_calls


def test_any_lora_goes_into_the_first_transformer_without_being_told(model, tmp_path):
    foveate.distil(load(model), [{**SIZE, "prompt": "cat"}], tmp_path / "lora", **QUICK)
    file = shutil.copy(tmp_path / "lora" / runs.LORA, tmp_path / "style.safetensors")
    assert load_subject(str(model), ["red"], 0, {}, lora=[file]).pipeline.transformer.peft_config


@pytest.mark.parametrize(("workflow", "options"), [("ref2va", {}), (None, {"transformer": 2})])
def test_references_distil_the_second_transformer(model, tmp_path, workflow, options):
    foveate.distil(load(model, workflow), [WITH_REFERENCE], tmp_path, **QUICK, **options)
    videos = []
    for pipe in (load(model, "ref2va"), load(model)):
        with foveate.apply(pipe, tmp_path) as handle:
            untrained = video(pipe, WITH_REFERENCE)
            pipe.load_lora_weights(str(tmp_path), load_into_transformer_ref=True)
            videos.append(video(pipe, WITH_REFERENCE))
            assert handle.report().sparse_calls and not torch.equal(videos[-1], untrained)
            assert handle.state_dict()["transformer_ref.steps"] == 2
    assert torch.equal(*videos)


def test_the_state_of_both_transformers_loads_where_only_one_is(model, tmp_path):
    with foveate.apply(load(model)) as handle:
        steps = {"steps": torch.tensor(3), "transformer_ref.steps": torch.tensor(5)}
        stored.write(tmp_path, handle.config, handle.state_dict() | steps)
    assert foveate.apply(load(model, "t2va"), tmp_path).state_dict()["steps"] == 3
    assert foveate.apply(load(model, "ref2va"), tmp_path).state_dict()["transformer_ref.steps"] == 5

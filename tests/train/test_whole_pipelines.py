"""`foveate train` on pipelines that it has no description of, and on pictures with prompts."""

import json
import shutil

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from foveate import ranks
from foveate.data import parts, runs
from foveate.fidelity import psnr
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_subject
from foveate.runtime.model import Variant
from foveate.train.metrics import read_metrics
from foveate.train.recording import RecordedCall
from foveate.train.report import write_report
from foveate.train.settings import merged
from foveate.train.trainer import train
from tests import checkpoints, families, processes
from tests.release.store import command
from tests.train.test_distilling import distilling, place_among
from tests.train.test_trainer import on_cpu

pytestmark = on_cpu
SKIPPED_BLOCKS = "spatio_temporal_guidance_blocks=[1]"  # the default names a block that it lacks
SAMPLING = {
    "ltx2": {"frames": 33, "height": 128, "width": 160, "arguments": [SKIPPED_BLOCKS]},
    "hunyuan_15": {"frames": 9, "height": 96, "width": 128, "guidance": 1},
    "h3": {"frames": 124, "height": 64, "width": 64},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {name: checkpoints.save(getattr(checkpoints, name), root / name) for name in SAMPLING}


def job(folders, name, *more):
    own = {"sampling": SAMPLING[name], "learning_rate": 0.02, "steps": 2}
    return merged(distilling(folders[name], own), *more)


def in_diffusers(folder, lora=None):
    """The video of the prompt "red" at seed 0, with nothing of Foveate's."""
    name, sampling = folder.name, SAMPLING[folder.name]
    call = {"num_frames": sampling["frames"], "height": sampling["height"], "prompt": "red"}
    call |= {"width": sampling["width"], "num_inference_steps": 3, "output_type": "pt"}
    call |= {"generator": torch.Generator().manual_seed(0)}
    if name == "h3":
        (pipe := diffusers.ModularPipeline.from_pretrained(str(folder))).load_components()
        call |= {"output": "videos"}
    else:
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    if name == "hunyuan_15":
        pipe.guider = pipe.guider.new(guidance_scale=1)
        if lora:
            pipe.transformer.load_lora_adapter(lora, weight_name=runs.LORA)
    elif lora:
        pipe.load_lora_weights(str(lora))
    call |= {"spatio_temporal_guidance_blocks": [1]} if name == "ltx2" else {}
    frames = pipe(**call)[0] if name == "h3" else pipe(**call).frames[0]
    return (255 * frames.permute(0, 2, 3, 1)).round().byte()


@pytest.mark.parametrize("name", SAMPLING)
def test_the_run_generates_as_its_lora_does_in_diffusers(folders, name, tmp_path):
    train(None, run := tmp_path / "run", job(folders, name), prompts=["red cat", "blue"])
    assert read_metrics(run / runs.METRICS)[-1]["keep"] < 1 and (run / parts.COMFYUI_LORA).is_file()
    subject, original = load_subject(str(run), ["red"], 0, {}), in_diffusers(folders[name])
    got = subject.cases[0].video()
    assert psnr(in_diffusers(folders[name], run), got) > 10 + psnr(original, got)
    assert (subject.config.keep, subject.config.dispatch) == (0.1, "trained")
    results = compare_subject(subject, subject.config, Variant(), tmp_path / "compare")
    with subject.accelerated(subject.config, Variant()):
        assert results["mean"]["psnr"] == pytest.approx(psnr(original, subject.cases[0].video()))


def test_the_commands_distil_from_pictures_and_make_a_page(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "pictures")
    line = f"train --images pictures --model {folders['ltx2']} --out run --size 128x160 --frames 33"
    line += f" --pipeline LTX2ImageToVideoPipeline --argument {SKIPPED_BLOCKS} --sampling-steps 2"
    command(f"{line} --argument image_crf=0 --steps 2")
    command("train --images pictures --out run --steps 3")
    command("generate run --prompt red --image pictures/0.png --out a.mp4")
    write_report(tmp_path / "run", tmp_path / "page.html", image="pictures/0.png")
    assert "<video" in (tmp_path / "page.html").read_text("utf-8")
    with pytest.raises(ValueError, match="--image"):
        write_report(tmp_path / "run", tmp_path / "page.html")


def write_pictures(folder):
    folder.mkdir()
    for number, colour in enumerate(("red", "blue")):
        Image.new("RGB", (90, 70), colour).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"{colour} cat")
    return folder


@pytest.mark.parametrize("family", [families.wan_image, families.wan_per_token])
def test_wan_is_distilled_on_each_pictures_own_calls(family, tmp_path, monkeypatch):
    (pipe := families.build(family)).save_pretrained(model := tmp_path / "model")
    ours, theirs, real = [], [], RecordedCall.example
    monkeypatch.setattr(RecordedCall, "example", lambda *x: ours.append(real(*x)) or ours[-1])
    given, pictures = distilling(model, {"sampling": {"guidance": 1}}), tmp_path / "pictures"
    with pytest.raises(ValueError, match="give --images in place of --prompts"):
        train(None, tmp_path / "run", given, prompts=["cat"])
    train(None, tmp_path / "run", given, images=write_pictures(pictures))
    pipe.transformer.register_forward_hook(lambda *x: theirs.append(x[2:]), with_kwargs=True)
    for seed, colour in enumerate(("red", "blue"), 2**32):
        call = {"num_inference_steps": 3, "guidance_scale": 1, "output_type": "latent"}
        call |= {"generator": torch.Generator().manual_seed(seed), **families.SIZE}
        pipe(Image.new("RGB", (80, 48), colour), f"{colour} cat", **call)
    assert {place_among(theirs, call) // 3 for call in ours} == {0, 1}
    recordings = set((tmp_path / "run" / runs.CACHE).rglob("*.safetensors"))
    Image.new("RGB", (90, 70), "green").save(pictures / "0.png")
    train(None, tmp_path / "run", given, images=pictures)
    assert len(set((tmp_path / "run" / runs.CACHE).rglob("*.safetensors")) - recordings) == 1


def test_all_weights_are_distilled_and_the_run_can_be_distilled_again(folders, tmp_path):
    full = {"tune": "full", "steps": 2}
    train(None, first := tmp_path / "first", job(folders, "hunyuan_15", full), prompts=["cat"])
    used = load_subject(str(first), ["red"], 0, {}).pipeline.transformer.state_dict()
    (file,) = first.glob("transformer/*.safetensors")
    torch.testing.assert_close(dict(used), load_file(file))
    train(None, second := tmp_path / "second", {"model": str(first), "steps": 1}, prompts=["cat"])
    assert load_subject(str(second), ["red"], 0, {}).cases[0].video().shape == (9, 96, 128, 3)


def test_a_modular_pipeline_may_keep_its_parts_elsewhere(folders, tmp_path):
    (model := tmp_path / "model").mkdir()
    shutil.copy(folders["h3"] / "modular_model_index.json", model)
    train(None, tmp_path / "run", job(folders, "h3", {"model": str(model)}), prompts=["cat"])
    assert (tmp_path / "run" / runs.LORA).is_file()


def test_an_argument_may_be_a_text_that_is_too_long_for_a_path(folders, tmp_path):
    sampling = {"arguments": [SKIPPED_BLOCKS, "negative_prompt=" + "blue " * 80]}
    train(None, tmp_path, job(folders, "ltx2", {"sampling": sampling}), prompts=["cat"])
    assert (tmp_path / runs.LORA).is_file()


def in_ranks(folder, given):
    with ranks.launched(120):
        train(None, folder, given | {"accumulate": 1}, prompts=["cat", "red", "blue"])


def test_two_ranks_train_as_one_does_although_some_calls_skip_attention(folders, tmp_path):
    given = job(folders, "ltx2", {"accumulate": 2, "steps": 8, "learning_rate": 1e-3})
    train(None, tmp_path / "one", given, prompts=["cat", "red", "blue"])
    assert processes.as_ranks(2, in_ranks, tmp_path / "two", given) == [0, 0]
    one, two = (read_metrics(tmp_path / each / runs.METRICS) for each in ("one", "two"))
    assert [x["loss"] for x in two] == pytest.approx([x["loss"] for x in one], rel=0.02)


def test_mistakes_are_named_from_the_index_alone(folders, clips, tmp_path):
    (model := tmp_path / "model").mkdir()
    index = json.loads((folders["ltx2"] / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index))
    given, run = {"model": str(model)}, tmp_path / "run"
    for distil in (False, True):
        with pytest.raises(ValueError, match="distil this model without clips"):
            train(clips, run, given | {"distil": distil})
    with pytest.raises(ValueError, match="has no transformer_2"):
        train(None, run, given | {"transformer": 2}, prompts=["cat"])
    with pytest.raises(ValueError, match=r"pictures alone, and .*\.mp4"):
        train(None, run, given, images=clips)
    with pytest.raises(ValueError, match=r"takes no --image.*--pipeline"):
        train(None, run, given, images=write_pictures(tmp_path / "pictures"))
    from_image = {"sampling": {"pipeline": "LTX2ImageToVideoPipeline"}}
    with pytest.raises(ValueError, match="or --images when distilling"):
        train(None, run, given | from_image, prompts=["cat"])
    (tmp_path / "pictures" / "1.png").write_bytes(b"no picture")
    with pytest.raises(ValueError, match=r"1\.png cannot be read"):
        train(None, run, given, images=tmp_path / "pictures")

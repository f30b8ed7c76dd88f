"""Checkpoints that are damaged, were saved with leftovers, or cannot take a size."""

import shutil

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import foveate
from foveate.generate.loading import load_subject
from foveate.pipelines import spec_for
from foveate.pipelines.schedulers import rescheduled
from foveate.train.settings import new_job
from tests import families, wans

SIZE = {"frames": 5, "height": 32, "width": 48, "steps": 1}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def generate(model, video=SIZE, **options):
    return load_subject(str(model), ["red"], 0, video, **options).cases[0].video()


@pytest.mark.parametrize("options", [{}, {"pipeline": "WanPipeline"}])
def test_any_cut_file_that_is_needed_is_named(pretrained, tmp_path, options):
    folder = shutil.copytree(pretrained, tmp_path / "model")
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    assert len(files) >= 9
    for file in files:
        whole = file.read_bytes()
        cut(file)
        with pytest.raises((ValueError, OSError), match=str(file.relative_to(folder))):
            generate(folder, **options)
        file.write_bytes(whole)
    save_file({"x": torch.ones(99)}, unused := folder / "vae/unused.safetensors")
    cut(unused)
    assert len(generate(folder, **options)) == 5


def test_a_cut_lora_or_single_file_is_named(pretrained, tmp_path):
    save_file({"x": torch.ones(99)}, file := tmp_path / "pytorch_lora_weights.safetensors")
    cut(file)
    (gguf := tmp_path / "a.gguf").write_bytes(b"GGUF\3\0\0\0\1")
    for options, named in (
        ({"lora": [str(file)]}, file),
        ({"lora": [str(tmp_path / "folder")]}, tmp_path / "folder" / file.name),
        ({"transformer_file": [file]}, file),
        ({"transformer_file": [gguf]}, gguf),
    ):
        named.parent.mkdir(exist_ok=True)
        named.write_bytes(named.read_bytes() if named.exists() else file.read_bytes())
        with pytest.raises(ValueError, match=f"{named} is damaged"):
            generate(pretrained, **options)


UNIPC = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


@pytest.mark.parametrize("now_euler", [True, False])
def test_keys_of_an_earlier_scheduler_change_no_shift(tmp_path, now_euler):
    euler, unipc = diffusers.FlowMatchEulerDiscreteScheduler, diffusers.UniPCMultistepScheduler
    pipe = wans.whole_pipeline()
    if now_euler:
        pipe.scheduler = euler.from_config(unipc(**UNIPC, flow_shift=3.0).config, shift=8.0)
    else:
        pipe.scheduler = unipc.from_config(euler(shift=3.0).config, **UNIPC, flow_shift=8.0)
    pipe.save_pretrained(tmp_path)
    assert spec_for(str(tmp_path)).noise_defaults()["shift"] == 8
    other = rescheduled(pipe.scheduler, (unipc if now_euler else euler).__name__, None)
    other.set_timesteps(101)
    assert float(other.sigmas[50]) == pytest.approx(8 / 9, abs=0.01)


def test_a_size_beyond_the_tables_of_positions_is_refused_in_one_line(tmp_path):
    families.build(families.cogvideox_1_5).save_pretrained(tmp_path)
    portrait, message = SIZE | {"frames": 9, "height": 80}, "height of 48 .* size 80x48"
    for options in ({}, {"pipeline": "CogVideoXPipeline"}):
        with pytest.raises(ValueError, match=message):
            generate(tmp_path, portrait, **options)
    with pytest.raises(ValueError, match=message):
        new_job({"model": str(tmp_path), "data": {"sizes": [(80, 48)]}})
    assert new_job({"model": str(tmp_path)}).settings.data.sizes == ((48, 80),)


def test_a_comparison_removes_what_a_killed_one_left(tmp_path):
    for folder in ("", "dense", "foveate"):
        (left := tmp_path / folder / ".partial-x").mkdir(parents=True)
        (left / "half.mp4").touch()
    request = {"prompt": "red", "num_frames": 5, "height": 32, "width": 32}
    foveate.compare(wans.whole_pipeline(), [request | {"num_inference_steps": 1}], tmp_path)
    assert not [*tmp_path.rglob(".partial-*")]

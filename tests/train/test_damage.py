"""What is stored is checked when it is read."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import foveate
from foveate import files
from foveate.data import runs
from foveate.generate.loading import load_sampler
from foveate.train import checkpoint
from foveate.train.trainer import train
from tests import wans
from tests.jobs import SETTINGS

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def flip(path):
    raw = path.read_bytes()
    path.write_bytes(raw[:-1] + bytes([raw[-1] ^ 1]))


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.mark.parametrize("name", [WEIGHTS, "foveate.safetensors", runs.CODEC])
def test_a_damaged_or_missing_part_of_a_run_is_named(copied, name):
    flip(copied / name)
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        load_sampler(str(copied))
    (copied / name).unlink()
    with pytest.raises((ValueError, OSError), match=name):
        load_sampler(str(copied))


def test_a_saved_handle_is_checked_and_one_with_no_digest_opens(tmp_path):
    model, path = wans.transformer(), tmp_path / "foveate.safetensors"
    foveate.apply(model, keep=0.25, cache_gib=3.0).save(tmp_path)
    tensors, metadata = load_file(path), files.read_metadata(path, "foveate-attention", 1)
    tensors = {name: x.clone() for name, x in tensors.items()}
    path.write_bytes(path.read_bytes().replace(b"0.25", b"0.75"))
    with pytest.raises(ValueError, match="is damaged"):
        foveate.apply(model, tmp_path)
    save_file(tensors, path, metadata)
    assert foveate.apply(model, tmp_path).config == foveate.Config(keep=0.25)


def test_a_resume_falls_back_from_a_damaged_checkpoint_and_remakes_the_cache(clips, copied, capsys):
    train(clips, copied, {"steps": 7})
    want = {name: x.clone() for name, x in load_file(copied / WEIGHTS).items()}
    flip(next(checkpoint.latest(copied).glob("shards/*.safetensors")))
    for entry in (copied / runs.CACHE).rglob("*.safetensors"):
        flip(entry)
    train(clips, copied, {})
    said = capsys.readouterr().err
    assert "is damaged" in said and "resumes from step-6" in said
    assert (copied / "checkpoints/damaged-step-7").is_dir()
    torch.testing.assert_close(load_file(copied / WEIGHTS), want, rtol=0, atol=1e-3)


def test_a_kill_while_exporting_never_mixes_two_steps(clips, copied, monkeypatch):
    replace = Path.replace

    def killed(self, target):
        if Path(target).name == runs.TRANSFORMER:
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", killed)
        train(clips, copied, {"steps": 7})
    with pytest.raises(FileNotFoundError, match="has not finished"):
        load_sampler(str(copied))
    train(clips, copied, {})
    assert load_sampler(str(copied)).saved == [copied]


def test_a_base_that_changed_is_said_and_one_that_moved_can_be_given_again(
    clips, copied, tmp_path, capsys
):
    lora = tmp_path / "lora"
    train(clips, lora, {**SETTINGS, "model": str(copied), "steps": 1, "tune": "lora"})
    moved = copied.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="new place as --model"):
        train(clips, lora, {"steps": 2})
    train(clips, lora, {"steps": 2, "model": str(moved)})
    load_sampler(str(lora))
    assert "has changed since" not in capsys.readouterr().err

    train(clips, moved, {"steps": 7})
    load_sampler(str(lora))
    assert "moved has changed since" in capsys.readouterr().err
    with pytest.raises(ValueError, match="has changed since"):
        train(clips, lora, {"steps": 3})

    half = tmp_path / "half.safetensors"
    half.write_bytes((lora / runs.LORA).read_bytes()[:-999])
    with pytest.raises(ValueError, match=r"half\.safetensors is damaged"):
        load_sampler(str(moved), half)


def test_modes_follow_the_umask(clips, tmp_path):
    before = os.umask(0o002)
    try:
        train(clips, tmp_path / "run", {**SETTINGS, "steps": 1})
    finally:
        os.umask(before)
    paths = (path for path in (tmp_path / "run").rglob("*") if path.name != ".lock")
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {
        (True, 0o775),
        (False, 0o664),
    }

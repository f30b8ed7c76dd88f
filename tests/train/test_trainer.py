import shutil

import filelock
import pytest
import torch
from diffusers import WanTransformer3DModel

from foveate import Config, runs
from foveate.train import trainer
from foveate.train.metrics import read_metrics
from foveate.train.trainer import train

ATTENTION = Config(keep=0.25, dispatch="sparse")
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats to the bit")


def weights(run):
    return WanTransformer3DModel.from_pretrained(run / "transformer").state_dict()


def contents(run):
    return {f: f.read_bytes() for f in run.rglob("*") if f.is_file() and f.name != ".lock"}


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_the_loss_falls(clips, tmp_path):
    train(clips, tmp_path, ATTENTION, "tiny", steps=75)
    lines = read_metrics(tmp_path / runs.METRICS)
    assert lines[-2]["loss"] < 0.7 * lines[0]["loss"]
    assert [line["tokens"] for line in lines] == [32, 32, 32, 512]
    assert lines[0]["attention"] == "dense" != lines[-1]["attention"]


@on_cpu
@pytest.mark.parametrize("fails_at", [2, 5, 6])
def test_an_interrupted_run_resumes_to_the_same_weights(
    clips, run, tmp_path, monkeypatch, fails_at
):
    draw = trainer.Batches.draw

    def failing(self, step, *size):
        if step == fails_at:
            raise KeyboardInterrupt
        return draw(self, step, *size)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "_STEPS_PER_LINE", 1)
        patch.setattr(trainer, "_SECONDS_PER_CHECKPOINT", 0)
        patch.setattr(trainer.Batches, "draw", failing)
        train(clips, tmp_path, ATTENTION, "tiny", steps=6)
    train(clips, tmp_path, ATTENTION, "tiny", steps=6)
    torch.testing.assert_close(weights(tmp_path), weights(run), rtol=0, atol=0)


def test_a_finished_run_stays_as_it_is_and_more_steps_extend_it(clips, copied):
    before = contents(copied)
    train(clips, copied, ATTENTION, "tiny")
    assert contents(copied) == before
    train(clips, copied, ATTENTION, "tiny", steps=8)
    assert [line["step"] for line in read_metrics(copied / runs.METRICS)] == [4, 6, 8]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "started with seed=0, not 1"),
        ({"attention": Config(keep=0.5, dispatch="sparse")}, "started with keep=0.25"),
        ({"preset": "small"}, "started with model=tiny"),
        ({"preset": "huge"}, "the presets are tiny, small"),
        ({"steps": 3}, "6 steps already"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(clips, copied, change, cause):
    before = contents(copied)
    with pytest.raises(ValueError, match=cause):
        train(clips, copied, **{"attention": ATTENTION, "preset": "tiny", **change})
    assert contents(copied) == before


def test_other_clips_are_refused_but_the_same_ones_may_move(clips, copied, tmp_path):
    moved = shutil.copytree(clips, tmp_path / "moved")
    train(moved, copied, ATTENTION, "tiny")
    (moved / "metadata.csv").write_text("file_name,caption\nred_circle.mp4,Another\n")
    with pytest.raises(ValueError, match="other clips or captions"):
        train(moved, copied, ATTENTION, "tiny")


def test_a_folder_of_other_files_and_a_second_process_are_refused(clips, copied):
    with pytest.raises(FileExistsError, match="is not a run"):
        train(clips, clips, ATTENTION, "tiny")
    with filelock.FileLock(copied / ".lock"), pytest.raises(OSError, match="another process"):
        train(clips, copied, ATTENTION, "tiny")


def test_a_loss_that_is_not_finite_spares_the_checkpoint(clips, copied, monkeypatch):
    before = (copied / runs.CHECKPOINT).read_bytes()
    monkeypatch.setattr(trainer, "train_step", lambda *_: torch.tensor(torch.nan))
    with pytest.raises(FloatingPointError, match="the loss is nan at step 8"):
        train(clips, copied, ATTENTION, "tiny", steps=8)
    assert (copied / runs.CHECKPOINT).read_bytes() == before

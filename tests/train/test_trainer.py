import json
import shutil

import filelock
import pytest
import torch
from diffusers import WanTransformer3DModel
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from foveate.data import runs
from foveate.data.video import read_video, write_video
from foveate.train import checkpoint, loop
from foveate.train.batches import Batches
from foveate.train.metrics import read_metrics
from foveate.train.presets import PRESETS, hurried
from foveate.train.settings import merged, new_job, read_toml
from foveate.train.trainer import train
from tests.jobs import SETTINGS

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats to the bit")


def outcome(run):
    weights = WanTransformer3DModel.from_pretrained(run / "transformer").state_dict()
    return {**weights, **load_file(run / "foveate.safetensors")}


def contents(run):
    files = (f for f in run.rglob("*") if f.is_file() and runs.CACHE not in f.parts)
    # safetensors writes metadata in any order, which the list of digests then shows too.
    varying = ".lock", "foveate.safetensors", "parts.json"
    return {f: f.read_bytes() for f in files if f.name not in varying}


@pytest.fixture
def copied(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def test_the_loss_falls_through_short_windows_and_long_ones(clips, tmp_path):
    train(
        clips, tmp_path, merged(hurried("tiny", 50), {"compile": False, "data": SETTINGS["data"]})
    )
    lines = read_metrics(tmp_path / runs.METRICS)
    assert lines[-2]["loss"] < 0.8 * lines[0]["loss"]
    assert [line["tokens"] for line in lines] == [12, 12, 192]
    assert "recall" not in lines[0] and len(lines[-1]["sparsity"]) == 3


@on_cpu
def test_three_steps_and_three_more_equal_six_across_the_switch(clips, run, tmp_path):
    train(clips, tmp_path, {**SETTINGS, "steps": 3})
    train(clips, tmp_path, {"steps": 6})
    torch.testing.assert_close(outcome(tmp_path), outcome(run), rtol=0, atol=0)
    lines = read_metrics(tmp_path / runs.METRICS)
    assert [(line["stage"], line["attention"]) for line in lines] == [
        ([1] * 3, "dense"),
        ([2] * 3, "reference"),
    ]


@on_cpu
@pytest.mark.parametrize("fails_at", [3, 5])
def test_a_crash_around_the_short_windows_end_resumes_exactly(
    clips, tmp_path, monkeypatch, fails_at
):
    given = merged(SETTINGS, {"steps": 5, "short": {"steps": 2}, "log": {"checkpoint_every": 1}})
    split = Batches.split

    def failing(self, drawn, device):
        if drawn.step == fails_at:
            raise MemoryError
        return split(self, drawn, device)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Batches, "split", failing)
        train(clips, tmp_path / "a", given)
    for name in "ab":
        train(clips, tmp_path / name, given)
    torch.testing.assert_close(outcome(tmp_path / "a"), outcome(tmp_path / "b"), rtol=0, atol=0)
    assert len(list((tmp_path / "a" / runs.CHECKPOINTS).iterdir())) == 2


@on_cpu
def test_accumulation_equals_a_larger_batch_and_the_gradient_is_clipped(clips, tmp_path):
    given = merged(
        SETTINGS, {"steps": 1, "max_grad_norm": 0.01, "attention": {"dispatch": "dense"}}
    )
    moments = []
    for name in ("batch", "accumulate"):
        train(clips, tmp_path / name, {**given, name: 3})
        (file,) = checkpoint.latest(tmp_path / name).glob("shards/*.safetensors")
        moments.append({key: x for key, x in load_file(file).items() if key.startswith("exp_avg/")})
    torch.testing.assert_close(*moments, rtol=1e-3, atol=1e-9)
    assert torch.nn.utils.get_total_norm(moments[0].values()) == pytest.approx(0.001, rel=1e-3)


def test_validation_and_samples_are_logged_and_leave_training_alone(clips, tmp_path):
    given = merged(SETTINGS, {"data": {"frames": [4], "clip_frames": 8, "held_out": 2}})
    log = {"validate_every": 3, "sample_every": 5, "prompts": ["A new prompt"]}
    train(clips, tmp_path / "a", {**given, "log": log})
    lines = read_metrics(tmp_path / "a" / runs.METRICS)
    board = EventAccumulator(str(tmp_path / "a" / runs.TENSORBOARD)).Reload()
    for name in ("loss", "validation_loss"):
        want = [(line["step"], pytest.approx(line[name])) for line in lines]
        assert [(event.step, event.value) for event in board.Scalars(name)] == want
    assert [line["step"] for line in lines] == [3, 6] and board.Scalars("recall/block 2")
    assert len(read_video(tmp_path / "a/samples/step-5-1.mp4", 99, 16, 16)) == 4
    if not torch.cuda.is_available():
        train(clips, tmp_path / "b", {**given, "log": {"validate_every": 0}})
        torch.testing.assert_close(outcome(tmp_path / "a"), outcome(tmp_path / "b"), rtol=0, atol=0)


def test_a_run_trains_on_every_bucket_and_skips_a_corrupt_clip(tmp_path, capsys):
    shapes = {"wide": (4, 32, 64), "tall": (2, 48, 32)}
    for name, shape in shapes.items():
        write_video(tmp_path / f"clips/{name}.mp4", torch.randint(256, (*shape, 3)).byte(), 12)
    Image.new("RGB", (64, 32), "red").save(tmp_path / "clips/still.png")
    (tmp_path / "clips/corrupt.mp4").write_bytes(b"not a video")
    for name in (*shapes, "still", "corrupt"):
        (tmp_path / f"clips/{name}.txt").write_text(name)
    data = {"sizes": [(32, 64), (48, 32)], "frames": [2, 4]}
    given = merged(SETTINGS, {"steps": 9, "batch": 2, "data": data, "log": {"every": 1}})
    train(tmp_path / "clips", tmp_path / "run", given)
    assert {line["tokens"] for line in read_metrics(tmp_path / "run" / runs.METRICS)} == {8, 12, 32}
    assert "corrupt.mp4" in capsys.readouterr().err


def test_a_finished_run_stays_as_it_is(clips, copied):
    before = contents(copied)
    train(clips, copied, SETTINGS)
    assert contents(copied) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 1}, "started with seed=0, not 1"),
        ({"attention": {"mass": 0.5}}, "started with attention.keep=0.25"),
        ({"model": "small"}, "started with model=tiny"),
        ({"data": {"frames": [4]}}, "started with data.frames"),
        ({"steps": 3}, "6 steps already"),
    ],
)
def test_other_settings_are_refused_and_nothing_is_lost(clips, copied, change, cause):
    before = contents(copied)
    with pytest.raises(ValueError, match=cause):
        train(clips, copied, merged(SETTINGS, change))
    assert contents(copied) == before


def test_clips_may_move_or_be_mended_but_another_set_is_refused(clips, copied, tmp_path, capsys):
    moved = shutil.copytree(clips, tmp_path / "moved")
    train(moved, copied, SETTINGS)
    assert "have changed" not in capsys.readouterr().err
    write_video(moved / "red_circle.mp4", torch.zeros(16, 64, 128, 3, dtype=torch.uint8), 12)
    train(moved, copied, SETTINGS)
    assert "1 are changed or gone" in capsys.readouterr().err
    (moved / "metadata.csv").write_text("file_name,caption\nred_circle.mp4,Another\n")
    with pytest.raises(ValueError, match="other clips or captions"):
        train(moved, copied, SETTINGS)


def test_a_folder_of_other_files_and_a_second_process_are_refused(clips, copied):
    with pytest.raises(FileExistsError, match="is not a run"):
        train(clips, clips, SETTINGS)
    with filelock.FileLock(copied / ".lock"), pytest.raises(OSError, match="another process"):
        train(clips, copied, SETTINGS)


def spoil_loss(model, *_):
    return torch.tensor([torch.nan, 1.0])


def spoil_weights(model, *_):
    model.proj_out.bias.data[0] = torch.inf
    return torch.ones(2)


@pytest.mark.parametrize(
    ("step", "cause"), [(spoil_loss, "loss is nan at step 7"), (spoil_weights, "weights are not")]
)
def test_what_is_not_finite_spares_the_checkpoint(clips, copied, monkeypatch, step, cause):
    before, real = contents(copied / runs.CHECKPOINTS), loop.train_step
    monkeypatch.setattr(loop, "train_step", lambda *x: (real(*x), step(*x))[1])
    with pytest.raises(FloatingPointError, match=cause):
        train(clips, copied, {"steps": 7})
    assert contents(copied / runs.CHECKPOINTS) == before


def test_a_full_disk_spares_the_checkpoint(clips, copied):
    resource = pytest.importorskip("resource")
    before, limits = contents(copied / runs.CHECKPOINTS), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="the last checkpoint is untouched"):
            train(clips, copied, {"steps": 7})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(copied / runs.CHECKPOINTS) == before
    train(clips, copied, {})
    assert checkpoint.latest(copied).name == "step-7"


@pytest.mark.parametrize(
    "spoil", [lambda f: f.unlink(), lambda f: f.write_bytes(f.read_bytes()[:-9])]
)
def test_a_damaged_checkpoint_is_named(clips, copied, spoil):
    spoil(next(checkpoint.latest(copied).glob("shards/*.safetensors")))
    with pytest.raises(ValueError, match=r"step-6.* is (damaged|missing)"):
        train(clips, copied, {"steps": 7})


def test_no_stored_file_is_a_pickle(run):
    suffixes = {f.suffix for f in run.rglob("*") if f.is_file() and "tfevents" not in f.name}
    assert suffixes == {".json", ".jsonl", ".safetensors", ""}
    assert [f.name for f in run.rglob("*") if f.is_file() and not f.suffix] == [".lock"]
    assert json.loads((run / runs.RECIPE).read_text())["version"] == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("stepz = 3", "unknown setting stepz"),
        ("[data]\nsize = 3", "unknown setting data.size"),
        ("[attention]\nkep = 0.1", "unknown setting attention.kep"),
        ("[optimiser]\nrate = 1", "unknown setting optimiser"),
        ("steps = '3'", "steps is '3'"),
        ("batch = true", "batch is True"),
        ("learning_rate = nan", "learning_rate"),
        ("data = 3", "data is 3"),
        ("model = 3", "model must be text"),
        ("[attention]\nkeep = 2", "keep must be in"),
        ("steps = ", "not valid TOML"),
    ],
)
def test_a_mistake_in_a_config_is_named(tmp_path, text, cause):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        new_job(read_toml(tmp_path / "a.toml"))


def test_flags_override_a_config_which_overrides_the_model(tmp_path):
    text = "model = 'tiny'\nsteps = 5\nseed = 3\n[attention]\nmass = 0.5\n[data]\ncache = 'c'"
    (tmp_path / "a.toml").write_text(text, encoding="utf-16")
    found = new_job(merged(read_toml(tmp_path / "a.toml"), {"steps": 9, "seed": None})).settings
    assert (found.steps, found.seed, found.attention.keep, found.attention.mass) == (
        9,
        3,
        None,
        0.5,
    )
    assert found.data.cache == str(tmp_path / "c") and found.learning_rate == 2e-3


@pytest.mark.parametrize("name", ["0.8B", "2.7B", "30B"])
def test_the_large_presets_have_the_size_in_their_names(name):
    with torch.device("meta"):
        model = WanTransformer3DModel(**PRESETS[name].config(16, 4096))
    assert model.num_parameters() == pytest.approx(float(name[:-1]) * 1e9, rel=0.03)
    assert new_job({"model": name}).settings.checkpointing

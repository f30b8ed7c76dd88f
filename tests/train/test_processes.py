"""Training in real processes: signals, kills and several ranks."""

import itertools
import os
import shutil
import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

from foveate import cli, ranks
from foveate.data import runs
from foveate.train import checkpoint, loop
from foveate.train.metrics import read_metrics
from foveate.train.settings import merged
from foveate.train.trainer import train
from tests import processes
from tests.jobs import SETTINGS
from tests.train.test_trainer import on_cpu, outcome


def signalled(where, call, number, command):
    """Runs a command that signals itself after the `call`-th checkpoint's shards, or step."""
    owner, calls = {"save": checkpoint.dcp, "train_step": loop}[where], itertools.count(1)
    real = getattr(owner, where)

    def signalling(*arguments, **keywords):
        result = real(*arguments, **keywords)
        if next(calls) == call and os.environ.get("RANK", "1") == "1":
            os.kill(os.getpid(), number)
        return result

    setattr(owner, where, signalling)
    sys.argv = ["foveate", *map(str, command)]
    cli.main()


def train_all(folder, clips, jobs):
    with ranks.launched(120):
        for name, given in jobs:
            train(clips, folder / name, given)


@on_cpu
@pytest.mark.parametrize(
    ("where", "call", "number", "status", "saved"),
    [
        ("save", 2, signal.SIGKILL, -9, "step-2"),
        ("train_step", 3, signal.SIGTERM, 143, "step-3"),
    ],
)
def test_a_killed_or_terminated_run_resumes_exactly(
    clips, run, tmp_path, where, call, number, status, saved
):
    config, out = tmp_path / "a.toml", tmp_path / "run"
    config.write_text(
        "warm_up_steps = 2\n[attention]\nkeep = 0.25\nrecall = 0.3\n[log]\ncheckpoint_every = 2"
    )
    options = ["--out", out, "--model", "tiny", "--steps", 6, "--size", "48x64", "--config", config]
    assert processes.alone(signalled, where, call, number, ["train", clips, *options]) == status
    assert checkpoint.latest(out).name == saved
    assert bool(list(out.rglob(".partial-*"))) == (number == signal.SIGKILL)
    train(clips, out, {})
    torch.testing.assert_close(outcome(out), outcome(run), rtol=0, atol=0)
    steps = [line["step"] for line in read_metrics(out / runs.METRICS)]
    assert steps == sorted(set(steps)) and not list(out.rglob(".partial-*"))


@on_cpu
def test_three_ranks_train_as_one_process_does_and_checkpoints_pass_between_them(
    clips, pretrained, tmp_path
):
    data = {"frames": [4], "clip_frames": 8, "held_out": 1}
    # Every key is kept, since rounding could otherwise change a selection.
    given = merged(SETTINGS, {"data": data, "attention": {"keep": 0.9999}, "checkpointing": True})
    lora = {"model": str(pretrained), "tune": "lora", "lora": {"rank": 2}, "steps": 2}
    lora = merged(SETTINGS, lora, {"data": {"sizes": [(32, 64)], "frames": [5]}})
    for name, settings in (("one", given), ("up", {**given, "steps": 3}), ("lora-one", lora)):
        train(clips, tmp_path / name, {**settings, "accumulate": 3})
    sampled = {**given, "log": {"sample_every": 5, "prompts": ["red"], "checkpoint_every": 5}}
    jobs = [("three", sampled), ("up", {"steps": 6, "accumulate": 1}), ("lora", lora)]
    jobs.append(("context", {**given, "context": 3, "accumulate": 3}))
    assert processes.as_ranks(3, train_all, tmp_path, clips, jobs) == [0] * 3
    shutil.copytree(tmp_path / "three", tmp_path / "down")
    shutil.rmtree(checkpoint.latest(tmp_path / "down"))
    train(clips, tmp_path / "down", {"accumulate": 3})

    def weights(run):
        # The keys' biases get only rounding for a gradient, which Adam makes large.
        found = load_file(next((tmp_path / run / "transformer").glob("*.safetensors")))
        return torch.cat([x.flatten() for name, x in found.items() if "to_k.bias" not in name])

    want = read_metrics(tmp_path / "one" / runs.METRICS)[-1]
    for name in ("three", "up", "down", "context"):
        assert (weights(name) - weights("one")).abs().mean() < 1e-6, name
        got = read_metrics(tmp_path / name / runs.METRICS)[-1]
        assert got["validation_loss"] == pytest.approx(want["validation_loss"], rel=1e-4)
        assert got["stage"] == [2] * 3
    assert (tmp_path / "three/samples/step-5-1.mp4").exists()
    loras = [load_file(tmp_path / name / runs.LORA) for name in ("lora", "lora-one")]
    torch.testing.assert_close(*loras, atol=1e-5, rtol=0)


@on_cpu
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(clips, tmp_path):
    command = ["train", clips, "--out", tmp_path, "--size", "32x32", "--frames", 2, "--steps", 99]
    statuses = processes.as_ranks(2, signalled, "train_step", 2, signal.SIGTERM, command)
    assert statuses == [143, 143] and checkpoint.latest(tmp_path).name == "step-2"


@pytest.mark.gpu
def test_compiled_and_sharded_training_runs_on_nccl(clips, pretrained, tmp_path):
    changes = {"compile": True, "checkpointing": True, "log": {"sample_every": 6, "every": 1}}
    given = merged(SETTINGS, changes, {"data": {"frames": [8], "clip_frames": 8}})
    lora = {"model": str(pretrained), "tune": "lora", "data": {"sizes": [(32, 64)], "frames": [5]}}
    jobs = [("a", {**given, "steps": 3}), ("a", given), ("lora", merged(SETTINGS, lora))]
    assert processes.as_ranks(1, train_all, tmp_path, clips, jobs) == [0]
    train(clips, tmp_path / "b", {**given, "compile": False})
    got, want = (read_metrics(tmp_path / name / runs.METRICS) for name in "ab")
    assert [x["loss"] for x in got] == pytest.approx([x["loss"] for x in want], rel=0.02)
    assert got[-1]["attention"] in ("hopper", "triton") and (tmp_path / "lora" / runs.LORA).exists()


@pytest.mark.parametrize(("allowed", "warns"), [("0", True), ("1000", False)])
def test_it_says_when_torchrun_would_kill_it_before_a_checkpoint(
    clips, tmp_path, monkeypatch, capsys, allowed, warns
):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", allowed)
    monkeypatch.setattr(loop, "_USUAL_GRACE", int(allowed))
    train(clips, tmp_path, {**SETTINGS, "steps": 1})
    assert (f"torchrun kills {allowed} s after" in capsys.readouterr().err) == warns

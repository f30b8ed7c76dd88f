import json
import shutil
import subprocess
import sys

import pytest
import torch

from foveate import cli
from foveate.data.runs import Recipe
from foveate.data.video import read_video
from foveate.fidelity import psnr
from foveate.train.presets import PRESETS
from tests import processes


@pytest.fixture
def foveate(monkeypatch, capsys, tmp_path):
    """Runs a command in `tmp_path`, and returns its exit value and its standard output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["foveate", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return call


def test_help_does_not_import_pytorch():
    command = [sys.executable, "-X", "importtime", "-m", "foveate", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "generate" in done.stdout and " torch\n" not in done.stderr


def test_the_demo_needs_no_clips(foveate, tmp_path, monkeypatch):
    for name, preset in PRESETS.items():
        data = {"sizes": [(48, 64)], "frames": [16]}
        smaller = preset._replace(blocks=1, settings={**preset.settings, "data": data})
        monkeypatch.setitem(PRESETS, name, smaller)
    code, said = foveate("demo", "--out", "made", "--steps", 4)
    report = json.loads((tmp_path / "made/demo.json").read_text())
    assert code == 0 and "PSNR" in said and report["training"]["steps"] == 4
    assert said.endswith("made/report.html\n")
    assert 'id="schedule"' in (tmp_path / "made/report.html").read_text("utf-8")
    assert len(read_video(tmp_path / "made/sample.mp4", 99, 16, 16)) >= 16


def test_data_lists_only_the_clips_that_would_be_used(foveate, clips, tmp_path):
    shutil.copytree(clips, tmp_path / "set")
    (tmp_path / "set/red_circle.mp4").write_bytes(b"broken")
    code, said = foveate("data", "set", "--model", "tiny", "--json")
    used = json.loads(said)["clips"]
    assert code == 0 and len(used) == 5
    assert used[0]["path"].endswith("yellow_square.mp4") and "yellow square" in used[0]["caption"]
    assert "all 18" in foveate("data", "set", "--model", "tiny")[1]


def test_train_stores_its_attention_settings(foveate, clips, tmp_path):
    options = ["--model", "tiny", "--steps", "2", "--mass", "0.5", "--no-tail"]
    assert foveate("train", clips, "--out", "run", *options)[0] == 0
    attention = Recipe.load(tmp_path / "run").settings.attention
    assert (attention.keep, attention.mass, attention.tail) == (None, 0.5, False)


def test_generate_writes_the_size_asked_for(foveate, run, tmp_path):
    options = ["--steps", "2", "--frames", "5", "--height", "32", "--width", "48", "--keep", "0.5"]
    code, said = foveate("generate", run, "--prompt", "red", "--out", "new/a.mp4", *options)
    assert code == 0 and "50.0% of all keys" in said
    assert len(read_video(tmp_path / "new/a.mp4", 99, 32, 48)) == 5


def test_a_video_too_large_for_memory_is_refused_at_once(foveate, run):
    size = ["--frames", 1024, "--height", 16384, "--width", 16384]
    message, _ = foveate("generate", run, "--prompt", "red", "--out", "a.mp4", *size)
    assert "3,072 GiB" in message and "\n" not in message


def command(*arguments):
    sys.argv = ["foveate", *map(str, arguments)]
    cli.main()


@processes.cpu_ranks
def test_two_ranks_generate_and_compare_as_one_process_does(foveate, run, tmp_path):
    options = [run, "--prompt", "red", "--steps", 2, "--out"]
    for name, one, two in (("generate", "1.mp4", "2.mp4"), ("compare", "1", "2")):
        assert foveate(name, *options, one)[0] == 0
        assert processes.as_ranks(2, command, name, *options, tmp_path / two) == [0, 0]
    assert psnr(*(read_video(tmp_path / f"{n}.mp4", 99, 48, 64) for n in "12")) > 35
    one, two = (json.loads((tmp_path / n / "compare.json").read_text()) for n in "12")
    assert two["ranks"] == 2 and two["mean"]["psnr"] == pytest.approx(one["mean"]["psnr"], abs=0.2)


def test_plan_projects_the_papers_scales_and_a_run(foveate, run):
    code, said = foveate("plan", "--papers", "--json")
    plans = json.loads(said)["projections"]
    assert code == 0 and max((p["ranks"], p["tokens"]) for p in plans) == (128, 520_000)
    for plan in plans:
        ulysses, ring, best, *ours = (row["step_seconds"] for row in plan["rows"])
        assert max(ours) <= best <= min(ulysses, ring)
    code, said = foveate("plan", "--model", run, "--ranks", 3, "--train")
    assert code == 0 and "projections" in said and "keep 0.25" in said and "dense ring" in said


@processes.cpu_ranks
def test_cluster_checks_every_layout_and_writes_a_file_that_plan_reads(foveate, tmp_path):
    file, options = tmp_path / "c.json", ["--grid", "2x16x16", "--heads", 2, "--head-dim", 16]
    assert processes.as_ranks(2, command, "cluster", "--out", file, *options) == [0, 0]
    assert json.loads(file.read_text())["nodes"] == [0, 0]
    assert "measured on CPU" in foveate("plan", "--cluster", file, "--ranks", 2)[1]


def test_compare_takes_a_file_of_prompts_and_names_videos_for_vbench(foveate, run, tmp_path):
    (tmp_path / "p.txt").write_bytes("a red cat\r\n\r\n../up/é\r\n".encode("utf-8-sig"))
    options = ["--prompts", "p.txt", "--samples", 2, "--steps", 1, "--frames", 2]
    assert foveate("compare", run, *options)[0] == 0
    names = json.loads((tmp_path / "compare/prompts.json").read_text())
    assert list(names)[:2] == ["a red cat-0.mp4", "a red cat-1.mp4"]
    assert list(names.values())[2:] == ["../up/é"] * 2
    for side in ("dense", "foveate"):
        assert {file.name for file in (tmp_path / "compare" / side).iterdir()} == set(names)


def test_a_calibration_from_the_command_line_is_followed(foveate, run, short_is_long, fast_host):
    options = (
        "--steps",
        4,
        "--frames",
        8,
        "--selector",
        "pooled",
        "--dispatch",
        "auto",
        "--keep",
        0.05,
    )
    code, said = foveate("calibrate", run, "--target", 30, *options)
    assert code == 0 and "two exact runs reach" in said
    given = "--prompt", "red", "--out", "a.mp4", "--calibration", "calibration.safetensors"
    code, said = foveate("generate", run, *given, *options)
    assert code == 0 and "calibration followed" in said


def test_compare_shows_prompts_as_text(foveate, run):
    prompt = "[/bold] :cat: {x} \x1b[2J"
    code, said = foveate("compare", run, "--prompt", prompt, "--steps", 1, "--frames", 2)
    assert code == 0 and "[/bold] :cat: {x} \\x1b[2J" in said


def test_bench_stores_results_that_it_can_show_and_draw(foveate, run, tmp_path):
    code, said = foveate("bench", "--grid", "1x8x16", "--heads", 2, "--model", run, "--no-peers")
    assert code == 0
    results = json.loads((tmp_path / "bench.json").read_text())
    assert [case["inputs"] for case in results["cases"]] == ["random", "trained"]
    assert results["steps"][0]["ratio"] > 0 and "in stage 2" in said and "learned scores" in said
    assert results["steps"][0]["distilling_ms"] > 0 and "with the dense teacher" in said
    code, shown = foveate("bench", "--show", "bench.json", "--plot", "a.png")
    assert code == 0 and shown in said and (tmp_path / "a.png").read_bytes()[1:4] == b"PNG"


def test_bench_keeps_its_cases_when_memory_runs_out_in_the_step(foveate, tmp_path, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("foveate.bench.step.run_step", full)
    message, _ = foveate("bench", "--grid", "1x8x16", "--heads", 2, "--no-peers")
    assert "out of memory" in message and "\n" not in message
    assert len(json.loads((tmp_path / "bench.json").read_text())["cases"]) == 1


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train absent --out run", "absent is not a folder"),
        ("train . --out run --keep 3", "keep must be in"),
        ("train . --out run --backend hopper2", "backend must be one of"),
        ("train . --out run --model huge", "one of the presets tiny, small"),
        ("train . --out run --tune lora", "needs a trained model"),
        ("train . --out run --size 64", "must look like"),
        ("train . --out run --size 60x60", "multiple of 16"),
        ("train . --out run --frames 99999", "data.frames.0 is 99999"),
        ("train . --out run --config absent.toml", "absent.toml"),
        ("study . --only best", "unknown run"),
        ("generate absent --prompt p --out a.mp4", "absent does not exist"),
        ("generate . --prompt p --out a.mp4", "neither a run.json"),
        ("generate . --prompt p --out a.gif", "must name an .mp4"),
        ("generate no-such/model --prompt p --out a.mp4", "cannot load no-such/model"),
        ("compare . --prompts absent.txt", "absent.txt does not exist"),
        ("report absent", "is not a run"),
        ("report . --query 1,2", "must look like"),
        ("plan --model huge", "one of tiny"),
        ("plan --cluster absent.json", "absent.json does not exist"),
        ("plan --keep 2", "keep must be in"),
        ("cluster", "with torchrun"),
        ("bench --grid 21x45", "must look like"),
        ("bench --grid 1x2x3", "at least 128 tokens"),
        ("bench --show absent.json", "absent.json"),
    ],
)
def test_a_mistake_ends_in_one_line_and_writes_nothing(foveate, tmp_path, command, cause):
    message, _ = foveate(*command.split())
    assert cause in message and "\n" not in message and not list(tmp_path.iterdir())

import json
import runpy
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import foveate
from foveate import cli
from foveate.bench import curves, other_attention
from tests import processes, wans
from tests.distributed.layouts import cluster_file

SOURCE = """
import torch
from tests import wans

def subject():
    torch.manual_seed(0)
    pipe, size = wans.smooth_pipeline(), {"num_frames": 9, "height": 64, "width": 96}
    requests = {
        f"seed {seed}": {
            **size,
            "prompt_embeds": torch.randn(1, 5, 32),
            "negative_prompt_embeds": torch.zeros(1, 5, 32),
            "num_inference_steps": 14,
            "generator": torch.Generator().manual_seed(seed),
        }
        for seed in (1, 2)
    }
    return pipe, requests, decode

def decode(latents):
    pixels = latents[:3].permute(1, 2, 3, 0).repeat_interleave(2, 1)
    return (128 + 40 * pixels).clamp(0, 255).to(torch.uint8)
"""


@pytest.fixture
def subject(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return f"{tmp_path / 'mine.py'}:subject"


def bench(*words):
    result = CliRunner().invoke(cli.app, ["bench", *map(str, words)], catch_exceptions=False)
    return result.output


def test_every_method_runs_on_the_same_videos_and_a_second_run_adds_what_is_missing(
    subject, tmp_path, short_is_long
):
    out, plot = tmp_path / "videos.json", tmp_path / "videos.png"
    bench(subject, "--out", out, "--only", "Foveate fast", "--only", "SeaCache 0.7*")
    first = curves.load(out)["rows"]
    others = "Foveate without forecasts", "FirstBlockCache 0.2", "cache-dit 0.3*", "Foveate fast"
    shown = bench(subject, "--out", out, "--plot", plot, *(f"--only={each}" for each in others))
    rows = curves.load(out)["rows"]
    assert rows[:4] == first and len(rows) == 10 and plot.stat().st_size > 10_000
    for row in rows:
        assert "without" in row["method"] or 20 < row["psnr"] < 90
        assert 0.5 < row["ssim"] <= 1 and row["seconds"] > 0
        assert (row["blocks_run"] < row["dense_blocks_run"]) == ("without" not in row["method"])
    assert "lead dB" in shown and shown.endswith(bench("--show", out))
    with pytest.raises(ValueError, match="made with another video"):
        bench(subject, "--out", out, "--steps", 9)


def test_a_peer_that_skips_nothing_is_not_applicable(subject, tmp_path):
    out = tmp_path / "videos.json"
    shown = bench(subject, "--out", out, "--steps", 3, "--only", "cache-dit 0.12*")
    assert "not applicable: it skipped nothing" in shown
    assert not curves.frontier(curves.points(curves.load(out)["rows"]), ["cache-dit"])


def test_a_run_is_benchmarked_without_pyav(run, tmp_path):
    code = "import sys; sys.modules['av'] = None; from foveate.cli import main; main()"
    words = "bench", run, "--prompt", "red", "--steps", 4, "--only", "Foveate fast", "--no-compile"
    subprocess.run([sys.executable, "-c", code, *map(str, words)], check=True, cwd=tmp_path)
    assert curves.load(tmp_path / "bench.json")["rows"][0]["prompt"] == "0: red"


def test_the_lead_is_over_the_best_settings_at_equal_speed():
    def point(method, speed, psnr):
        return curves.Point(method, "", None, speed, psnr, *[None] * 4)

    found = [point("a", 1, 40), point("b", 2, 20), point("b", 4, 30), point("c", 9, 50)]
    curve = curves.frontier(found, ["a", "b"])
    assert curve == [(1, 40), (4, 30)] and curves.lead(point("c", 2, 38), curve) == pytest.approx(3)
    assert curves.lead(point("c", 0.5, 60), curve) is None


def test_curves_of_work_alone_are_shown(tmp_path):
    row = {"method": "Foveate", "setting": "fast", "prompt": 10, "psnr": 40.0, "ssim": 0.99}
    stored = {"format": "foveate-curves", "version": 1, "device": "H100"}
    (tmp_path / "a.json").write_text(json.dumps({**stored, "rows": [{**row, "work": 0.188}]}))
    assert "18.8%" in bench("--show", tmp_path / "a.json")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py:subject"], "does not exist"),
        (["json:absent"], "has no function absent"),
        (["builtins:dict"], "must return a pipeline"),
        (["json:loads", "--only", "Tea*"], "no method matches"),
        (["json:loads", "--prompt", "red"], "gives its own requests"),
        (["--prompt", "red"], "give a PIPELINE"),
    ],
)
def test_mistakes_are_named(words, cause, tmp_path):
    with pytest.raises((ValueError, OSError), match=cause):
        bench(*words, "--out", tmp_path / "a.json")


def test_balance_times_planned_and_plain_assignments():
    assert bench("--balance", "--grid", "1x16x16", "--heads", 9).count("by index") == 3


def test_a_calibration_is_run_beside_the_presets(subject, tmp_path, short_is_long):
    pipe, requests, decode = runpy.run_path(subject.rpartition(":")[0])["subject"]()
    requests = [{**each, "num_inference_steps": 3} for each in requests.values()]
    foveate.calibrate(pipe, requests, 30, decode=decode).save(file := tmp_path / "c.safetensors")
    out = tmp_path / "videos.json"
    bench(subject, "--out", out, "--steps", 3, "--calibration", file, "--only", "* to 30 dB")
    assert [row["request"]["calibration"] for row in curves.load(out)["rows"]] == ["followed"] * 2


@processes.cpu_ranks
def test_bytes_between_nodes_are_counted_on_several_ranks(subject, tmp_path):
    out, only = tmp_path / "nodes.json", ("Foveate fast", "* eight bits", "D* fast", "* 0.45*")
    with cluster_file(ranks_per_node=1, between_gb=0.01) as file:
        words = subject, "--out", out, "--cluster", file, *(f"--only={each}" for each in only)
        assert processes.as_ranks(2, bench, *words) == [0, 0]
        with pytest.raises(ValueError, match="several ranks"):
            bench(*words)
    rows = curves.load(out)["rows"]
    config = wans.smooth_pipeline().transformer.config
    # Of q, k, v and the output, half of the floats cross.
    block = 4 * (3 * 4 * 6) * config.num_attention_heads * config.attention_head_dim * 4 / 2
    assert {row["dense_bytes"] / row["dense_blocks_run"] for row in rows} == {block}
    ours, far_groups, unrounded, sea = curves.points(rows)
    assert ours.speed > 1.2 * unrounded.speed > 1.2 and min(far_groups.speed, sea.speed) > 1
    assert ours.psnr > 30 and "fewer bytes" in bench("--show", out, "--plot", tmp_path / "a.png")


def test_other_kernels_serve_the_later_steps_alone_and_stacked_and_set_the_floor(
    subject, tmp_path, short_is_long, monkeypatch
):
    calls, out = [], tmp_path / "videos.json"
    monkeypatch.setattr(
        other_attention, "sol", lambda tau, q, k, v, _: calls.append(tau) or v.clone()
    )
    bench(subject, "--out", out, "--only", "Sol 0.3 from 20%")
    # Two blocks and two branches, in 3 steps of the warm-up and 11 of each video.
    assert calls == [0.3] * 4 * (3 + 2 * 11)
    others = "SeaCache and Sol 0.45*", "Another exact*", "Foveate fast"
    shown = bench(subject, "--out", out, *(f"--only={each}" for each in others))
    rows = {row["method"]: row for row in curves.load(out)["rows"]}
    assert rows["SeaCache and Sol"]["blocks_run"] < rows["Sol"]["blocks_run"] and 1.3 in calls
    assert 0 < rows["Another exact kernel"]["error"] < 1e-5 < rows["Sol"]["error"]
    ratio = rows["Foveate"]["error"] / rows["Foveate"]["request"]["error"]
    assert f"{ratio:.2f}" in shown.split("true error over its estimate")[1]


def test_the_floor_is_taken_out_of_the_true_error_and_videos_near_it_are_left_out():
    rows = [{"method": "Another exact kernel", "prompt": name, "error": 0.3} for name in "ab"]
    for prompt, error in zip("abc", (0.5, 0.4, 0.9), strict=True):
        rows.append({"method": "F", "prompt": prompt, "error": error, "request": {"error": 0.2}})
    assert curves.estimate_ratios(rows, "F") == [pytest.approx(2)]

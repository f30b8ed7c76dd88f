"""From a folder of clips to a curve: the stand-in's scenes, its training, and widening."""

import pytest
import torch
from typer.testing import CliRunner

from foveate import cli
from foveate.bench import curves, widening
from foveate.data.manifest import read_manifest
from foveate.data.scenes import render_scene
from foveate.train.presets import PRESETS, STAND_IN
from tests import oracle, wans


def test_a_widened_model_computes_the_same_function(narrower):
    pipe, given = wans.pipeline(), wans.inputs()
    for weight in pipe.transformer.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    want = pipe.transformer(**given).sample
    widening.widen(pipe)
    assert pipe.transformer.blocks[0].ffn.net[2].weight.shape == (96, 75)
    assert oracle.error(pipe.transformer(**given).sample, want) < 1e-5
    pipe.transformer = wans.transformer(num_attention_heads=4)
    with pytest.raises(ValueError, match="4 heads of 16 cannot be widened"):
        widening.widen(pipe)


def test_a_scene_has_shapes_that_move_and_that_only_its_seed_decides():
    back, front = (torch.full((4, 48, 64, 3), shade, dtype=torch.uint8) for shade in (0, 200))
    shapes, again, others = (render_scene(back, front, seed)[..., 0] > 0 for seed in (1, 1, 2))
    assert 0.05 < shapes.float().mean() < 0.6 and torch.equal(shapes, again)
    moved, differs = (shapes[0] != shapes[1]).sum(), (shapes[0] != others[0]).sum()
    assert 0 < moved < differs


def test_one_command_trains_it_and_the_benchmark_widens_it(clips, tmp_path, monkeypatch, narrower):
    def run(*words):
        return CliRunner().invoke(cli.app, [*map(str, words)], catch_exceptions=False).output

    tiny = PRESETS[STAND_IN]._replace(blocks=2, head_dim=16, ffn_dim=32)
    monkeypatch.setitem(PRESETS, STAND_IN, tiny)
    sizes = "--scenes", 3, "--steps", 5, "--size", "32x48", "--frames", 4
    said = run("stand-in", clips, "--out", tmp_path, *sizes)
    assert f"foveate bench {tmp_path / 'run'} --widen" in said
    assert len(read_manifest(tmp_path / "scenes")) == 3
    out = tmp_path / "curves.json"
    run("bench", tmp_path / "run", "--widen", "--no-compile", "--only", "Fewer *", "--out", out)
    results = curves.load(out)
    assert results["widened"] and results["rows"][0]["dense_blocks_run"] == 2 * 20
    assert {row["blocks_run"] for row in results["rows"]} == {2 * 15, 2 * 10}

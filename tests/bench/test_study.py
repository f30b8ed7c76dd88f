import numpy as np
import onnx
import pytest
import scipy.linalg
import torch
from onnx import TensorProto, helper
from transformers import Dinov2Config, Dinov2Model

from foveate.bench import study
from foveate.bench.distance import frechet, load_features
from foveate.bench.window import window
from foveate.cli.study import _print
from foveate.data.synthetic import render_clips
from foveate.ops.bits import unpack
from foveate.ops.order import layout_of
from foveate.train.presets import PRESETS, Preset


@pytest.fixture
def image_model(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 56}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained(tmp_path / "net")
    settings = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2]}'
    (tmp_path / "net/preprocessor_config.json").write_text(settings)
    return str(tmp_path / "net")


def test_the_distance_agrees_with_the_usual_formula():
    a, b = torch.randn(50, 6).double(), (torch.randn(80, 6) @ torch.randn(6, 6) + 1).double()
    x, y = np.cov(a.T.numpy()), np.cov(b.T.numpy())
    want = (a.mean(0) - b.mean(0)).square().sum() + np.trace(x + y - 2 * scipy.linalg.sqrtm(x @ y))
    assert frechet(a, b) == pytest.approx(float(want))
    assert frechet(a[:3], a[:3]) == pytest.approx(0, abs=1e-9)


def test_a_video_network_gets_what_i3d_takes(tmp_path):
    video = helper.make_tensor_value_info("video", TensorProto.FLOAT, [1, 3, 4, 224, 224])
    means = helper.make_tensor_value_info("means", TensorProto.FLOAT, [1, 3, 1, 1, 1])
    node = helper.make_node("GlobalAveragePool", ["video"], ["means"])
    graph, opset = helper.make_graph([node], "net", [video], [means]), helper.make_opsetid("", 17)
    onnx.save(helper.make_model(graph, opset_imports=[opset], ir_version=8), tmp_path / "a.onnx")
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).expand(6, 8, 8, 3)
    got = load_features(str(tmp_path / "a.onnx"))(red)
    torch.testing.assert_close(got, torch.tensor([[1.0, -1, -1]]))


def test_a_window_is_a_box_around_its_group():
    grid, cpu = (16, 16, 16), torch.device("cpu")
    order = layout_of(grid, cpu).keys
    places = torch.stack(torch.unravel_index(order, grid), 1)
    for group, chosen in enumerate(unpack(window(grid, 0.125, cpu))):
        low, high = places[chosen].aminmax(dim=0)
        assert chosen.sum() == 512 and (high - low).tolist() == [7, 7, 7]
        assert chosen[128 * group :][:128].all()


def test_the_study_trains_each_run_once_and_compares_them(
    tmp_path, image_model, monkeypatch, capsys
):
    data = {"sizes": [(64, 128)], "frames": [8], "clip_frames": 8, "held_out": 1}
    settings = {**PRESETS["tiny"].settings, "data": data}
    monkeypatch.setitem(PRESETS, "tiny", Preset(1, 2, 64, 32, settings))
    monkeypatch.setattr(study, "default_preset", lambda device: "tiny")
    monkeypatch.setitem(study._ATTENTION, "foveate", {"recall": 0.3})
    monkeypatch.setattr("foveate.pipelines.weights.compile_blocks", lambda *_, **__: None)
    render_clips(tmp_path / "clips", 16, 64, 128, 12)
    only, scale = ["scratch-dense", "dense-1", "foveate-1", "window-1"], study.Scale(2, 5, 1, 1)
    arguments = tmp_path / "clips", tmp_path / "out", scale, only
    first = study.study(*arguments, None)
    monkeypatch.delattr(study, "train")
    found = study.study(*arguments, image_model)
    runs = found["runs"]
    assert found["arms"] == first["arms"] and len({run["loss"] for run in runs.values()}) == 4
    assert [run["keep"] for run in runs.values()] == pytest.approx([1, 1, 0.1, 0.1])
    assert all(run["distance"] > 0 for run in runs.values())
    assert 0.3 < runs["foveate-1"]["selection"]["learned"]["recall"] <= 1
    _print(found)
    assert "learned selection" in capsys.readouterr().out

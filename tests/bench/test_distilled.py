"""`foveate bench --distilled`, beside the same LoRA in diffusers."""

import runpy

import pytest
import torch

import foveate
from foveate.bench import curves, distilled, methods, widening
from foveate.fidelity import psnr
from foveate.runtime import stored
from tests import oracle, wans
from tests.bench.test_videos import SOURCE, bench
from tests.train.test_trainer import on_cpu

pytestmark = on_cpu


def load(folder):
    pipe, requests, decode = runpy.run_path(str(folder / "mine.py"))["subject"]()
    return pipe, requests["seed 1"], decode


def video(folder, with_lora):
    pipe, request, decode = load(folder)
    if with_lora:
        pipe.load_lora_weights(folder / "lora")
        foveate.apply(pipe, folder / "lora", tolerance="careful")
    return decode(pipe(**request, output_type="latent").frames[0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("distilled")
    source = SOURCE.replace('"height": 64, "width": 96', '"height": 128, "width": 160')
    (root / "mine.py").write_text(source.replace('steps": 14', 'steps": 3'))
    pipe, request, _ = load(root)
    settings = {"steps": 9, "learning_rate": 0.2, "lora_rank": 2, "taper": 0, "recall": 0.01}
    foveate.distil(pipe, [request], root / "lora", **settings)
    return root


def test_its_videos_are_compared_with_the_originals_and_later_methods_get_the_original(
    folder, tmp_path
):
    out, subject = tmp_path / "videos.json", f"{folder / 'mine.py'}:subject"
    words = "--distilled", folder / "lora", "--only", "Distilled careful*", "--only", "Another*"
    shown = bench(subject, "--out", out, "--plot", tmp_path / "a.png", *words)
    exact, ours, exact_afterwards, _ = curves.load(out)["rows"]
    assert ours["psnr"] == pytest.approx(psnr(video(folder, False), video(folder, True)), abs=0.05)
    assert ours["work"] < 1 and "over its estimate" not in shown
    bench(subject, "--out", tmp_path / "alone.json", "--only", "Another*")
    assert [exact["error"], exact_afterwards["error"]] == [
        row["error"] for row in curves.load(tmp_path / "alone.json")["rows"]
    ]


def test_a_further_tolerance_is_a_point_on_both_curves(folder, tmp_path):
    out, subject = tmp_path / "videos.json", f"{folder / 'mine.py'}:subject"
    words = "--tolerance", "0.19", "--tolerance", "0.190", "--only", "* 0.19*"
    bench(subject, "--out", out, "--distilled", lora := folder / "lora", *words)
    rows = curves.load(out)["rows"]
    assert [row["method"] for row in rows] == ["Foveate", "Distilled"] * 2
    for method in (methods.all_methods([0.19])[0], *distilled.methods_of(lora, False, [0.19])):
        with method.enabled(load(folder)[0]) as handle:
            assert handle.config.tolerance == 0.19
    with pytest.raises(ValueError, match="tolerance"):
        bench(subject, "--out", out, "--tolerance", "-1")


@pytest.mark.parametrize("widens", [False, True])
def test_the_lora_is_fused_as_peft_adds_it_and_leaves_no_trace(folder, widens, narrower):
    pipe, theirs, given = load(folder)[0], load(folder)[0], wans.inputs()
    theirs.load_lora_weights(folder / "lora")
    want = theirs.transformer(**given).sample
    assert oracle.error(pipe.transformer(**given).sample, want) > 1e-3
    predictors = stored.read_state(folder / "lora")["predictors"]
    if widens:
        widening.widen(pipe)
    before = {name: x.clone() for name, x in pipe.transformer.state_dict().items()}
    with distilled.methods_of(folder / "lora", widens)[0].enabled(pipe) as handle:
        for copies in handle.state_dict()["predictors"].split(predictors.shape[2], 2):
            assert predictors.any() and torch.equal(copies, predictors)
        handle.remove()
        assert oracle.error(pipe.transformer(**given).sample, want) < 1e-5
    torch.testing.assert_close(dict(pipe.transformer.state_dict()), before, rtol=0, atol=0)


def test_mistakes_are_named_and_leave_the_model_as_it_was(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="takes the folder of a LoRA"):
        bench("json:loads", "--distilled", tmp_path)
    pipe, (method, *_) = load(folder)[0], distilled.methods_of(folder / "lora", False)
    del pipe.transformer.blocks[1]
    before = {name: x.clone() for name, x in pipe.transformer.state_dict().items()}
    with pytest.raises(ValueError, match=r"another model: blocks\.1\."), method.enabled(pipe):
        pass
    torch.testing.assert_close(dict(pipe.transformer.state_dict()), before, rtol=0, atol=0)
    pipe.transformer.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    with pytest.raises(ValueError, match="quantised"), method.enabled(pipe):
        pass

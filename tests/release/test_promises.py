"""Programs written for each release, and files that it stored, work today."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import foveate
from tests import oracle
from tests.release import store
from tests.train.test_trainer import on_cpu


@pytest.fixture(autouse=True, params=["fc5ff23", "1023e01"])
def stored(request, tmp_path, monkeypatch):
    """The release's files, in the working directory. Only the base's place is changed."""
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), tmp_path)
    for recipe in tmp_path.glob("*/run.json"):
        recipe.write_text(recipe.read_text().replace(str(store.HOME), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    with store.smaller_preset():
        yield


def test_every_public_name_and_flag_is_still_taken():
    was, now = json.loads(Path("interface.json").read_text()), store.interface()
    for owner, names in was["names"].items():
        assert set(names) <= set(now["names"][owner]), owner
    for function, old in was["parameters"].items():
        new = now["parameters"][function]
        for name, (place, _) in old.items():
            assert name in new and place in (None, new[name][0]), (function, name)
        required = [{name for name, (_, needed) in x.items() if needed} for x in (new, old)]
        assert required[0] <= required[1], function


@pytest.mark.parametrize("source", ["folder", "state"])
def test_a_handle_attends_as_it_did(source):
    model, given = store.base(), load_file("pass.safetensors")
    want = given.pop("output")
    if source == "folder":
        handle = foveate.apply(model, "handle")
    else:
        handle = foveate.apply(model, **store.LEARNED)
        handle.load_state_dict(load_file("state.safetensors"))
    with torch.no_grad(), handle.validating():
        assert oracle.error(model(**given).sample, want) < 1e-5
    assert handle.report().sparse_calls and not handle.report().dense_calls


def test_its_sparse_training_is_forecast_only_if_it_is_given_a_tolerance():
    def dispatch(**settings):
        with foveate.apply(store.base(), "handle", **settings) as handle:
            return handle.config.dispatch

    assert dispatch() == dispatch(tolerance="fast", reuse=True) == "sparse"
    assert dispatch(tolerance="fast") == "trained"
    assert dispatch(tolerance="fast", dispatch="auto") == "auto"


def learnt(run):
    """The keys' biases get only rounding for a gradient, which Adam makes large."""
    files = [*Path(run).glob("transformer/*.safetensors"), *Path(run).glob("*lora*.safetensors")]
    found = load_file(files[0]) if files else load_file(f"{run}/foveate.safetensors")
    names = [name for name in found if "to_k.bias" not in name] if files else ["predictors"]
    return torch.cat([found[name].flatten() for name in sorted(names)])


@on_cpu
@pytest.mark.parametrize("name", store.RUNS)
def test_a_run_generates_and_resumes_as_it_did(name):
    store.command(f"generate {name} --prompt red --steps 2 --out a.mp4")
    start, want = learnt(name), learnt(f"{name}-later")
    store.train(name, name, 6)
    assert oracle.error(learnt(name) - start, want - start) < 1e-3


def test_results_and_a_cluster_file_open(capsys):
    store.command("report scratch --compare compare --out report.html")
    assert "<video" in Path("report.html").read_text("utf-8")
    store.command("bench --show bench.json")
    assert "grid 1×8×16" in capsys.readouterr().out
    store.command("plan --model Wan-1.3B --ranks 8 --cluster cluster.json --json")
    assert json.loads(capsys.readouterr().out)["cluster"]["between_gb"] == 200


@on_cpu
@pytest.mark.parametrize("stored", ["1023e01"], indirect=True)
def test_a_calibration_is_still_trusted_and_keeps_as_many_keys():
    with store.small_videos_sparse() as pipe:
        with foveate.apply(pipe, calibration="calibration.safetensors") as handle:
            pipe(**store.calibrated_request(2), output_type="latent")
        report, was = handle.report(), json.loads(Path("calibrated.json").read_text())
    assert report.request.calibration == "followed" and report.sparse_calls
    assert report.keep == pytest.approx(was["keep"], rel=0.1)

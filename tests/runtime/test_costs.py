"""Costs by architecture, `foveate doctor`, and the file of times that it saves."""

import json

import pytest
import torch
from typer.testing import CliRunner

import foveate
from foveate import cli, ranks
from foveate.devices import Architecture
from foveate.ops.backends import AMPERE, REFERENCE, TRITON
from foveate.policy import costs
from foveate.policy.shapes import CallShape, Device
from foveate.policy.timings import BackendTimes, Timings
from foveate.runtime import doctor, stored, workload
from tests import processes, wans
from tests.oracle import DEVICE

WAN = CallShape(30, 12, 128, 46e6, 1, 32_760, 0, 2)


def timings(per_key, backend="reference", **dense):
    return Timings("RTX 0000", 1e6, {backend: BackendTimes(per_key, 0.0, 1e-3)}, dense)


def test_sparse_attention_is_costed_more_cautiously_where_dense_attention_is_faster():
    def break_even(architecture, kernel=""):
        return costs.estimate(WAN, Device(AMPERE, 2e14, 2**34, architecture), 1, kernel).break_even

    usual = break_even(Architecture.OTHER)
    assert 0.5 < usual < 0.7 and break_even(Architecture.OTHER, "sage") < usual / 2
    assert break_even(Architecture.DATA_CENTRE_BLACKWELL) < usual / 3


def test_times_replace_only_the_figures_that_they_have():
    device = Device(TRITON, 2e14, 2**34, Architecture.OTHER)
    timed = device._replace(timings=timings(0.5, "triton", sage=0.25))
    assert costs.estimate(WAN, timed).per_key == 0.5
    assert costs.estimate(WAN, timed, 1, "sage").per_key == 2
    assert costs.estimate(WAN, timed, 1, "int8").per_key == 1
    other = device._replace(timings=timings(0.5, "kitchen"))
    assert costs.estimate(WAN, other) == costs.estimate(WAN, device)


def sparse_calls(path, **options):
    """Of a small request on a CPU, which is costed as a large one on a GPU."""
    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(costs, "SHORTEST", 0)
        patch.setattr(costs, "estimate", lambda _, *rest, real=costs.estimate: real(WAN, *rest))
        patch.setattr(workload, "capacity", lambda _: (1e14, 2**34))
        patch.setattr(REFERENCE, "is_fast_on_gpu", True)
        pipe = wans.smooth_pipeline()
        with foveate.apply(pipe, costs=path, tolerance=1.0, **options) as handle:
            wans.sample(pipe, grid=(4, 8, 16), steps=3)
    return handle.report().sparse_calls, handle


def test_a_file_of_times_decides_is_named_in_the_report_and_is_not_saved_with_the_model(tmp_path):
    for name, per_key in (("fast", 0.5), ("slow", 50)):
        timings(per_key).save(tmp_path / f"{name}.json")
    assert sparse_calls(None)[1].report().request.costs is None
    assert sparse_calls(tmp_path / "slow.json")[0] == 0
    count, handle = sparse_calls(tmp_path / "fast.json")
    assert count > 0 and "costs from fast.json, timed on RTX 0000" in str(handle.report())
    handle.save(tmp_path)
    assert stored.read_config(tmp_path).costs is None


def follow_the_first_rank(folder):
    with ranks.launched():
        path = folder / ("fast.json" if ranks.rank() == 0 else "only on the first node.json")
        count, handle = sparse_calls(path, group=ranks.everyone())
        assert count > 0 and handle.report().request.costs.startswith("fast.json")


@processes.cpu_ranks
def test_ranks_use_the_first_ones_file(tmp_path):
    timings(0.5).save(tmp_path / "fast.json")
    assert processes.as_ranks(2, follow_the_first_rank, tmp_path) == [0, 0]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"version": 2}, "version"),
        ({"dense_flops": 0}, "positive"),
        ({"dense_flops": "fast"}, "positive numbers.*'fast'"),
        ({"backends": {"triton": {"per_key": 1}}}, "cannot be used"),
        ({"dense_kernels": []}, "cannot be used"),
    ],
)
def test_a_bad_file_is_refused_before_the_model_is_changed(change, said, tmp_path):
    timings(1).save(path := tmp_path / "costs.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=said):
        foveate.apply(wans.transformer(), costs=path)
    with pytest.raises(FileNotFoundError, match="foveate doctor"):
        foveate.apply(wans.transformer(), costs=tmp_path / "none.json")


def test_the_doctor_names_each_backend_and_saves_times_only_from_a_gpu(tmp_path, monkeypatch):
    if DEVICE.type != "cuda":  # Triton's interpreter would take minutes
        monkeypatch.setattr(TRITON, "obstacle", lambda *_: ImportError("Triton is not installed"))
    words = ["doctor", "--out", tmp_path / "costs.json", "--attention-backend", "native"]
    result = CliRunner().invoke(cli.app, [*map(str, words)])
    assert all(f"Backend {each.name} " in result.output for each in doctor.candidates())
    assert "yours (native)" in result.output and f"torch {torch.__version__}" in result.output
    if DEVICE.type == "cuda":
        saved = Timings.load(tmp_path / "costs.json")
        assert "triton" in saved.backends and "pays from about" in result.output
    else:
        assert "cannot run: Triton is not installed" in result.output
        assert "was not written" in str(result.exception) and not [*tmp_path.iterdir()]


def test_the_doctors_advice_follows_the_times():
    def advice(per_key, overhead):
        timed = Timings("", 2e14, {"triton": BackendTimes(per_key, 0.0, overhead)}, {})
        return doctor._advice(Device(TRITON, 2e14, 2**34, Architecture.OTHER, timed), "")

    lengths = [int(advice(1, x).split("about ")[1].split()[0].replace(",", "")) for x in (1, 6)]
    assert costs.SHORTEST <= lengths[0] < lengths[1] and "does not pay" in advice(8, 1)

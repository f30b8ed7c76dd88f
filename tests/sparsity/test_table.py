import json

import pytest
import torch

import foveate
from foveate.sparsity import table
from tests import wans

CPU = torch.device("cpu")
WORK = table.Work("reference", CPU, torch.float32, 2, 256, 16, True)
ENTRY = {"dense_ms": 10, "sparse_ms": [2, 4, 8, 12], "dense_bytes": 0, "sparse_bytes": 1000}
ENTRY["reused_ms"] = [1, 3, 9, 11]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table.entry.cache_clear()
    return tmp_path


@pytest.mark.parametrize(
    ("sparse_ms", "share"), [([2, 4, 8, 12], 0.6), ([9.5, 9, 9, 9], 0), ([1, 1, 2, 3], 0.9)]
)
def test_the_break_even_is_where_the_gain_ends(sparse_ms, share):
    found = table.read({**ENTRY, "sparse_ms": sparse_ms}, WORK, WORK, 2**30)
    assert found == (pytest.approx(share), True, 0.5)


def test_a_selection_that_outgrows_the_card_does_not_fit():
    long = WORK._replace(lanes=40, tokens=2_000_000)
    assert not table.read(ENTRY, WORK, long, 80 * 2**30).fits
    assert table.read(ENTRY, WORK, long._replace(tokens=520_000), 80 * 2**30).fits


def test_a_card_is_measured_once_and_again_if_the_file_is_damaged(cache, monkeypatch):
    state = torch.get_rng_state()
    with torch.inference_mode():
        first = table.entry(WORK)
    assert min(first["sparse_ms"]) > 0 and torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr(table, "measure", lambda work: ENTRY)
    table.entry.cache_clear()
    assert table.entry(WORK)["sparse_ms"] == first["sparse_ms"]
    assert table.entry(WORK._replace(backward=False))["sparse_ms"] == ENTRY["sparse_ms"]
    for file in cache.rglob("*.json"):
        file.write_text(json.dumps({"format": "foveate-speeds", "version": 1}))
    table.entry.cache_clear()
    assert table.entry(WORK)["sparse_ms"] == ENTRY["sparse_ms"]


def test_a_cache_that_cannot_be_written_is_only_a_warning(cache, monkeypatch):
    (cache / "foveate").write_text("a file")
    monkeypatch.setattr(table, "measure", lambda work: ENTRY)
    with pytest.warns(UserWarning, match="time this card again"):
        assert table.entry(WORK)["dense_ms"] == 10


def test_a_block_whose_selection_does_not_fit_runs_dense(monkeypatch):
    monkeypatch.setattr(table, "costs", lambda work: table.Costs(0.5, fits=False))
    model = wans.transformer()
    handle = foveate.apply(model)
    model(**wans.inputs())
    assert "needs too much memory" in str(handle.report())


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_the_table_is_measured_on_the_card(cache, backward):
    work = table.Work("auto", torch.device("cuda", 0), torch.bfloat16, 12, 75600, 128, backward)
    assert table.costs(work).fits
    (file,) = cache.rglob("*.json")
    stored = json.loads(file.read_text())
    assert stored["device"] == torch.cuda.get_device_name() and stored["sparse_bytes"] > 0

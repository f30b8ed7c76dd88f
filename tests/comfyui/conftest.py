"""These tests need ComfyUI's source, in the folder `FOVEATE_TEST_COMFYUI`, and its requirements."""

import os
from pathlib import Path

import pytest
import torch

from foveate.bench.comfyui import host
from foveate.runtime.handle import Handle
from tests.comfyui.stand_ins import stand_in_for_missing_packages


@pytest.fixture(scope="session", autouse=True)
def comfyui():
    if not (folder := os.environ.get("FOVEATE_TEST_COMFYUI")):
        pytest.skip("needs ComfyUI's folder in FOVEATE_TEST_COMFYUI")
    stand_in_for_missing_packages()
    host.start(Path(folder))
    return Path(folder)


@pytest.fixture(autouse=True)
def as_comfyui_runs(short_is_long, kernel_costs):
    # Or else the reference backend would never be worth choosing.
    kernel_costs(per_key=1)
    with torch.inference_mode():
        yield


@pytest.fixture
def report(monkeypatch):
    """A function that gives the whole report of the last sampling, with its counts by block."""
    handles, request = [], Handle.request

    def noting(self, *args, **kwargs):
        handles.append(self)
        return request(self, *args, **kwargs)

    monkeypatch.setattr(Handle, "request", noting)
    return lambda: handles[-1].report()


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The folder that stands for `models/foveate`."""
    import folder_paths

    (folder := tmp_path / "foveate").mkdir()
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "foveate", ([str(folder)], set()))
    folder_paths.filename_list_cache.pop("foveate", None)
    return folder

"""These tests need ComfyUI's source, in the folder `FOVEATE_TEST_COMFYUI`, and its requirements."""

import os
import sys

import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def comfyui():
    if not (folder := os.environ.get("FOVEATE_TEST_COMFYUI")):
        pytest.skip("needs ComfyUI's folder in FOVEATE_TEST_COMFYUI")
    sys.path.insert(0, folder)
    from comfy.cli_args import args

    args.cpu = not torch.cuda.is_available()
    import utils.install_util  # noqa: F401  before `nodes` puts another `utils` first on the path


@pytest.fixture(autouse=True)
def as_comfyui_runs(short_is_long, monkeypatch):
    # Or else the reference backend would never be worth choosing.
    monkeypatch.setattr("foveate.policy.costs._PER_KEY", {"reference": 1, "triton": 1, "hopper": 1})
    with torch.inference_mode():
        yield

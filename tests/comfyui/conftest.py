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
def as_comfyui_runs(short_is_long, kernel_costs):
    # Or else the reference backend would never be worth choosing.
    kernel_costs(per_key=1)
    with torch.inference_mode():
        yield

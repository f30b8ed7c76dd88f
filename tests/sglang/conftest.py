"""These tests start SGLang from the environment `FOVEATE_TEST_SGLANG`; see `make test-sglang`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests import wans

_LOOPBACK = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
_ON_CPU = {"TORCHDYNAMO_DISABLE": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def start(tmp_path_factory):
    """A function that starts one of that environment's programs, and gives its process and log."""
    if not (environment := os.environ.get("FOVEATE_TEST_SGLANG")):
        pytest.skip("needs SGLang's environment in FOVEATE_TEST_SGLANG; run make test-sglang")
    started = []

    def start(program, *arguments, **variables):
        log = (home := tmp_path_factory.mktemp("sglang")) / "log"
        command = [Path(environment, "bin", program), *map(str, arguments)]
        variables = os.environ | _LOOPBACK | _ON_CPU | variables
        with log.open("w") as file:
            output = {"stdout": file, "stderr": subprocess.STDOUT}
            started.append(subprocess.Popen(command, cwd=home, env=variables, **output))
        return started[-1], log

    yield start
    for process in started:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="session")
def wan_folder(start, tmp_path_factory):
    """SGLang takes a model's family from its folder's name."""
    torch.manual_seed(0)
    pipe = wans.whole_pipeline()
    pipe.transformer = wans.smooth_transformer()
    pipe.save_pretrained(folder := tmp_path_factory.mktemp("wan") / "Wan2.1-T2V-1.3B-Diffusers")
    return folder

"""The kernels compile, and fit, for GPUs that need not be present."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from foveate.kernels import CENTRES, WEIGHTED_CENTRES

# Each takes half a minute, so the usual run has every GPU and every head size, but not every pair.
# One GPU for each size of shared memory, and one head size for each GPU.
USUAL = {(90, 128), (80, 64), (89, 256)}


@pytest.mark.parametrize(
    ("capability", "dim"),
    [
        pytest.param(*pair, marks=() if pair in USUAL else pytest.mark.exhaustive)
        for pair in itertools.product([90, 80, 89, 100, 120], [64, 128, 256])
    ],
)
def test_the_triton_kernels_fit_shared_memory(capability, dim):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for.py")
    command = [sys.executable, script, str(capability), str(dim)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)
    assert {"_forward", "_backward", "_rank", "_centres"} <= {need[0] for need in found["needs"]}
    assert [need for need in found["needs"] if need[2] > found["limit"]] == []


def spilt_bytes(report):
    return max(map(int, re.findall(r"(\d+) bytes spill stores", report)))


@pytest.mark.parametrize(
    ("name", "dim"),
    [
        ("mark", 32),
        *itertools.product(["forward", "forward int8", "backward", "mark", "mark int8"], [64, 128]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_hopper_kernels_keep_their_products_asynchronous(name, dim, dtype):
    from foveate.kernels.cuda.build import Kernel, compile_kernel

    centres = WEIGHTED_CENTRES if name == "mark int8" else CENTRES
    kernel = Kernel(f"hopper_{name.split()[0]}", dim, dtype, "int8" in name, centres)
    cubin, report = compile_kernel(kernel)
    assert cubin.startswith(b"\x7fELF") and "serialized" not in report and spilt_bytes(report) <= 64


@pytest.mark.parametrize("capability", [80, 86, 89, 100, 120])
@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (64, torch.float16)])
def test_the_mma_kernel_compiles_with_no_spills(capability, dim, dtype):
    from foveate.kernels.cuda.build import Kernel, compile_kernel

    cubin, report = compile_kernel(Kernel("mma_forward", dim, dtype, int8=True), capability)
    assert cubin.startswith(b"\x7fELF") and spilt_bytes(report) == 0

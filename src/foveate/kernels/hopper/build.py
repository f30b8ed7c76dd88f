"""Compiling the kernels with NVRTC, which comes with PyTorch, and launching them."""

import functools
import itertools
from array import array
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from foveate.kernels import TIE_MASK, TIE_STEP
from foveate.kernels.replay import launch_by_address

SHARED_BYTES = 227 * 1024
LIST = 8192
"""Positions in a block's list of keys: a power of two, above the 4,096 that are added at once."""

_THREADS = 384
_MACROS = {"SHARED_BYTES": SHARED_BYTES, "LIST": LIST, "TIE_MASK": TIE_MASK, "TIE_STEP": TIE_STEP}


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.value != 0:
        raise RuntimeError(f"Foveate's Hopper kernels failed with {status.name}")
    return values[0] if values else None


def compile_kernel(
    name: str, dim: int, dtype: torch.dtype, int8: bool = False
) -> tuple[bytes, str]:
    """The cubin of `name`.cu, and the assembler's report on it. Needs no GPU."""
    folder = files("foveate.kernels.hopper")
    source = "".join(
        f'#line 1 "{part}"\n' + folder.joinpath(part).read_text(encoding="utf-8")
        for part in ("ptx.cuh", "keys.cuh", f"{name}.cu")
    )
    macros = {"DIM": dim, "BF16": int(dtype == torch.bfloat16), "INT8": int(int8), **_MACROS}
    options = ["--gpu-architecture=sm_90a", "--std=c++17", "--ptxas-options=-v"]
    options += [f"-D{macro}={value}" for macro, value in macros.items()]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status.value != 0:
            raise RuntimeError(
                f"NVRTC could not compile Foveate's {name} kernel; backend='triton' does without "
                f"it.\n{report}"
            )
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), report


@functools.cache
def _loaded(name: str, dim: int, dtype: torch.dtype, int8: bool, device: torch.device) -> Any:
    # A module belongs to the current device's context, so `device` keys the cache.
    module = _checked(driver.cuModuleLoadData(compile_kernel(name, dim, dtype, int8)[0]))
    function = _checked(driver.cuModuleGetFunction(module, f"foveate_{name}".encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, SHARED_BYTES))
    return function


def launch(
    name: str,
    like: torch.Tensor,
    blocks: int,
    *structs: Sequence[torch.Tensor | int],
    int8: bool = False,
) -> None:
    """Run the kernel for `like`'s head size and dtype. Every field of a struct has 64 bits."""
    function = _loaded(name, like.shape[-1], like.dtype, int8, like.device)
    offsets = list(itertools.accumulate((8 * len(each) for each in structs[:-1]), initial=0))
    shape = (blocks, 1, 1, _THREADS, 1, 1, SHARED_BYTES)

    def launcher(*fields: int, stream: int) -> None:
        values = array("q", fields)
        pointers = array("q", [values.buffer_info()[0] + offset for offset in offsets])
        table = pointers.buffer_info()[0]
        _checked(driver.cuLaunchKernel(function, *shape, driver.CUstream(stream), table, 0))

    launch_by_address(launcher, [field for each in structs for field in each])

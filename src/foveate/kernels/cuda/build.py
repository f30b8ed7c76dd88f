"""Compiling the kernels with NVRTC, which comes with PyTorch, and launching them."""

import functools
import hashlib
import itertools
from array import array
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from foveate.kernels import CENTRES, TIE_MASK, TIE_STEP
from foveate.kernels.replay import launch_by_address

LIST = 8192
"""Positions in a block's list of keys: a power of two, above the 4,096 that are added at once."""

_MACROS = {"LIST": LIST, "TIE_MASK": TIE_MASK, "TIE_STEP": TIE_STEP}


class Kernel(NamedTuple):
    """The file `name`.cu, for a head size and a precision. Only marking has `centres`."""

    name: str
    dim: int
    dtype: torch.dtype
    int8: bool = False
    centres: int = CENTRES

    @property
    def for_hopper(self) -> bool:
        return self.name.startswith("hopper")

    @property
    def threads(self) -> int:
        return 384 if self.for_hopper else 128

    @property
    def shared_bytes(self) -> int:
        """All of a Hopper multiprocessor's, or half of a GeForce's."""
        return (227 if self.for_hopper else 49) * 1024

    @property
    def source(self) -> str:
        folder = files("foveate.kernels.cuda")
        parts = "ptx.cuh", *["hopper.cuh"] * self.for_hopper, "keys.cuh", f"{self.name}.cu"
        return "".join(f'#line 1 "{x}"\n' + folder.joinpath(x).read_text("utf-8") for x in parts)

    def options(self, capability: int) -> list[str]:
        macros = {"DIM": self.dim, "BF16": int(self.dtype == torch.bfloat16), **_MACROS}
        macros |= {"INT8": int(self.int8), "CENTRES": self.centres}
        macros |= {"SHARED_BYTES": self.shared_bytes}
        target = f"--gpu-architecture=sm_{capability}" + "a" * self.for_hopper
        defined = [f"-D{macro}={value}" for macro, value in macros.items()]
        # Left to itself the assembler schedules the mma.sync kernel into a few spills.
        frugal = [] if self.for_hopper else ["--ptxas-options=--register-usage-level=0"]
        return [target, "--std=c++17", "--ptxas-options=-v", *frugal, *defined]


LOADED: set[Kernel] = set()
"""Those that this process has run, for a benchmark that reads their machine code."""


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status.value != 0:
        raise RuntimeError(f"Foveate's CUDA kernels failed with {status.name}")
    return values[0] if values else None


def compile_kernel(kernel: Kernel, capability: int = 90) -> tuple[bytes, str]:
    """The cubin for GPUs of this compute `capability`, and the assembler's report. Needs no GPU."""
    options = [each.encode() for each in kernel.options(capability)]
    source, name = kernel.source.encode(), kernel.name.encode()
    program = _checked(nvrtc.nvrtcCreateProgram(source, name, 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        report = log.rstrip(b"\0").decode(errors="replace")
        if status.value != 0:
            raise RuntimeError(
                f"NVRTC could not compile Foveate's {kernel.name} kernel; backend='triton' does "
                f"without it.\n{report}"
            )
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), report


def cubin_of(kernel: Kernel, device: torch.device) -> bytes:
    """It is compiled once, and kept on disk beside Triton's kernels."""
    major, minor = torch.cuda.get_device_capability(device)
    capability, name = 10 * major + minor, f"{kernel.name}.cubin"
    facts = kernel.source, kernel.options(capability), nvrtc.nvrtcVersion()[1:]
    cache = get_cache_manager(hashlib.sha256(repr(facts).encode()).hexdigest())
    path = cache.get_file(name) or cache.put(compile_kernel(kernel, capability)[0], name)
    return Path(path).read_bytes()


@functools.cache
def _loaded(kernel: Kernel, device: torch.device) -> Any:
    # A module belongs to the current device's context, so `device` keys the cache.
    module = _checked(driver.cuModuleLoadData(cubin_of(kernel, device)))
    function = _checked(driver.cuModuleGetFunction(module, f"foveate_{kernel.name}".encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    _checked(driver.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
    LOADED.add(kernel)
    return function


def launch(
    kernel: Kernel, device: torch.device, blocks: int, *structs: Sequence[torch.Tensor | int]
) -> None:
    """Every field of a struct has 64 bits."""
    function = _loaded(kernel, device)
    offsets = list(itertools.accumulate((8 * len(each) for each in structs[:-1]), initial=0))
    shape = (blocks, 1, 1, kernel.threads, 1, 1, kernel.shared_bytes)

    def launcher(*fields: int, stream: int) -> None:
        values = array("q", fields)
        pointers = array("q", [values.buffer_info()[0] + offset for offset in offsets])
        table = pointers.buffer_info()[0]
        _checked(driver.cuLaunchKernel(function, *shape, driver.CUstream(stream), table, 0))

    launch_by_address(launcher, [field for each in structs for field in each])

"""Which implementation runs a call."""

import functools
import importlib
import sys
import warnings
from typing import Any

import torch

BACKENDS = ("auto", "reference", "triton", "hopper")
LARGEST_HEAD = 256


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


@functools.cache
def kernel_module(name: str) -> Any:
    """One of `foveate.kernels`, which need Triton and so are imported at their first use."""
    return importlib.import_module(f"foveate.kernels.{name}")


@functools.cache
def resolve(
    backend: str, device: torch.device, dtype: torch.dtype, head_dim: int, optional: bool = False
) -> str:
    """The backend that will run. A named one that cannot is an error; `auto` warns instead.

    `optional` says that the caller stays dense on a GPU where this gives the reference.
    """
    if backend == "reference":
        return backend
    obstacle = _triton_obstacle(device, dtype, head_dim)
    if backend != "auto":
        if obstacle is None and backend == "hopper":
            obstacle = _hopper_obstacle(device, head_dim)
        if obstacle is not None:
            kind, cause = type(obstacle), obstacle.args[0]
            raise kind(f"backend={backend!r} cannot run: {cause}")
        return backend

    if obstacle is not None and optional and device.type == "cuda":
        warnings.warn(f"Foveate keeps attention dense and only forecasts: {obstacle}", stacklevel=2)
    elif isinstance(obstacle, ImportError) or (obstacle is not None and device.type == "cuda"):
        warnings.warn(f"Foveate fell back to its slow PyTorch reference: {obstacle}", stacklevel=2)
    if obstacle is not None or device.type != "cuda":
        return "reference"
    obstacle = _hopper_obstacle(device, head_dim)
    if isinstance(obstacle, ImportError):
        warnings.warn(f"Foveate fell back to its portable kernels: {obstacle}", stacklevel=2)
    return "hopper" if obstacle is None else "triton"


def _triton_obstacle(device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
    if device.type == "cuda" and torch.version.hip:
        return ValueError("the kernels do not run on ROCm")
    try:
        triton = importlib.import_module("triton")
    except ImportError:
        package = "triton-windows" if sys.platform == "win32" else "triton"
        return ImportError(f"Triton is not installed (pip install '{package}>=3.6')")
    if triton.knobs.runtime.interpret:
        if dtype == torch.bfloat16:
            return TypeError("Triton's interpreter multiplies bfloat16 wrongly; use float16")
    elif device.type != "cuda":
        return ValueError(f"the kernels need CUDA tensors, and these are on {device}")
    elif torch.cuda.get_device_capability(device) < (8, 0):
        return ValueError("the kernels need a GPU of compute capability 8.0 or later")
    if dtype not in (torch.float16, torch.bfloat16):
        return TypeError(f"the kernels take bfloat16 or float16, not {dtype}")
    if head_dim > LARGEST_HEAD:
        return ValueError(f"the kernels take head sizes up to {LARGEST_HEAD}, not {head_dim}")
    return None


def _hopper_obstacle(device: torch.device, head_dim: int) -> Exception | None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return ValueError("the Hopper kernels need an H100 or H200")
    if head_dim not in (64, 128):
        return ValueError(f"the Hopper kernels take head sizes 64 and 128, not {head_dim}")
    try:
        importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
    except (ImportError, RuntimeError):
        return ImportError("NVRTC is not installed (pip install cuda-bindings nvidia-cuda-nvrtc)")
    return None

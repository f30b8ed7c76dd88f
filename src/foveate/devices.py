"""Where the commands run, in what precision, and how long work takes there."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

_CAPTURED: dict[int, Tensor] = {}


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU. Most CPUs are faster in float32."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, compute_dtype(device) == torch.bfloat16)


def resident(build: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Caches a table that is built on the CPU, on the device that is given as a first argument.

    The result must not be changed. Once a CUDA graph has captured it, it is never freed.
    """

    @functools.lru_cache(maxsize=512)
    def cached(device: torch.device, *key: Any) -> Tensor:
        if _capturing(device):
            raise RuntimeError("run this shape once before capturing it in a CUDA graph")
        # Another thread is outside the caller's modes, and outside a graph's pool of memory.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(lambda: build(*key).to(device)).result()

    @functools.wraps(build)
    def find(device: torch.device, *key: Any) -> Tensor:
        table = cached(device, *key)
        if _capturing(device):
            _CAPTURED[id(table)] = table
        return table

    return find


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def upload(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, without waiting for the GPU's earlier work."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def download(x: Tensor) -> Callable[[], Tensor]:
    """Start to copy `x` to the CPU, and return a function that waits for that copy alone."""
    if not x.is_cuda:
        return lambda: x
    copy, done = x.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(x.device))

    def arrived() -> Tensor:
        done.synchronize()
        return copy

    return arrived


class Architecture(Enum):
    """What a GPU's fastest dense attention runs on. A CPU counts as `HOPPER`, as the costs do."""

    HOPPER = "wgmma"
    DATA_CENTRE_BLACKWELL = "tcgen05"
    OTHER = "mma.sync, or AMD's matrix cores"


def architecture_of(device: torch.device) -> Architecture:
    if device.type != "cuda":
        return Architecture.HOPPER
    major = 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]
    if major in (10, 11):
        return Architecture.DATA_CENTRE_BLACKWELL
    return Architecture.HOPPER if major == 9 else Architecture.OTHER


def capacity(device: torch.device) -> tuple[float | None, float | None]:
    """A GPU's rough FLOP/s in dense attention, and the bytes that this process may use."""
    if device.type != "cuda":
        return None, None
    card = torch.cuda.get_device_properties(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device)
    each = 1.6e12 if architecture_of(device) is Architecture.OTHER else 4.3e12
    return each * card.multi_processor_count, card.total_memory * allowed


def synchronized_time() -> float:
    """The time in seconds, read once any GPU has finished the work that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def milliseconds(call: Callable[[], object], device: torch.device, seconds: float = 0.3) -> float:
    """The median time of `call`, which has run before, repeated back to back for `seconds`."""
    first = _times(call, device, 1)[0]
    if first > 1000 * seconds:
        return first
    return median(_times(call, device, min(100, max(3, round(1000 * seconds / first)))))


def _times(call: Callable[[], object], device: torch.device, count: int) -> list[float]:
    if device.type != "cuda":
        clock = [time.perf_counter()]
        for _ in range(count):
            call()
            clock.append(time.perf_counter())
        return [1000 * (end - start) for start, end in pairwise(clock)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    torch.cuda.synchronize()
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in pairwise(events)]

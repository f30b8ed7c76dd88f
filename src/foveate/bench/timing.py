"""The memory that a call takes, the kernels that it runs, and the host's time for it."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

import torch
from torch.profiler import ProfilerActivity, profile

from foveate.devices import best_device

_STAGES = {
    "_pool": "pooling",
    "_count": "scheduling",
    "_schedule": "scheduling",
    "_scale": "rounding",
    "_round": "rounding",
    "_centres": "centres",
    "_nearest_centres": "centres",
    "_normalise": "normalisers",
    "_rank": "scores",
    "foveate_hopper_mark": "scores",
    "_threshold": "thresholds",
    "_forward": "forward kernel",
    "foveate_hopper_forward": "forward kernel",
    "foveate_mma_forward": "forward kernel",
    "_row_terms": "before backward",
    "_exponents": "before backward",
    "_clear": "zeroing",
    "_backward": "backward kernel",
    "foveate_hopper_backward": "backward kernel",
    "_finish": "after backward",
}


class PeakMemory:
    """A context that finds how much GPU memory was allocated in it, at most."""

    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.gib: float | None = None

    def __enter__(self) -> "PeakMemory":
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
            self.before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_: object) -> None:
        if self.on_gpu:
            self.gib = (torch.cuda.max_memory_allocated() - self.before) / 2**30


@contextmanager
def memory_cap(gib: float | None) -> Iterator[None]:
    """A context in which PyTorch may allocate at most `gib` of the GPU, if there is one."""
    if (device := best_device()).type != "cuda":
        yield
        return
    whole = torch.cuda.get_device_properties(device).total_memory
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / whole) if gib else 1.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def stages(call: Callable[[], object], repeats: int) -> dict[str, float]:
    """Milliseconds that the GPU spends in each of Foveate's stages during `call`.

    Once the profiler has run, every launch in the process is slower. So time everything first.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    spent: Counter[str] = Counter()
    for event in trace.key_averages():
        spent[_STAGES.get(event.key, "other")] += event.self_device_time_total
    return {stage: micros / 1000 / repeats for stage, micros in spent.items()}


def host_milliseconds(call: Callable[[], object]) -> float:
    """The median time until `call` returns, in a run too short to fill the GPU's queue."""
    times = []
    torch.cuda.synchronize()
    for _ in range(21):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times)

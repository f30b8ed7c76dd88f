"""The memory that a call takes, and the kernels that it runs."""

from collections import Counter
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

_STAGES = {
    "_pool": "pooling",
    "_centres": "centres",
    "_normalise": "normalisers",
    "_rank": "scores",
    "foveate_mark": "scores",
    "_threshold": "thresholds",
    "_forward": "forward kernel",
    "foveate_forward": "forward kernel",
    "_row_terms": "before backward",
    "_backward": "backward kernel",
    "foveate_backward": "backward kernel",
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


def stages(call: Callable[[], object], repeats: int) -> dict[str, float]:
    """Milliseconds that the GPU spends in each of Foveate's stages during `call`."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    spent: Counter[str] = Counter()
    for event in trace.key_averages():
        spent[_STAGES.get(event.key, "other")] += event.self_device_time_total
    return {stage: micros / 1000 / repeats for stage, micros in spent.items()}

"""ComfyUI's rules for GPU memory: how much a cache may take, and how it must be allocated."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from foveate.policy.shapes import CallShape
from foveate.policy.storage import GPU_SHARE

_HEADROOM = 1.5  # ComfyUI batches conditions while this many times their need is free
_WORKING_COPIES = 4  # of a layer's queries, that a sparse call takes beyond a dense one


def cache_bytes(patcher: Any, noise: Tensor, shape: CallShape) -> float:
    """What the whole model and ComfyUI's own estimate for sampling leave for a cache.

    The cache never displaces weights, since streaming them would cost more than it saves.
    """
    from comfy import model_management as memory

    device, model = patcher.load_device, patcher.model
    spare = memory.get_total_memory(device) - patcher.model_size() - memory.extra_reserved_memory()
    rows = shape.batch * (shape.tokens + shape.text) * shape.heads
    working = _WORKING_COPIES * rows * shape.head_dim * shape.itemsize
    needs = [
        _HEADROOM * model.memory_required([count * len(noise), *noise.shape[1:]]) + count * working
        for count in (2, 1)
    ]
    need = next((each for each in needs if each < spare), needs[-1])
    # A residual in 16 bits and a selection for each of two CFG branches, and a little more.
    largest = 2.2 * shape.layers * rows * (2 * shape.head_dim + shape.tokens / 1024)
    room = max(0.0, min(spare - need, GPU_SHARE * spare, largest))
    # Under dynamic VRAM, idle models' weights make way by themselves when memory is allocated.
    is_dynamic = getattr(patcher, "is_dynamic", bool)()
    if room and not is_dynamic and memory.get_free_memory(device) < need + room:
        in_use = [each for each in memory.current_loaded_models if each.currently_used]
        memory.free_memory(need + room, device, in_use)
        room = max(0.0, min(room, memory.get_free_memory(device) - need))
    return room


def _prefetching() -> Any:
    """ComfyUI's module for prefetched weights and recorded allocations. Old releases have none."""
    import comfy

    return getattr(comfy, "model_prefetch", None)


def unrecorded() -> AbstractContextManager[object]:
    """A context whose allocations ComfyUI does not record.

    Releases after 0.33 record a block's allocations and replay them for the next. Foveate's differ
    from block to block, and its cache outlives them. These contexts do not nest: leaving any of
    them starts the recording again.
    """
    return getattr(_prefetching(), "pause_malloc_graph", contextlib.nullcontext)()


def clean_up_failed_call() -> None:
    """End the prefetching and the recording that a model has left open, before it runs again."""
    getattr(_prefetching(), "cleanup_prefetch_queues", bool)()

"""Fits a pipeline on a GPU, by diffusers' offloading and its VAEs' tiles."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

from foveate.devices import capacity
from foveate.progress import say

OFFLOADS = "auto", "none", "model", "group"
_FOR_WEIGHTS = 0.6  # of the GPU; the rest is for activations and the attention cache
_FOR_ENCODING = 0.85  # an encoder of text or images has hardly any activations
_NOT_IN_FP8 = "lora_", "norm", "embed", "proj_out"


def _models(pipeline: Any) -> dict[str, nn.Module]:
    return {name: x for name, x in pipeline.components.items() if isinstance(x, nn.Module)}


def sizes_of(pipeline: Any) -> list[int]:
    """The bytes of each model's weights."""
    return [sum(w.nbytes for w in model.parameters()) for model in _models(pipeline).values()]


def needed_offload(sizes: Collection[int], memory: float | None) -> str:
    """The fastest way to run models of these `sizes` on a GPU with `memory`."""
    if memory is None or sum(sizes) <= _FOR_WEIGHTS * memory:
        return "none"
    return "model" if max(sizes) <= _FOR_WEIGHTS * memory else "group"


def place(pipeline: Any, device: torch.device, offload: str) -> None:
    """Put a pipeline on `device`, or offload its models or their blocks as `offload` says."""
    by_model = getattr(pipeline, "model_cpu_offload_seq", None) is not None
    if offload == "auto":
        offload = needed_offload(sizes_of(pipeline), capacity(device)[1])
        offload = "group" if offload == "model" and not by_model else offload
        if offload != "none":
            say(f"The weights leave too little GPU memory, so this runs with --offload {offload}")
    if offload == "none":
        pipeline.to(device)
    elif offload == "group":
        for name, model in _models(pipeline).items():
            _stream(name, model, device)
    elif by_model:
        pipeline.enable_model_cpu_offload(device=device)
    else:
        raise ValueError(f"{type(pipeline).__name__} cannot offload by model; try --offload group")


def store_in_fp8(model: Any, dtype: torch.dtype) -> None:
    """Each large layer's weights are cast to `dtype` only while it runs."""
    skipped = (*_NOT_IN_FP8, *(model._skip_layerwise_casting_patterns or ()))
    skipped += tuple(model._keep_in_fp32_modules or ())
    model.enable_layerwise_casting(torch.float8_e4m3fn, dtype, skipped)


def _stream(name: str, model: nn.Module, device: torch.device) -> None:
    if name.startswith("transformer"):  # by blocks, whose compiled code then meets no hook
        options = {"num_blocks_per_group": 1, "use_stream": device.type == "cuda"}
        apply_group_offloading(model, device, **options)
    elif "encoder" in name:
        apply_group_offloading(model, device, offload_type="leaf_level")
    else:
        model.to(device)


def move_encoders(pipeline: Any, device: torch.device) -> None:
    """Bring the models of `pipeline` to `device`. Without room, their layers come one by one."""
    models, memory = _models(pipeline).values(), capacity(device)[1]
    if any(hasattr(x, "_diffusers_hook") for model in models for x in model.modules()):
        return
    coming = sum(w.nbytes for model in models for w in model.parameters() if not w.is_cuda)
    if memory and coming + torch.cuda.memory_allocated(device) > _FOR_ENCODING * memory:
        place(pipeline, device, "group")
    else:
        for model in models:
            model.to(device)


def tile_when_full(vae: Any) -> Any:
    """Make `vae` switch to tiles when a video does not fit on the GPU whole."""

    def retrying(stock: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(stock)
        def run(*args: object, **kwargs: object) -> object:
            try:
                return stock(*args, **kwargs)
            except torch.OutOfMemoryError:
                if getattr(vae, "use_tiling", True):
                    raise
            # Outside the handler, whose traceback holds the memory.
            say("The video does not fit on the GPU whole, so the VAE works in tiles")
            vae.enable_tiling()
            return stock(*args, **kwargs)

        return run

    vae.encode, vae.decode = retrying(vae.encode), retrying(vae.decode)
    return vae

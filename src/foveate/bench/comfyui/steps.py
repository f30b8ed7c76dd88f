"""MiniMax-H3 and LTX-2 at their real widths, with as many blocks as fit into a smaller GPU.

The weights are random, so they give the policy nothing to go by, and sparse steps are forced.
"""

import dataclasses
import gc
import time
from collections.abc import Callable, Mapping
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

import torch

from foveate.bench.comfyui import host
from foveate.bench.timing import memory_cap
from foveate.integrations.comfyui.nodes import Foveate
from foveate.integrations.comfyui.sampling import KEY
from foveate.policy.layer_history import PROBE_KEEP
from foveate.policy.plans import Action, LayerPlan, StepPlan
from foveate.runtime.model import Variant

STEPS = 4
_RESERVED = 2**30  # for the CUDA context and the desktop
_GIB = 2**30


class Template(NamedTuple):
    """A model as ComfyUI's own template samples it.

    Attributes:
        kind, config: as `host.empty_model` takes them.
        latents: the shapes of the video and of its audio.
        text: the shape of the prompt's embedding.
        conditions: gives the prompt's other fields.
    """

    kind: str
    config: Mapping[str, object]
    latents: tuple[tuple[int, ...], tuple[int, ...]]
    text: tuple[int, int]
    conditions: Callable[[], dict[str, object]] = dict


def _first_frame() -> dict[str, object]:
    frame = {"resolved_frame_index": 0, "latent": torch.randn(1, 24, 1, 40, 40)}
    return {"minimax_keyframes": [frame]}


_LTX2: dict[str, object] = {"image_model": "ltxav", "rope_type": "split", "connector_num_layers": 1}
_LTX2 |= {"use_middle_indices_grid": True, "causal_temporal_positioning": True}
TEMPLATES = {
    "MiniMax-H3, 640×640, 124 frames from an image": Template(
        "MiniMaxH3",
        {"image_model": "minimax_h3", "token_refiner_num_layers": 1},
        ((1, 24, 37, 40, 40), (1, 32, 2, 207)),
        (512, 5120),
        _first_frame,
    ),
    "LTX-2, 1280×704, 121 frames": Template(
        "LTXAV", _LTX2, ((1, 128, 16, 22, 40), (1, 8, 126, 16)), (1024, 7680)
    ),
}


class Run(NamedTuple):
    """`step_seconds` is the median of the steps after the first, and `seconds` that of all."""

    seconds: float
    step_seconds: float
    peak_gib: float
    schedule: str


def _all_sparse(plan: StepPlan, step: int) -> StepPlan:
    sparse = LayerPlan(Action.SPARSE, (PROBE_KEEP,), error=0.0)
    return dataclasses.replace(plan, layers=(sparse,) * len(plan.layers))


def _with_blocks(template: Template, count: int) -> Any:
    return host.random_model(template.kind, {**template.config, "num_layers": count})


def _timed(template: Template, model: Any, steps: int = STEPS) -> Run:
    from comfy.nested_tensor import NestedTensor

    def note_time(*_: object) -> None:
        torch.cuda.synchronize()
        times.append(time.perf_counter())

    torch.manual_seed(0)
    prompt = [[torch.randn(1, *template.text), template.conditions()]]
    empty, times = NestedTensor([torch.zeros(shape) for shape in template.latents]), list[float]()
    torch.cuda.reset_peak_memory_stats()
    note_time()
    host.sample(model, (prompt, prompt), empty, 0, steps, callback=note_time)
    accelerator = model.get_attachment(KEY)
    return Run(
        times[-1] - times[0],
        median(end - start for start, end in pairwise(times[1:])),
        torch.cuda.max_memory_allocated() / _GIB,
        accelerator.reports[-1].schedule if accelerator else "",
    )


def _unload() -> None:
    from comfy import model_management

    model_management.unload_all_models()
    gc.collect()
    torch.cuda.empty_cache()


def _blocks_that_fit(template: Template, room: float) -> int:
    """How many blocks fit beside a sparse step's activations, which do not grow with depth."""
    sizes = [_with_blocks(template, count).model_size() for count in (1, 2)]
    peak = _timed(template, _forced(_with_blocks(template, 1)), 2).peak_gib * _GIB
    _unload()
    return 1 + int((room - peak) // (sizes[1] - sizes[0]))


def _forced(model: Any) -> Any:
    (model,) = Foveate().patch(model, "1e-6")  # which forecasts no step
    model.get_attachment(KEY).variant = Variant(replan=_all_sparse)
    return model


def measure(template: Template, cap_gib: float) -> tuple[int, dict[str, Run]]:
    """The number of blocks that fit, and the figures of a warm run of each kind."""
    from comfy import model_management as memory

    total = torch.cuda.get_device_properties().total_memory
    before = memory.EXTRA_RESERVED_VRAM, memory.vram_state
    # As with --reserve-vram and --highvram.
    memory.EXTRA_RESERVED_VRAM = total - cap_gib * _GIB + _RESERVED
    memory.vram_state = memory.VRAMState.HIGH_VRAM
    try:
        with memory_cap(cap_gib):
            blocks = _blocks_that_fit(template, cap_gib * _GIB - _RESERVED)
            plain = _with_blocks(template, blocks)
            models = {
                "without the node": plain,
                "every step sparse": _forced(plain),
                "no saving allowed": Foveate().patch(plain, "1e-6")[0],
            }
            for model in models.values():
                _timed(template, model, 2)
            return blocks, {name: _timed(template, model) for name, model in models.items()}
    finally:
        memory.EXTRA_RESERVED_VRAM, memory.vram_state = before
        _unload()

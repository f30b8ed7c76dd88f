"""Training steps of large models on one GPU, with random weights of their real shapes."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from foveate.bench import fitting, step
from foveate.bench.projection import SHAPES, Setup, Shape, project
from foveate.bench.timing import memory_cap
from foveate.data.runs import Lora
from foveate.devices import best_device, capacity
from foveate.integrations.apply import apply
from foveate.integrations.models import WAN
from foveate.ops.dense import fastest_dense
from foveate.ops.order import Grid
from foveate.pipelines import spec_for
from foveate.policy.cluster import Cluster
from foveate.train import weights
from foveate.train.adapters import add_lora
from foveate.train.presets import Preset
from foveate.train.step import Batch, distilling, make_optimizer, train_step

KEEP = 0.1
_TEXT = step.WAN_1_3B.text_tokens, step.WAN_1_3B.text_dim
_CHANNELS = 16
_USABLE = 0.85  # of the GPU's memory, since the projection leaves out the allocator's waste
_480P = 21, 30, 52


class Case(NamedTuple):
    """With a `cap_gib`, a LoRA learns over weights on the host. Otherwise all weights learn."""

    shape: Shape
    grid: Grid
    cap_gib: int | None = None
    fp8: bool = False


CASES = (
    Case(SHAPES["wan-14b"], _480P, 24),
    Case(SHAPES["wan-14b"], _480P, 24, fp8=True),
    Case(SHAPES["2.7b"], (32, 64, 64)),
    Case(SHAPES["30b"], _480P),
)


class Row(NamedTuple):
    """One kind of step. `foveate plan` projects only the training of all weights."""

    name: str
    seconds: float
    peak_gib: float | None
    projected_seconds: float | None = None
    projected_gib: float | None = None


def _projected(case: Case) -> dict[str, tuple[float, float]]:
    """The seconds and GiB of a dense and of a sparse step."""
    setup = Setup(case.shape, math.prod(case.grid), 1, True, Cluster())
    dense, *_, sparse = project(setup, KEEP, None)["rows"]
    rows = {"dense": dense, "sparse": sparse}
    return {name: (row["step_seconds"], row["memory_gib"]) for name, row in rows.items()}


def with_blocks_that_fit(case: Case) -> Case:
    """As many of its blocks as the projection puts into this GPU."""
    if case.cap_gib or (memory := capacity(best_device())[1]) is None:
        return case
    for blocks in range(case.shape.blocks, 0, -1):
        smaller = case._replace(shape=case.shape._replace(blocks=blocks))
        if _projected(smaller)["sparse"][1] * 2**30 <= _USABLE * memory:
            return smaller
    raise MemoryError(f"not even one block of {case.shape.name} fits on this GPU")


def _model(case: Case, text_width: int) -> Any:
    shape, device = case.shape, best_device()
    preset = Preset(shape.blocks, shape.heads, shape.head_dim, shape.ffn_dim, settings={})
    config = preset.config(_CHANNELS, text_width)
    if case.cap_gib is None:
        with device:
            model = WAN.model_class(**config)
        return weights.made_ready(model, WAN, weights.Running(compile=True), device)
    # Not in pinned memory, since the trainer's weights are mapped from their files.
    model = fitting.random_transformer(config, pinned=False)
    add_lora(model, WAN, Lora())
    return weights.made_ready(model, WAN, weights.Running(fp8=case.fp8, offload="all"), device)


@contextmanager
def _first_block_alone(model: Any) -> Iterator[None]:
    every, model.blocks = model.blocks, model.blocks[:1]
    try:
        yield
    finally:
        model.blocks = every


def measure(case: Case, text: tuple[int, int] = _TEXT) -> Iterator[Row]:
    """A sparse and a dense step and, for a LoRA, a distilling one. Each is timed once."""
    device = best_device()
    with memory_cap(case.cap_gib), fastest_dense():
        model = _model(case, text[1])
        (batch,) = step.random_batch(case.grid, *text, device)
        optimizer, kinds = make_optimizer(model), {"sparse": batch, "dense": batch}
        if case.cap_gib:
            kinds["distilling"] = Batch(batch.example, distilling(spec_for(None), None))
        projected = {} if case.cap_gib else _projected(case)
        for name, own in kinds.items():
            # All blocks share their compiled code. This step also makes the optimiser's state.
            # The first one over weights on the host also allocates every block's pinned memory.
            is_whole = case.cap_gib is not None and name == "sparse"
            with nullcontext() if is_whole else _first_block_alone(model), _attention(model, name):
                train_step(model, optimizer, [own])
            gc.collect()
            row: dict[str, Any] = {}
            with _attention(model, name), fitting.measured(row, name):
                loss = train_step(model, optimizer, [own])
            if not loss.isfinite().all():
                raise FloatingPointError(f"the {name} step of {case.shape.name} is not finite")
            yield Row(name, row[name]["seconds"], row[name]["peak_gib"], *projected.get(name, ()))


@contextmanager
def _attention(model: Any, step: str) -> Iterator[None]:
    """A sparse step leaves out the profiler, which in training runs once in 16 steps."""
    if step == "dense":
        yield
        return
    with apply(model, keep=KEEP, dispatch="sparse") as handle, handle.validating():
        yield

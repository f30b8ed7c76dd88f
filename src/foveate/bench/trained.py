"""q, k and v of a trained model, taken halfway through making a video."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveate.bench.contenders import Inputs
from foveate.generate.samplers import Sampler
from foveate.generate.subjects import Subject
from foveate.integrations.apply import attach
from foveate.integrations.models import WAN
from foveate.integrations.spec import self_attentions
from foveate.ops.order import Grid
from foveate.ops.placement import Placement
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.config import Config
from foveate.runtime.model import Variant

_STEPS, _TAKEN_AT, _FEW_STEPS = 12, 9, 4
_PROMPT = "A dog runs along a beach at sunset, and waves break behind it."


def _wan_of(pipeline: Any) -> Any:
    if not isinstance(pipeline.transformer, WAN.model_class):
        raise ValueError("q, k and v can be taken from Wan models only")
    return pipeline.transformer


def trained_inputs(sampler: Sampler, grid: Grid, heads: int) -> Inputs:
    """`heads` heads, spread evenly over the model's blocks, from dense sampling at `grid`."""
    transformer = _wan_of(sampler.pipeline)
    modules = list(self_attentions(transformer, WAN).values())
    each = transformer.config.num_attention_heads
    if heads > each * len(modules):
        raise ValueError(f"the model has {each * len(modules)} heads in all, fewer than {heads}")
    (_, in_time, in_space), patch = sampler.encoder.latents, transformer.config.patch_size
    request = sampler.request(
        prompt=sampler.prompts[0] if sampler.prompts else _PROMPT,
        frames=(grid[0] * patch[0] - 1) * in_time + 1,
        height=grid[1] * patch[1] * in_space,
        width=grid[2] * patch[2] * in_space,
        steps=_STEPS,
        guidance=1.0,
    )
    sample = functools.partial(sampler, request, "Sampling for q, k and v")
    return _taken(sampler.pipeline, sample, heads, len(modules), each, _TAKEN_AT * len(modules))[0]


def inputs_of(subject: Subject, heads: int) -> tuple[Inputs, Grid]:
    """The same from a benchmark's first request, in the last of a few steps, with their grid."""
    transformer = _wan_of(subject.pipeline)
    case, blocks = subject.cases[0], len(self_attentions(transformer, WAN))
    calls = 2 if (case.about.get("guidance") or 1) > 1 else 1
    skipped, each = (_FEW_STEPS - 1) * calls * blocks, transformer.config.num_attention_heads
    return _taken(subject.pipeline, lambda: case.denoise(_FEW_STEPS), heads, blocks, each, skipped)


def _taken(
    pipeline: object, sample: Callable[[], object], heads: int, blocks: int, each: int, skipped: int
) -> tuple[Inputs, Grid]:
    """The q, k and v of the pass that follows `skipped` attention calls.

    The model has so many `blocks`, with `each` heads in each.
    """
    wanted = [(number * blocks // heads, number % each) for number in range(heads)]
    taken: list[list[Tensor]] = []
    calls, grids = itertools.count(), list[Grid]()

    def take(layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        if 0 <= next(calls) - skipped < blocks:
            grids.append(placement.grid)
            own = (head for block, head in wanted if block == layer)
            taken.extend([x[:, :, head].clone() for x in inputs] for head in own)

    with attach(pipeline, Config(dispatch="dense"), variant=Variant(observer=take)):
        sample()
    q, k, v = (torch.stack(parts, 2) for parts in zip(*taken, strict=True))
    return (q, k, v), grids[0]

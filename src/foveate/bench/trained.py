"""q, k and v of a trained model, taken halfway through making a video."""

import itertools

import torch
from torch import Tensor

from foveate.bench.contenders import Inputs
from foveate.generate.samplers import Sampler
from foveate.integrations.apply import attach
from foveate.integrations.models import WAN
from foveate.integrations.spec import self_attentions
from foveate.ops.order import Grid
from foveate.ops.placement import Placement
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.config import Config
from foveate.runtime.model import Variant

_STEPS, _TAKEN_AT = 12, 9
_PROMPT = "A dog runs along a beach at sunset, and waves break behind it."


def trained_inputs(sampler: Sampler, grid: Grid, heads: int) -> Inputs:
    """`heads` heads, spread evenly over the model's blocks, from dense sampling at `grid`."""
    transformer = sampler.pipeline.transformer
    if not isinstance(transformer, WAN.model_class):
        raise ValueError("q, k and v can be taken from Wan models only")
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
    wanted = [divmod(index * each * len(modules) // heads, each) for index in range(heads)]
    taken: list[list[Tensor]] = []

    calls = itertools.count()

    def take(layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        if next(calls) // len(modules) == _TAKEN_AT:
            for block, head in wanted:
                if block == layer:
                    taken.append([x[:, :, head].clone() for x in inputs])

    with attach(sampler.pipeline, Config(dispatch="dense"), variant=Variant(observer=take)):
        sampler(request, "Sampling for q, k and v")
    q, k, v = (torch.stack(parts, 2) for parts in zip(*taken, strict=True))
    return q, k, v

"""q, k and v of a trained model, taken halfway through making a video."""

from typing import Any

import torch
from torch import Tensor

from foveate.bench.contenders import Inputs
from foveate.generate.samplers import Sampler
from foveate.models import wan
from foveate.ops.order import Grid

_STEPS, _TAKEN_AT = 12, 9
_PROMPT = "A dog runs along a beach at sunset, and waves break behind it."


def trained_inputs(sampler: Sampler, grid: Grid, heads: int) -> Inputs:
    """`heads` heads, spread evenly over the model's blocks, from dense sampling at `grid`."""
    transformer = sampler.pipeline.transformer
    if not isinstance(transformer, wan.TRANSFORMER):
        raise ValueError("q, k and v can be taken from Wan models only")
    modules = list(wan.self_attentions(transformer).values())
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

    def take(attn: Any, args: tuple[Any, ...]) -> None:
        if sampler.pipeline.scheduler.step_index == _TAKEN_AT:
            projected = wan.project(attn, args[0], args[3])
            for block, head in wanted:
                if modules[block] is attn:
                    taken.append([x[:, :, head].clone() for x in projected])

    hooks = [attn.register_forward_pre_hook(take) for attn in modules]
    try:
        sampler(request, "Sampling for q, k and v")
    finally:
        for hook in hooks:
            hook.remove()
    q, k, v = (torch.stack(parts, 2) for parts in zip(*taken, strict=True))
    return q, k, v

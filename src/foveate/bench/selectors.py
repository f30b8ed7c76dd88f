"""Learned selection beside the one that needs no training: what each holds, and its time."""

import functools
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from foveate.bench import timing
from foveate.devices import milliseconds
from foveate.models import wan
from foveate.models.handle import Handle
from foveate.ops.attention import autocast_inputs
from foveate.ops.order import Grid, layout_of
from foveate.sparsity import budget, predictor, profiler
from foveate.sparsity.config import Config
from foveate.sparsity.profiler import SHARES, STRETCHES, Profile
from foveate.sparsity.selector import Selector
from foveate.sparsity.site import Sight
from foveate.train.step import Batch, loss_of


def selection_times(q: Tensor, k: Tensor, grid: Grid, keep: float) -> dict[str, dict[str, float]]:
    """Projections included. `gpu_ms` leaves out the time that the GPU waits for the host."""
    weights = predictor.fitted(predictor.moments(q, k, 0), min(Config().rank, q.shape[-1]))
    layout, shares = layout_of(grid, q.device), q.new_full((1, 1), keep, dtype=torch.float32)
    times = {}
    for name, used in (("pooled", None), ("learned", weights.to(q.device))):
        call = functools.partial(Selector("auto", used).select, q, k, layout, shares)
        call()
        times[name] = {"ms": milliseconds(call, q.device)}
        if q.is_cuda:
            times[name]["gpu_ms"] = sum(timing.stages(call, 10).values())
    return times


@torch.no_grad()
def selection_quality(
    model: Any, handle: Handle, batches: Iterable[Batch], keep: float
) -> dict[str, dict[str, Any]]:
    """Recall and output error of each block at `keep`, on the q, k and v that `batches` give."""
    state = handle.state_dict()
    weights = state["predictors"]
    stretch = STRETCHES[int(state["order"])]
    modules = list(wan.self_attentions(model).values())
    seen: dict[str, list[list[Tensor]]] = {
        name: [[] for _ in modules] for name in ("pooled", "learned")
    }

    def measure(attn: Any, args: tuple[Any, ...]) -> None:
        q, k, v = autocast_inputs(*wan.project(attn, args[0], args[3]))
        block, layout = modules.index(attn), layout_of(grid, q.device, stretch=stretch)
        for name, used in (("pooled", None), ("learned", weights[block].to(q.device))):
            sight, found = Sight(q, k, v, layout, Selector("auto", used)), seen[name][block]
            orders = [layout] * len(STRETCHES)
            found.append(profiler.measure(sight, orders, keep, True, len(found)).cpu())

    hooks = [attn.register_forward_pre_hook(measure) for attn in modules]
    try:
        for batch in batches:
            grid = wan.grid_of(model, batch.example.clean)
            loss_of(model, batch)
    finally:
        for hook in hooks:
            hook.remove()

    def at_keep(by_share: Tensor) -> float:
        return budget.between(SHARES, by_share.sum(-1).tolist(), keep)

    found = {}
    for name, blocks in seen.items():
        profiles = [Profile.of(torch.stack(each).mean(0)) for each in blocks]
        recalls = [at_keep(p.held) / at_keep(p.best) for p in profiles]
        errors = [at_keep(p.squares[1:]) ** 0.5 for p in profiles]
        found[name] = {"recall": fmean(recalls), "error": fmean(errors), "recalls": recalls}
    return found

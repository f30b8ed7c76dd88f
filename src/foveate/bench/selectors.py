"""Learned selection beside the one that needs no training: what each holds, and its time."""

import functools
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from foveate.generate.samplers import Sampler
from foveate.ops.backends import AUTO
from foveate.ops.order import STRETCHES, Grid, layout_of
from foveate.ops.placement import Placement
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy import budget
from foveate.policy.config import Config
from foveate.predictors import predictor, profiler
from foveate.predictors.profiler import SHARES, Profile
from foveate.runtime.model import Variant
from foveate.train.step import Batch, loss_of


def selections(q: Tensor, k: Tensor, grid: Grid, keep: float) -> dict[str, Callable[[], Tensor]]:
    """For each selector, a warmed-up function that runs it with its projections."""
    weights = predictor.fitted(predictor.moments(q, k, 0), min(Config().rank, q.shape[-1]))
    layout, shares = layout_of(grid, q.device), q.new_full((1, 1), keep, dtype=torch.float32)
    calls: dict[str, Callable[[], Tensor]] = {}
    for name, used in (("pooled", None), ("learned", weights.to(q.device))):
        calls[name] = functools.partial(Selector(AUTO, used).select, (q, k, k), layout, shares)
        calls[name]()
    return calls


@torch.no_grad()
def selection_quality(
    sampler: Sampler, batches: Iterable[Batch], keep: float
) -> dict[str, dict[str, Any]]:
    """Recall and output error of each block at `keep`, on the q, k and v that `batches` give."""
    seen: dict[str, dict[int, list[Tensor]]] = {"pooled": {}, "learned": {}}

    def measure(layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        for name, used in (("pooled", None), ("learned", selector.weights)):
            view = placement.view(inputs, Selector(AUTO, used))
            orders, found = [view.layout] * len(STRETCHES), seen[name].setdefault(layer, [])
            found.append(profiler.measure(view, orders, keep, True, len(found)).cpu())

    with sampler.accelerated(sampler.attention, Variant(observer=measure)) as handle:
        for batch in batches:
            with handle.validating():
                loss_of(sampler.pipeline.transformer, batch)

    def at_keep(by_share: Tensor) -> float:
        return budget.between(SHARES, by_share.sum(-1).tolist(), keep)

    found = {}
    for name, blocks in seen.items():
        profiles = [Profile.of(torch.stack(each).mean(0)) for each in blocks.values()]
        recalls = [at_keep(p.held) / at_keep(p.best) for p in profiles]
        errors = [at_keep(p.squares[1:]) ** 0.5 for p in profiles]
        found[name] = {"recall": fmean(recalls), "error": fmean(errors), "recalls": recalls}
    return found

"""Checks a real cluster: every layout against one process, and its time beside the projection."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from foveate import ranks
from foveate.bench.card import measure_card
from foveate.bench.links import measure_links, slowest_seconds
from foveate.devices import best_device, compute_dtype
from foveate.distributed import agreement
from foveate.distributed.group import Group
from foveate.distributed.transport import Transport
from foveate.integrations.apply import apply, attach
from foveate.integrations.video_attention import VideoAttention
from foveate.ops.order import Grid
from foveate.policy import layout_costs
from foveate.policy.cluster import Cluster
from foveate.policy.config import Config
from foveate.policy.splits import all_splits

_ALLOWED = {torch.float32: 2e-3, torch.bfloat16: 2e-2}  # a key at a threshold may change sides


def survey(head_dims: list[int]) -> Cluster:
    """Measure the GPUs and the links of the cluster that this job runs on."""
    assert dist.group.WORLD is not None
    everyone = Transport.of(dist.group.WORLD)
    nodes, _ = agreement.surroundings(everyone, best_device())
    links = measure_links(everyone, nodes)
    card = ranks.first(lambda: measure_card(head_dims))
    return Cluster.model_validate({"nodes": nodes, "card": card, **links})


def attend_once(module: VideoAttention, inputs: Tensor, grid: Grid) -> tuple[Tensor, ...]:
    """`inputs` are q, k, v and the output's gradient. Gives this rank's output, dQ, dK and dV."""
    module.begin(inputs[0, :, :, 0, 0].detach().requires_grad_(), grid)
    return _through(module, inputs)()


def _through(module: VideoAttention, inputs: Tensor) -> Any:
    *own, upstream = (module.shard(x).detach().requires_grad_() for x in inputs)

    def both_ways() -> tuple[Tensor, ...]:
        out = module[0](*own)
        return out.detach(), *torch.autograd.grad(out, own, upstream)

    return both_ways


def check_layouts(
    cluster: Cluster, grid: Grid, heads: int, head_dim: int, keep: float
) -> list[dict[str, Any]]:
    """A row for each layout, dense and sparse: one block's attention, forward and backward."""
    device, module = best_device(), VideoAttention(1, heads, head_dim)
    dice, dtype = torch.Generator(device).manual_seed(0), compute_dtype(device)
    shape = 4, 1, grid[0] * grid[1] * grid[2], heads, head_dim
    inputs, rows = torch.randn(shape, generator=dice, device=device, dtype=dtype), []
    with tempfile.TemporaryDirectory() as folder:
        cluster.save(file := Path(folder) / "cluster.json")
        for kind in ("dense", "sparse"):
            with apply(module, dispatch=kind, keep=keep):
                want = torch.cat(attend_once(module, inputs, grid), 3).flatten(2).float()
            for split in all_splits(ranks.count()):
                config = Config(dispatch=kind, keep=keep, layout=str(split), cluster=str(file))
                assert dist.group.WORLD is not None
                with attach(module, config, group := Group(dist.group.WORLD, config)):
                    row = _check(module, group, inputs, grid, want)
                rows.append({"attention": kind, "layout": str(split), **row})
    return rows


def _check(
    module: VideoAttention, group: Any, inputs: Tensor, grid: Grid, want: Tensor
) -> dict[str, Any]:
    # The third plan knows how many keys the first pass fetched.
    for _ in range(3):
        before = group.sent()
        own = attend_once(module, inputs, grid)
    sent = ranks.tally(*(now - then for now, then in zip(group.sent(), before, strict=True)))
    got = module.end(torch.cat(own, 3).flatten(2))
    squares = [x.unflatten(2, (inputs.shape[3], 4, -1)).square() for x in (got - want, want)]
    error = float((squares[0].sum((0, 1, 2, 4)) / squares[1].sum((0, 1, 2, 4))).max().sqrt())
    last = group.last
    choice = last.choices[0]
    return {
        "error": error,
        "matches": error <= _ALLOWED[inputs.dtype],
        "ms": 1000 * slowest_seconds(_through(module, inputs), 3),
        "projected_ms": 1000 * choice.seconds,
        "bytes": sent[0],
        "projected_bytes": sum(layout_costs.traffic(last.job, last.blocks[0], *choice[:2])),
    }

"""Checks of attention alone, which every rank of a group runs. They take a CPU or a GPU."""

import contextlib
import math
import tempfile
from pathlib import Path

import pytest
import torch

import foveate
from foveate import ranks
from foveate.bench.layouts import check_layouts
from foveate.devices import best_device, compute_dtype
from foveate.integrations.apply import attach
from foveate.ops.backends import AUTO
from foveate.ops.selector import Selector
from foveate.policy.cluster import Cluster
from foveate.policy.splits import all_splits
from foveate.runtime.model import Variant
from tests import oracle


@contextlib.contextmanager
def cluster_file(**fields):
    with tempfile.TemporaryDirectory() as folder:
        Cluster(**fields).save(Path(folder) / "cluster.json")
        yield Path(folder) / "cluster.json"


def inputs_for(grid, heads, text=0, batch=1):
    """q, k, v and an upstream gradient, and a mask with a different prompt for each sample."""
    device, dim = best_device(), 64 if torch.cuda.is_available() else 8
    x = torch.randn(4, batch, math.prod(grid) + text, heads, dim).to(device, compute_dtype(device))
    mask = torch.arange(text) < torch.tensor([[3], [text - 1]])[:batch]
    return x, mask.to(device) if text else None


def attend(module, x, grid, mask):
    """The output and the gradients, which are the mean over the ranks as a weight's would be."""
    tokens, leaves = math.prod(grid), x[:3].clone().requires_grad_()
    module.begin(leaves[0, :, :tokens], grid, text_mask=mask)
    out = module[0](*(torch.cat([module.shard(y[:, :tokens]), y[:, tokens:]], 1) for y in leaves))
    video, text = out.split([out.shape[1] - x.shape[2] + tokens, x.shape[2] - tokens], 1)
    out = torch.cat([module.end(video.flatten(2)).unflatten(2, out.shape[2:]), text], 1)
    out.backward(x[3])
    return torch.cat([out.detach()[None], ranks.total(leaves.grad.float()) / ranks.count()])


def assert_same(got, want):
    if got.is_cuda:
        errors = (got - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
        assert errors.max() < 0.012, errors
    else:
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def compare(group, grid, heads, settings, layouts, text=0, batch=1, selector=None):
    x, mask = inputs_for(grid, heads, text, batch)
    module, want = foveate.VideoAttention(1, heads, x.shape[-1]), None
    for placement in ({}, *({"group": group, **each} for each in layouts)):
        variant = Variant(selector=Selector(AUTO, **selector or {}))
        ranks_of = placement.pop("group", None)
        with attach(module, foveate.Config(**settings, **placement), ranks_of, variant=variant):
            got = attend(module, x, grid, mask)
        want = got if want is None else want
        assert_same(got, want)
    return x, mask, want


def every_layout(group):
    count, sparse = group.size(), {"keep": 0.3, "dispatch": "sparse"}
    layouts = [{"layout": str(split)} for split in all_splits(count)]
    with cluster_file(ranks_per_node=max(1, count // 2 - 2 * (count == 8))) as file:
        # Three nodes or more, at 3 and 8 ranks: a ring that turns the wrong way passes with two.
        nodes = [{**each, "cluster": file} for each in layouts[1:]]
        x, mask, want = compare(group, (5, 13, 17), 3, {"dispatch": "dense"}, nodes, 5, 2)
    keys = torch.nn.functional.pad(mask, (5 * 13 * 17, 0), value=True)
    assert_same(want[:1], oracle.dense(*x[:3].double(), keys).to(want)[None])
    compare(group, (5, 13, 17), 3, sparse, layouts, 5, 2)
    compare(group, (3, 13, 17), 5, {"dispatch": "dense"}, [layouts[0], layouts[-1]])
    compare(group, (3, 9, 11), 2, {**sparse, "keep": 0.02, "tail": False}, layouts[-1:])


def long_video(group):
    """Thresholds from a sample of the keys, with groups of 512 and low-rank scores too."""
    sparse, layouts = {"keep": 0.05, "dispatch": "sparse"}, [{"layout": "sequence"}]
    x, _, _ = compare(group, (5, 29, 31), 1, sparse, layouts)
    weights = torch.randn(2, 1, x.shape[-1], x.shape[-1] // 2).to(x.device)
    compare(group, (5, 29, 31), 1, sparse, layouts, selector={"group": 512, "weights": weights})


def changing(group):
    """A pass expects to fetch what the one before did: too little, too much, or just enough."""
    grid, sent = (4, 16, 16), []
    varied, _ = inputs_for(grid, 2)
    alike = varied.clone()
    alike[0] = alike[0, :, :1]  # all groups then select the same keys
    module = foveate.VideoAttention(1, 2, varied.shape[-1])
    with foveate.apply(module, keep=0.2, dispatch="sparse"):
        cases = [(x, attend(module, x, grid, None)) for x in (alike, varied)]
    with foveate.apply(
        module, group=group, keep=0.2, dispatch="sparse", layout="sequence"
    ) as handle:
        for x, want in (cases[n] for n in (0, 0, 1, 1, 0)):
            before = handle.report().bytes_sent
            assert_same(attend(module, x, grid, None), want)
            sent.append(ranks.tally(handle.report().bytes_sent - before)[0])
    assert sent[1] < sent[4] < sent[2] == sent[3]


def cap(group):
    grid = (4, 16, 16)
    x, _ = inputs_for(grid, 2)
    module, found = foveate.VideoAttention(1, 2, x.shape[-1]), {}
    for share in (None, 0.9999, 0.25, 0.1):
        settings = {"keep": 0.2, "dispatch": "sparse", "layout": "sequence", "remote_keys": share}
        with foveate.apply(module, group=group, **settings) as handle:
            out = attend(module, x, grid, None)
            (fetches,) = handle._models[""].group.last.fetches
        assert fetches.fetched / fetches.remote <= (share or 1)
        found[share] = out, handle.report().bytes_sent
    assert_same(found[0.9999][0], found[None][0])
    errors = [(found[share][0] - found[None][0]).norm() for share in (0.25, 0.1)]
    assert 0 < errors[0] < errors[1]
    assert found[0.1][1] < 0.7 * found[None][1]

    # The gradients are those of the capped output: it is linear in v, so they reproduce it.
    out, _, _, dv = found[0.1][0]
    assert float((dv * x[2]).sum()) == pytest.approx(float((out * x[3]).sum()), rel=0.03, abs=0.3)


def predicted_bytes(group):
    dim = 64 if torch.cuda.is_available() else 16
    for row in check_layouts(Cluster(ranks_per_node=2), (5, 13, 17), 3, dim, 0.1):
        assert row["matches"] and row["projected_bytes"] == pytest.approx(row["bytes"], rel=0.05)

"""Checks of reuse, which every rank of a group runs."""

import itertools
from unittest import mock

import pytest
import torch

import foveate
from foveate import ranks
from foveate.policy import attention
from foveate.policy.plans import Action, LayerPlan
from foveate.runtime import far_groups
from tests import oracle, wans
from tests.distributed import traces
from tests.distributed.layouts import cluster_file, inputs_for
from tests.runtime.frozen import step, worst_error

GRID = (5, 13, 17)
SPARSE, DENSE = {"dispatch": "sparse", "keep": 0.2}, {"dispatch": "dense"}


def frozen(group):
    """Three groups of ranks or more: with two, a ring that counted keys twice would pass."""
    count = group.size()
    exact = 0.012 if torch.cuda.is_available() else 1e-5
    cases = [("sequence", SPARSE, 5), ("sequence", DENSE, 0), ("heads", SPARSE, 5)]
    if count % 2 == 0:
        cases[1:] = [("heads:2", DENSE, 0), ("heads:2", SPARSE, 5)]
    with cluster_file(ranks_per_node=1 + (count == 8)) as file:
        for seed, (layout, settings, text) in enumerate(cases):
            x, mask = inputs_for(GRID, 3, text)
            where = {"group": group, "layout": layout, "cluster": file}
            error, report, _ = worst_error(
                x, GRID, mask, seed, 1 + (seed == 0), 7, **where, **settings
            )
            assert error < exact and report.sparse_calls, (layout, settings, error)
            assert layout == "heads" or report.blocks[0].groups[1]
            # The probes, which gather their queries from all parts, see that nothing is off.
            assert report.blocks[0].reuse_error[1] < exact

        # With room for two 8-bit states, far groups are stored merged.
        rows = 3 * 128 * -(-9 // count)
        where |= {"layout": "sequence", "cache_gib": 1.1 * rows * (x.shape[-1] + 8) / 2**30}
        error, report, _ = worst_error(x, GRID, mask, 5, steps=6, **where, **DENSE, offload_gib=0)
        assert error < 0.02 and "merged by" in report.cache and report.blocks[0].groups[1]


def moving(group):
    """The policy's own decisions."""
    x, _ = inputs_for(GRID, 4)
    module, own = foveate.VideoAttention(1, 4, x.shape[-1]), torch.arange(4) == 0
    # One rank's head moves and the others' stand still, so alone they would decide differently.
    handle = foveate.apply(module, group=group, layout="heads", reuse=True, **SPARSE)
    with handle, handle.request(12):
        for number in range(12):
            moved = torch.cat([x[:3] * (1 + own[:, None] * torch.rand(x[:3].shape)), x[3:]])
            step(module, moved, GRID, None, 1 - number / 12)
    assert len(set(ranks.each(lambda: str(handle.report().request.error)))) == 1
    assert len(set(ranks.each(lambda: handle.report().blocks[0].schedule))) == 1

    pipe, found, sent = wans.smooth_pipeline(), {}, []
    want = wans.sample(pipe, (4, 8, 16), steps=20)

    def note_traffic(*_):
        sent.append(len(traces.CALLS))
        return {}

    reuse = {**SPARSE, "reuse": True, "tolerance": 0.2}
    with cluster_file(ranks_per_node=2) as file:
        for name, settings in (("dense", DENSE), ("reuse", reuse)):
            where = {"group": group, "layout": "heads:2", "cluster": file}
            with foveate.apply(pipe, **where, **settings) as handle:
                sent[:] = [len(traces.CALLS)]
                got = wans.sample(pipe, (4, 8, 16), steps=20, callback_on_step_end=note_traffic)
            assert oracle.error(got, want) < 0.05
            found[name] = handle.report()
    assert 0 < found["reuse"].bytes_between_nodes < 0.5 * found["dense"].bytes_between_nodes
    silent = [before == after for before, after in itertools.pairwise(sent)]
    assert any(silent) and silent == [mark == "." for mark in found["reuse"].request.schedule]

    with foveate.apply(
        pipe, group=group, split_guidance=True, **reuse | {"tolerance": 0.6}
    ) as handle:
        assert oracle.error(wans.sample(pipe, (4, 8, 16), steps=20), want) < 0.05
    report = handle.report()
    assert report.skipped_calls and report.sparse_calls
    assert report.sparse_calls + report.dense_calls == 2 * (report.request.computed_steps + 1)

    trained = {**SPARSE, "dispatch": "trained", "reuse": True}
    with foveate.apply(pipe, **trained):
        want = wans.sample(pipe, (4, 8, 16), steps=20)
    with foveate.apply(pipe, group=group, **trained) as handle:
        assert oracle.error(wans.sample(pipe, (4, 8, 16), steps=20), want) < 1e-4
    assert set(handle.report().request.schedule) == set("F.")


def between_nodes(group):
    """Eight bits cut the bytes, and the report counts their error. Far states follow near ones."""
    x, _ = inputs_for(GRID, 4)
    module, want = foveate.VideoAttention(1, 4, x.shape[-1]), oracle.dense(*x[:3].double())

    def run(layout, tolerance):
        options = {"layout": layout, "cluster": file, "tolerance": tolerance, **DENSE}
        handle = foveate.apply(
            module, group=group, reuse=True, cache_gib=0, offload_gib=0, **options
        )
        with handle, handle.request(2):
            step(module, x, GRID, None, 1.0)
            first = handle.report().bytes_between_nodes
            error = oracle.error(step(module, x, GRID, None, 0.5), want)
        report = handle.report()
        return report.bytes_between_nodes - first, error, report.request.error

    with cluster_file(ranks_per_node=2, between_gb=0.01) as file:
        for layout in ("heads", "sequence"):
            (whole, exact, none), (sent, error, counted) = run(layout, 1e-6), run(layout, 0.5)
            assert sent == pytest.approx(whole * 1.03 / x.itemsize, rel=0.05), layout
            assert exact < error < 0.03 and none == 0 < counted

        # All values move alike, so half of a stored state's error is made up for.
        moved = x.clone()
        moved[2] += 1
        errors = []
        for alignment in (0.0, 0.5):
            options = {"layout": "sequence", "cluster": file, "reuse": True, **DENSE}
            handle = foveate.apply(module, group=group, **options)
            aligned = mock.patch.object(far_groups, "_ALIGNMENT", alignment)
            with handle, aligned, every_far_group_stale(), handle.request(3):
                outputs = [
                    step(module, y, GRID, None, 1 - n / 3) for n, y in enumerate((x, x, moved))
                ]
            errors.append(oracle.error(outputs[-1], want + 1))
        assert errors[0] > 0.1 and errors[1] == pytest.approx(errors[0] / 2, rel=0.05)


def every_far_group_stale():
    def plan_layers(setup, known, outlook):
        stale = setup.storage.bands if outlook.earlier_steps == 2 else ()
        return (LayerPlan(Action.DENSE, reused_groups=stale),)

    return mock.patch.object(attention, "plan_layers", plan_layers)

"""Checks of reuse, which every rank of a group runs."""

import itertools

import torch

import foveate
from foveate import ranks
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

    with foveate.apply(pipe, group=group, split_guidance=True, **reuse) as handle:
        assert oracle.error(wans.sample(pipe, (4, 8, 16), steps=20), want) < 0.05
    report = handle.report()
    assert report.skipped_calls and report.sparse_calls
    assert report.sparse_calls + report.dense_calls == 2 * (report.request.computed_steps + 1)

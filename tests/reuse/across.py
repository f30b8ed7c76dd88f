"""Checks of reuse, which every rank of a group runs."""

import torch

import foveate
from foveate import ranks
from foveate.reuse import course
from foveate.reuse.storage import Storage, plan_storage
from tests import oracle, wans
from tests.parallel.layouts import cluster_file, inputs_for
from tests.reuse.frozen import step, worst_error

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
            error, report, *_ = worst_error(x, GRID, mask, seed, steps=8, **where, **settings)
            assert error < exact and report.sparse_calls, (layout, settings, error)
            assert layout == "heads" or report.blocks[0].groups[1]

        # A second branch halves the room, and the first one's groups merge where they lie.
        def halving(needs, blocks, branches, *budget):
            return Storage(needs.itemsize, branches, True, True, blocks, blocks)

        course.plan_storage, where["layout"] = halving, "sequence"
        error, report, storage, _ = worst_error(
            x, GRID, mask, 5, late=4, steps=9, **where, **SPARSE
        )
        course.plan_storage = plan_storage
        assert error < exact and storage.band == 2 and "merged by 2" in report.cache


def moving(group):
    """The planner's own decisions."""
    x, _ = inputs_for(GRID, 4)
    module, own = foveate.VideoAttention(1, 4, x.shape[-1]), torch.arange(4) == 0
    # One rank's head moves and the others' stand still, so alone they would decide differently.
    with foveate.apply(module, group=group, layout="heads", reuse=True) as handle, handle.request():
        for number in range(12):
            moved = x * (1 + own[:, None] * torch.rand(x.shape))
            assert (
                oracle.error(
                    step(module, moved, GRID, None, 1 - number / 12), oracle.dense(*moved[:3])
                )
                < 0.1
            )
    assert set(ranks.each(lambda: handle.report().blocks[0].schedule)) == {"A" * 12}

    pipe, found = wans.pipeline(), {}
    want = wans.sample(pipe, (4, 8, 16), steps=14)
    with cluster_file(ranks_per_node=2) as file:
        for name, settings in (
            ("dense", DENSE),
            ("reuse", {**SPARSE, "reuse": True, "tolerance": 0.4}),
        ):
            with foveate.apply(
                pipe, group=group, layout="heads:2", cluster=file, **settings
            ) as handle:
                assert oracle.error(wans.sample(pipe, (4, 8, 16), steps=14), want) < 0.02
            found[name] = handle.report()
    assert 0 < found["reuse"].bytes_between_nodes < 0.7 * found["dense"].bytes_between_nodes

    with foveate.apply(
        pipe, group=group, reuse=True, split_guidance=True, tolerance=0.4, **SPARSE
    ) as handle:
        assert oracle.error(wans.sample(pipe, (4, 8, 16), steps=14), want) < 0.02
    assert handle.report().skipped_calls and handle.report().blocks[0].calls == 15

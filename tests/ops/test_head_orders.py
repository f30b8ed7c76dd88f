import math

import pytest
import torch

from foveate.ops.backends import backend_named
from foveate.ops.content import content_order
from foveate.ops.head_orders import HEAD_STRETCHES, choose_stretches, with_stretches
from foveate.ops.order import layout_of
from foveate.ops.placement import View
from foveate.ops.probe import sampled_groups, try_selections
from foveate.ops.selector import Selector
from tests import oracle
from tests.oracle import DEVICE


def test_a_head_gets_the_order_that_runs_along_its_like_queries():
    grid = 16, 24, 24
    by_place, by_frame = torch.randn(2, 1, 24, 24, 32), torch.randn(2, 16, 1, 1, 32)
    places = torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), -1)
    by_distance = places.float() @ torch.linalg.qr(torch.randn(32, 3)).Q.T
    heads = [x.expand(2, *grid, 32) for x in (by_place, by_frame, by_distance, torch.ones(32))]
    chosen = choose_stretches(torch.stack(heads, -2).flatten(1, 3), grid)
    in_time, in_space, *others = (HEAD_STRETCHES[index] for index in chosen)
    assert in_time >= 4 and in_space == 1 / 16 and others == [1, 1]


@pytest.mark.parametrize("grid", [(1, 1, 1), (1, 5, 7), (3, 7, 13)])
@pytest.mark.parametrize("filling", [1.0, 6e4, math.nan])
def test_every_head_has_every_query_whatever_they_hold(grid, filling):
    tokens = math.prod(grid)
    q = (torch.randn(1, tokens, 3, 16).clamp(-1, 1) * filling).half()
    layout = layout_of(grid, q.device, torch.ones(1, 5, dtype=torch.bool), text_first=True)
    queries = with_stretches(layout, grid, choose_stretches(q, grid)).queries
    assert (queries.sort().values == layout.queries.sort().values).all()
    assert ((queries < 0) == (layout.queries < 0)).all()


@pytest.mark.parametrize("backend", ["reference", *oracle.INT8_KERNELS])
@pytest.mark.parametrize(
    ("text", "first", "selecting"),
    [(0, False, {"weighted": True}), (9, True, {"weighted": True}), (9, False, {"group": 256})],
)
def test_heads_in_their_own_orders_do_what_each_does_alone_in_its_order(
    backend, text, first, selecting
):
    grid, chosen, backend = (5, 6, 11), [3, 4], backend_named(backend)
    mask = torch.rand(2, text, device=DEVICE) < 0.6 if text else None
    shared, selector = layout_of(grid, DEVICE, mask, first), Selector(backend, **selecting)
    inputs = torch.randn(3, 2, 330 + text, 2, 64, device=DEVICE).half()

    def results(q, k, v, layout):
        order = content_order(q, k, layout, backend)
        selection = selector.select((q, k, v), layout, q.new_full((1, 1), 0.2, dtype=torch.float32))
        selection = selector.for_kernels(selection, layout)
        out = backend.forward((q, k, v), selection, layout, True, True)[0]
        groups, rows = sampled_groups(layout, 0, 2)
        tried = selector.try_shares((q, k, v), layout, groups, (0.2,))
        error = try_selections(View(q, k, v, layout, selector), rows, tried, True)[1]
        return order, selection, out.transpose(1, 2), error.transpose(1, 2)

    together = results(*inputs, with_stretches(shared, grid, torch.tensor(chosen, device=DEVICE)))
    for head, index in enumerate(chosen):
        own = layout_of(grid, DEVICE, mask, first, HEAD_STRETCHES[index]).queries
        alone = results(*inputs[:, :, :, [head]], shared._replace(queries=own))
        for got, want in zip(together, alone, strict=True):
            if got.is_floating_point():
                assert oracle.error(got[:, [head]], want.double()) < 0.01
            else:  # rounding depends on the count of heads, and may break a tie another way
                assert (got[:, [head]] == want).float().mean() > 0.98

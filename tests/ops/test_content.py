import math

import pytest
import torch

from foveate.ops.backends import REFERENCE, backend_named
from foveate.ops.content import content_order, in_content_order
from foveate.ops.order import layout_of
from foveate.ops.selection import select
from foveate.ops.sparse import attend
from tests import oracle
from tests.oracle import DEVICE

BACKENDS = ["reference", "triton"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("grid", "text", "first", "filling"),
    [
        ((3, 7, 13), 0, False, None),
        ((1, 1, 5), 3, True, None),
        ((1, 10, 13), 40, False, None),
        ((1, 10, 13), 0, False, 0.0),
        ((1, 10, 13), 0, False, math.nan),
        pytest.param((9, 21, 27), 7, True, None, marks=pytest.mark.gpu),
    ],
)
def test_no_key_is_lost_whatever_they_hold(backend, grid, text, first, filling):
    mask = (torch.rand(2, text, device=DEVICE) < 0.6) if text else None
    layout, video = layout_of(grid, DEVICE, mask, first), math.prod(grid)
    q, k, v = torch.randn(3, 2, video + text, 2, 64, device=DEVICE).half()
    order = content_order(q, k if filling is None else k * filling, layout, backend_named(backend))
    assert (order.sort().values == torch.arange(video, device=DEVICE)).all()
    shown = (
        None if mask is None else torch.cat([mask.new_ones(2, video), mask][:: 1 - 2 * first], 1)
    )
    moved = in_content_order(k, v, order, layout, backend_named(backend))
    assert torch.equal(moved[0][1, layout.keys[:video], 1], layout.video(k)[1, order[1, 1], 1])
    got, want = (
        oracle.dense(q.double(), a.double(), b.double(), shown) for a, b in (moved, (k, v))
    )
    assert oracle.error(got, want) < 1e-12


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_tail_errs_less_where_like_keys_lie_scattered(backend):
    layout = layout_of((4, 16, 16), DEVICE)
    hidden = torch.randn(2, 1, 1024, 1, 2, device=DEVICE)
    basis = torch.randn(2, 64, device=DEVICE)
    q, k = (hidden @ basis / 3).half()
    v = k.roll(1, -1)

    def error(k, v):
        selection = select(q, k, layout, torch.tensor([0.05], device=DEVICE), REFERENCE)
        out = attend(q, k, v, selection, layout, True, REFERENCE).out
        return oracle.error(out, oracle.dense(q.double(), k.double(), v.double()))

    order = content_order(q, k, layout, backend_named(backend))
    assert error(*in_content_order(k, v, order, layout, backend_named(backend))) < 0.3 * error(k, v)

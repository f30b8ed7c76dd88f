import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import foveate
from foveate.ops.order import layout_of
from foveate.sparsity.budget import allot, ladder
from foveate.sparsity.probe import probe
from tests import oracle

SHARES = ladder(0.1)


@given(
    st.lists(st.lists(st.floats(0, 4), min_size=len(SHARES), max_size=len(SHARES)), min_size=1),
    st.floats(0.01, 1),
)
def test_the_chosen_shares_meet_the_tolerance(by_head, tolerance):
    found = allot(SHARES, [[1.0] * len(by_head), *zip(*by_head, strict=True)], tolerance)
    squares = [
        0 if s == 1 else e[SHARES.index(s)] for s, e in zip(found.keep, by_head, strict=True)
    ]
    assert found.error == pytest.approx(math.sqrt(sum(squares) / len(by_head)))
    assert found.error <= tolerance + 1e-9


def test_keys_go_to_the_head_where_they_remove_most_error():
    squares = [[1, 1, 1], [0.001, 0.5, 0.02], [0.0, 0.01, 0.019], [0.0, 0.0, 0.018]]
    assert allot([0.1, 0.2, 0.4], squares, 0.11).keep == (0.1, 0.2, 0.1)


def test_a_measurement_that_is_not_finite_keeps_every_key():
    assert allot([0.1], [[1.0, 1.0], [0.0, math.nan]], 0.5).keep == (1.0, 1.0)


def test_a_ladder_is_short_however_low_it_starts():
    assert ladder(1e-9)[:2] == (1e-9, 0.05) and len(ladder(1e-9)) < 10


def test_the_probe_measures_the_operators_error():
    q, k, v = torch.randn(3, 2, 1024, 2, 16)
    order, squares = layout_of((4, 16, 16), q.device).keys, torch.zeros(3, 2)
    arguments = (q, k, v, order, [0.1, 0.5], True, "auto")
    probe(*arguments, torch.tensor([-1]), squares)
    assert not squares.any()
    probe(*arguments, torch.tensor([0]), squares)
    exact = oracle.dense(q, k, v)
    errors = [foveate.attention(q, k, v, grid=(4, 16, 16), keep=s) - exact for s in (0.1, 0.5)]
    want = torch.stack([exact, *errors]).square().sum((1, 2, 4))
    torch.testing.assert_close(squares, want, rtol=1e-3, atol=0)
    torch.library.opcheck(probe, (*arguments, torch.tensor([0]), squares))

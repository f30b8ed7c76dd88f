"""The selection that generation makes, beside its reference and beside the plain one."""

import math

import pytest
import torch

from foveate.ops.backends import REFERENCE, backend_named
from foveate.ops.bits import unpack
from foveate.ops.order import layout_of
from foveate.ops.selection import select, select_and_attend, select_weighted, with_text_queries
from foveate.ops.sparse import attend
from tests import oracle
from tests.oracle import DEVICE, INT8_KERNELS


def video_like(grid, text, dim, batch=1):
    """q, k and v whose rows are mixtures of a few patterns, some far from their neighbours."""
    tokens = math.prod(grid) + text
    mixture = torch.randn(batch, tokens, 2, 6, device=DEVICE)
    mixture *= torch.rand(batch, tokens, 2, 1, device=DEVICE) ** 2
    q, k, v = (mixture @ torch.randn(6, dim, device=DEVICE) for _ in range(3))
    return q.half(), (0.5 * (q + k) + 3).half(), v.half()


@pytest.mark.parametrize("backend", INT8_KERNELS)
@pytest.mark.parametrize(
    ("grid", "text", "dim"),
    [
        ((2, 9, 15), 0, 64),
        ((1, 10, 14), 20, 128),
        pytest.param((9, 31, 37), 200, 128, marks=pytest.mark.gpu),
        pytest.param((9, 31, 37), 0, 64, marks=pytest.mark.gpu),
    ],
)
def test_the_kernels_choose_what_the_reference_does_and_attend_over_it(backend, grid, text, dim):
    inputs, chosen = video_like(grid, text, dim, batch=2), backend_named(backend)
    mask = torch.rand(2, text, device=DEVICE) < 0.7 if text else None
    layout = layout_of(grid, DEVICE, mask)
    keep = with_text_queries(torch.tensor([[0.2], [0.5]], device=DEVICE), layout)
    ours, theirs = (select_weighted(inputs, layout, keep, each) for each in (chosen, REFERENCE))
    assert (unpack(ours) & unpack(theirs)).sum() > 0.93 * unpack(theirs).sum()
    shares = unpack(ours).sum(-1) / math.prod(grid)
    torch.testing.assert_close(shares, keep.expand_as(shares), atol=0.05, rtol=0)

    want = attend(*(x.float() for x in inputs), ours, layout, True, REFERENCE).out.double()
    for int8, most in ((False, 0.002), (True, 0.04)):
        assert oracle.error(select_and_attend(inputs, layout, keep, int8, chosen), want) < most


def test_it_errs_less_than_the_plain_selection_with_as_many_keys():
    grid, keep = (4, 16, 16), torch.tensor([[0.15]], device=DEVICE)
    inputs, layout = [x.float() for x in video_like(grid, 0, 32)], layout_of(grid, DEVICE)
    exact = oracle.dense(*(x.double() for x in inputs))
    plain, weighted = (
        oracle.error(attend(*inputs, selection, layout, True, REFERENCE).out, exact)
        for selection in (
            select(*inputs[:2], layout, keep, REFERENCE),
            select_weighted(inputs, layout, keep, REFERENCE),
        )
    )
    assert weighted < 0.9 * plain


@pytest.mark.parametrize("backend", ["reference", *INT8_KERNELS])
@pytest.mark.parametrize("constant", [0, 1, 2])
def test_constant_queries_keys_or_values_give_the_count_that_was_asked_for(backend, constant):
    grid, keep = (2, 8, 16), torch.tensor([[0.25]], device=DEVICE)
    inputs = video_like(grid, 0, 64)
    inputs[constant].zero_()
    selection = select_weighted(inputs, layout_of(grid, DEVICE), keep, backend_named(backend))
    assert (unpack(selection).sum(-1) == 64).all()

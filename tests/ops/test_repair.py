import pytest
import torch

from foveate.ops.backends import REFERENCE, TRITON, backend_named
from foveate.ops.order import layout_of
from foveate.ops.repair import fit
from tests import oracle
from tests.oracle import DEVICE


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("dim", [20, 128, 256])
def test_an_error_that_is_affine_in_the_query_is_found_in_some_rows_and_taken_off_all(backend, dim):
    q = torch.randn(2, 3, 300, 4, device=DEVICE) @ torch.randn(2, 3, 4, dim, device=DEVICE) + 1
    exact = torch.randn_like(q)
    out = exact + q @ torch.randn(2, 3, dim, dim, device=DEVICE) / dim + 0.2
    q, out, exact = (x.transpose(1, 2).half().contiguous() for x in (q, out, exact))
    before, given = oracle.error(out, exact.double()), out.clone()
    fitted = fit(q[:, :150], (exact - out)[:, :150])
    backend_named(backend).repair(out[:, 5:], q[:, 5:], *fitted)
    assert oracle.error(out[:, 150:], exact[:, 150:].double()) < 0.1 * before
    assert torch.equal(out[:, :5], given[:, :5])


def test_an_exact_output_is_left_alone():
    for q in (torch.randn(1, 9, 2, 16), torch.zeros(1, 9, 2, 16)):
        given = (out := torch.randn_like(q)).clone()
        REFERENCE.repair(out, q, *fit(q, given - out))
        assert torch.equal(out, given)


def test_large_errors_of_nearly_equal_queries_do_not_overflow_float16():
    q = (1e-4 * torch.randn(1, 64, 1, 32, device=DEVICE)).half()
    errors = (1e3 * torch.randn_like(q)).half()
    out = torch.zeros_like(q)
    TRITON.repair(out, q, *TRITON.fit_repair(q, errors))
    assert oracle.error(out, errors.double()) < 1


@pytest.mark.parametrize(("count", "dim"), [(384, 128), (37, 20), (1, 64)])
@pytest.mark.parametrize("size", [1e-3, 1.0, 100.0])
def test_the_kernel_fits_what_a_direct_solution_does(count, dim, size):
    mixing = (
        torch.randn(2, dim, dim, device=DEVICE) * torch.logspace(0, -2, dim, device=DEVICE)[:, None]
    )
    q = torch.einsum("bnhd,hde->bnhe", torch.randn(2, count, 2, dim, device=DEVICE), mixing) + 3
    errors = 0.2 * q.roll(1, 3) + 0.1 * torch.randn_like(q)
    q, errors = ((size * x).half() for x in (q, errors))

    def added(weights, biases):
        return q.double().transpose(1, 2) @ weights.double() + biases

    want = added(*fit(q.double(), errors.double()))
    assert oracle.error(added(*TRITON.fit_repair(q, errors)), want) < 0.01


@pytest.mark.parametrize("backend", ["reference", *oracle.KERNELS])
@pytest.mark.parametrize(("count", "text"), [(384, 0), (50, 70)])
def test_a_few_queries_are_attended_exactly(backend, count, text):
    grid = (5, 25, 41)
    mask = torch.rand(2, text, device=DEVICE) < 0.6 if text else None
    q, k, v = torch.randn(3, 2, 5125 + text, 2, 64, device=DEVICE).half()
    layout, q = layout_of(grid, DEVICE, mask, text_first=True), 2 * q[:, :count]
    got = backend_named(backend).attend_few((q, k, v), layout, padded=True)
    logits = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 8
    if text:
        logits[..., :text].masked_fill_(~mask[:, None, None], -torch.inf)
    assert oracle.error(got, torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1), v.double())) < 2e-3

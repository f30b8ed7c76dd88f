import pytest
import torch

from foveate.ops.backends import REFERENCE, backend_named
from foveate.ops.repair import fit
from tests import oracle
from tests.oracle import DEVICE


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("dim", [20, 128, 256])
def test_an_affine_error_is_found_in_some_rows_and_taken_off_all(backend, dim):
    hidden = torch.randn(2, 3, 300, 4, device=DEVICE) @ torch.randn(2, 3, 4, dim, device=DEVICE) + 1
    exact = hidden + hidden @ torch.randn(2, 3, dim, dim, device=DEVICE) / dim + 0.2
    out, exact = (x.transpose(1, 2).half().contiguous() for x in (hidden, exact))
    before, given = oracle.error(out, exact.double()), out.clone()
    backend_named(backend).repair(out[:, 5:], *fit(out[:, :150], exact[:, :150]))
    assert oracle.error(out[:, 150:], exact[:, 150:].double()) < 0.25 * before
    assert torch.equal(out[:, :5], given[:, :5])


def test_an_exact_or_constant_output_is_left_alone():
    for out in (torch.randn(1, 9, 2, 16), torch.zeros(1, 9, 2, 16)):
        given = out.clone()
        REFERENCE.repair(out, *fit(out, given))
        assert torch.equal(out, given)

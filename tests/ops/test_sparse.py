import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from foveate.ops import reference
from foveate.ops.backends import REFERENCE, backend_named
from foveate.ops.order import layout_of
from foveate.ops.selection import keep_for_mass, select_op
from foveate.ops.sparse import attend, backward_op, forward_op
from tests import oracle
from tests.oracle import DEVICE, KERNELS

CPU = torch.device("cpu")


@given(
    grid=st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 11)),
    share=st.sampled_from([0.05, 0.5, 1.0]),
    tail=st.booleans(),
    text=st.sampled_from([0, 1, 16]),
    text_first=st.booleans(),
)
def test_the_reference_equals_one_masked_softmax(grid, share, tail, text, text_first):
    mask = torch.rand(2, text) < 0.6 if text else None
    layout, selection = oracle.random_case(2, 3, grid, share, CPU, mask, text_first)
    selection[..., 0] |= 1
    inputs = oracle.randn(2, math.prod(grid) + text, 3, 8, dtype=torch.float64)
    upstream = [torch.randn_like(inputs[0]), torch.randn_like(inputs[0][..., 0])]
    got = oracle.with_gradients(
        lambda *x: attend(*x, selection, layout, tail, REFERENCE), inputs, upstream
    )
    want = oracle.with_gradients(
        lambda *x: oracle.sparse(*x, selection, layout, tail), inputs, upstream
    )
    torch.testing.assert_close(got, want)


def test_the_reference_holds_nothing_near_a_full_matrix():
    class Largest(torch.overrides.TorchFunctionMode):
        size = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    tokens = 8 * 32 * 32
    layout, selection = oracle.random_case(1, 1, (8, 32, 32), 0.1, CPU)
    q, k, v = torch.randn(3, 1, tokens, 1, 8)
    with Largest() as largest:
        out, lse, _ = reference.forward(q, k, v, selection, layout, True, False)
        reference.backward(q, lse, q, k, v, reference.State(out, lse), selection, layout, True)
    assert tokens < largest.size < tokens**2 / 20


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_a_group_with_no_keys_gives_the_empty_state_and_no_gradient(backend):
    layout, selection = oracle.random_case(1, 1, (2, 8, 16), 0.3, DEVICE)
    selection[:, :, 0] = 0
    inputs = oracle.randn(1, 256, 1, 64, dtype=torch.float16, device=DEVICE)
    upstream = [torch.ones_like(inputs[0]), torch.ones_like(inputs[0][..., 0])]
    out, lse, dq, dk, dv = oracle.with_gradients(
        lambda *x: attend(*x, selection, layout, False, backend_named(backend)), inputs, upstream
    )
    empty = layout.queries[:128].long()
    assert (out[:, empty] == 0).all() and lse[:, empty].isneginf().all()
    assert (dq[:, empty] == 0).all() and dk.isfinite().all() and dv.isfinite().all()


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_the_operators_pass_opcheck(backend):
    mask = torch.tensor([[True, False, True]], device=DEVICE)
    layout, selection = oracle.random_case(1, 1, (1, 6, 6), 0.5, DEVICE, mask)
    dtype = torch.float32 if backend == "reference" else torch.float16
    q, k, v = oracle.randn(1, 39, 1, 64, dtype=dtype, device=DEVICE)
    arguments = (selection, *layout, True, backend)
    torch.library.opcheck(forward_op, (q, k, v, *arguments))
    q, k, v = q.detach(), k.detach(), v.detach()
    state = forward_op(q, k, v, *arguments)
    torch.library.opcheck(backward_op, (*state[:2], *state, q, k, v, *arguments))
    keep = torch.full((1, 1, 2), 0.3, device=DEVICE)
    torch.library.opcheck(select_op, (q, k, *layout[:2], keep, 36, backend))
    torch.library.opcheck(keep_for_mass, (q, k, layout.keys, 36, keep[0, :, :1]))
    torch.library.opcheck(torch.ops.foveate.video_order, (DEVICE, (1, 6, 6), 1.0, 3, 3))


def test_compiled_code_may_overwrite_its_order():
    torch.ops.foveate.video_order(CPU, (2, 3, 4), 1.0, 0, 0).zero_()
    assert layout_of((2, 3, 4), CPU).keys.max() == 23

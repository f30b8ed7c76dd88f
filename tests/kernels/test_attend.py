"""The attention kernels beside float64: in Triton's interpreter, or on the GPU if there is one."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import foveate
from foveate.kernels import attend as driver
from foveate.kernels import pool, select, sums, work
from foveate.ops.backends import backend_named
from foveate.ops.bits import pack
from foveate.ops.sparse import attend, attend_in_int8
from tests import oracle
from tests.oracle import DEVICE, HALVES, INT8_KERNELS, KERNELS

NAMES = ("out", "lse", "dq", "dk", "dv")


def poison_free_memory():
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        blocks = [torch.full((n,), math.nan, device=DEVICE) for n in [2**24] + [2**17] * 32]
        del blocks


def check_error_rule(inputs, selection, layout, tail, backend, scale=1.0):
    upstream = [scale * torch.randn_like(inputs[0]), scale * torch.randn_like(inputs[0][..., 0])]

    def plain(*x):
        return oracle.sparse(*x, selection, layout, tail)

    exact = oracle.with_gradients(plain, inputs, upstream, torch.float64)
    theirs = oracle.with_gradients(plain, inputs, upstream)
    poison_free_memory()
    ours = oracle.with_gradients(
        lambda *x: attend(*x, selection, layout, tail, backend_named(backend)), inputs, upstream
    )
    for name, a, b, c in zip(NAMES, ours, theirs, exact, strict=True):
        assert oracle.error(a, c) <= 2 * oracle.error(b, c) + 1e-6, name


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("dim", "grid", "share", "tail", "text"),
    [
        (64, (5, 7, 13), 0.4, True, 0),
        (64, (1, 1, 129), 1.0, True, 0),
        (128, (1, 1, 127), 0.3, False, 0),
        (128, (2, 9, 11), 0.7, True, 16),
        (64, (1, 6, 6), 0.2, False, 150),
        (96, (1, 10, 14), 0.5, True, 5),
        (256, (1, 10, 14), 0.5, True, 0),
        (20, (1, 10, 14), 0.5, True, 0),
        pytest.param(128, (9, 21, 27), 0.3, True, 300, marks=pytest.mark.gpu),
        pytest.param(64, (9, 21, 27), 0.02, True, 0, marks=pytest.mark.gpu),
    ],
)
def test_error_is_at_most_twice_pytorchs(backend, dtype, dim, grid, share, tail, text):
    if backend == "hopper" and dim not in (64, 128):
        pytest.skip("the Hopper kernels take head sizes 64 and 128")
    mask = (torch.rand(2, text, device=DEVICE) < 0.6) if text else None
    layout, selection = oracle.random_case(2, 2, grid, share, DEVICE, mask, text_first=dim == 64)
    (qkv,) = oracle.randn(2, math.prod(grid) + text, 3, 2, dim, dtype=dtype, device=DEVICE, count=1)
    check_error_rule(qkv.unbind(2), selection, layout, tail, backend)


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
def test_a_mask_of_weights_multiplies_the_text_keys_terms(backend):
    weights = torch.tensor([[0.0, 0.01, 0.6, 1.0, 3.0] * 8], device=DEVICE)
    layout, selection = oracle.random_case(1, 2, (1, 9, 11), 0.3, DEVICE, weights)
    q, k, v = (x.detach() for x in oracle.randn(1, 139, 2, 64, dtype=torch.float16, device=DEVICE))
    exact, _ = oracle.sparse(q.double(), k.double(), v.double(), selection, layout, True)
    out, _ = attend(q, k, v, selection, layout, True, backend_named(backend))
    assert oracle.error(out, exact) < 1e-3


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("tokens", [1, 127, 129, 1000])
def test_padding_gets_no_weight_when_all_logits_are_negative(backend, tokens):
    q, k, v = oracle.randn(1, tokens, 1, 64, dtype=torch.float16, device=DEVICE)
    q, k = 2 * q.abs(), -2 * k.abs()
    out = foveate.attention(q, k, v, grid=(1, 1, tokens), keep=1.0, backend=backend)
    assert oracle.error(out, oracle.dense(q.double(), k.double(), v.double())) < 1e-3


@pytest.mark.parametrize("backend", KERNELS)
def test_masked_text_may_hold_anything(backend):
    q, k, v = (x.detach() for x in oracle.randn(1, 40, 1, 64, dtype=torch.float16, device=DEVICE))
    mask = torch.tensor([[True, True, False, False]], device=DEVICE)
    options = {"grid": (1, 6, 6), "text_tokens": 4, "text_mask": mask, "backend": backend}
    clean = foveate.attention(q, k, v, **options)
    k[:, 38:], v[:, 38:] = math.nan, math.inf
    assert torch.equal(foveate.attention(q, k, v, **options), clean)


@pytest.mark.parametrize("backend", KERNELS)
def test_heads_in_pieces_and_odd_strides_change_nothing(backend, monkeypatch):
    inputs = oracle.randn(2, 140, 3, 64, dtype=torch.float16, device=DEVICE)
    upstream = [torch.randn_like(inputs[0])]

    def run(q, k, v):
        return foveate.attention(q, k, v, grid=(1, 10, 14), mass=0.5, backend=backend)

    whole = oracle.with_gradients(run, inputs, upstream)
    monkeypatch.setattr(driver, "_SUM_BYTES", 1)
    monkeypatch.setattr(select, "_RANK_BYTES", 1)
    q, k, v = inputs
    odd = [q.transpose(1, 2).contiguous().transpose(1, 2), k.mT.contiguous().mT]
    odd.append(torch.cat([v[..., :1], v], -1)[..., 1:])
    torch.testing.assert_close(oracle.with_gradients(run, odd, upstream), whole)


@pytest.mark.parametrize("scale", [1e-2, 1e2])
def test_scaled_half_sums_in_several_copies_give_the_same_gradients(scale, monkeypatch):
    """The bfloat16 path's arithmetic, on float16 inputs so that the interpreter can run it."""
    monkeypatch.setattr(sums, "sum_dtype", lambda dtype: torch.float16)
    monkeypatch.setattr(sums, "_KEY_ADDITIONS", 2)
    monkeypatch.setattr(sums, "_SHARED_ADDITIONS", 1)
    mask = torch.tensor([[True, False, True]], device=DEVICE)
    layout, selection = oracle.random_case(1, 2, (3, 8, 12), 0.4, DEVICE, mask)
    inputs = oracle.randn(1, 291, 2, 64, dtype=torch.float16, device=DEVICE)
    upstream = [scale * torch.randn_like(inputs[0])]
    if scale < 1:  # float16 weights cannot carry a scale above 2^15, where bfloat16 ones can
        upstream[0][0, 0] = 1
    ours, exact = (
        oracle.with_gradients(
            lambda *x: attend(*x, selection, layout, True, backend_named(backend)).out,  # noqa: B023
            inputs, upstream, dtype,
        )
        for backend, dtype in (("triton", None), ("reference", torch.float64))
    )  # fmt: skip
    assert max(map(oracle.error, ours, exact)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize("sink", [False, True])
def test_half_sums_neither_overflow_nor_vanish(backend, scale, sink):
    layout, selection = oracle.random_case(1, 2, (8, 16, 32), 0.1, DEVICE)
    q, k, v = (
        x.detach() for x in oracle.randn(1, 4096, 2, 128, dtype=torch.bfloat16, device=DEVICE)
    )
    if sink:
        selection[..., 0] |= 1
        q[..., 0], k[:, layout.keys[0], :, 0] = 10, 10
    check_error_rule([q, k, v], selection, layout, True, backend, scale)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("groups", [640, 1500])
def test_keys_that_every_group_selects_err_at_most_twice_flash_attention(backend, groups):
    """The worst case for float16 sums, beside PyTorch's most accurate half-precision kernel."""
    layout = oracle.layout_of((1, 16, 16), DEVICE)
    layout = layout._replace(queries=torch.arange(groups * 128, dtype=torch.int32, device=DEVICE))
    selection = torch.full((1, 1, groups, 8), -1, dtype=torch.int32, device=DEVICE)
    q, upstream = oracle.randn(
        1, groups * 128, 1, 128, dtype=torch.bfloat16, device=DEVICE, count=2
    )
    k, v = oracle.randn(1, 256, 1, 128, dtype=torch.bfloat16, device=DEVICE, count=2)

    def flash(*x):
        return scaled_dot_product_attention(*(t.transpose(1, 2) for t in x)).transpose(1, 2)

    exact = oracle.with_gradients(oracle.dense, [q, k, v], [upstream], torch.float64)
    theirs = oracle.with_gradients(flash, [q, k, v], [upstream])
    ours = oracle.with_gradients(
        lambda *x: attend(*x, selection, layout, False, backend_named(backend)).out,
        [q, k, v],
        [upstream],
    )
    for a, b, c in zip(ours, theirs, exact, strict=True):
        assert oracle.error(a, c) <= 2 * oracle.error(b, c)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("dtype", HALVES)
def test_deterministic_mode_repeats_to_the_bit(backend, dtype):
    grid = (8, 16, 32) if DEVICE.type == "cuda" else (1, 10, 20)
    inputs = oracle.randn(1, math.prod(grid), 2, 128, dtype=dtype, device=DEVICE)
    upstream = [torch.randn_like(inputs[0])]

    def run():
        return oracle.with_gradients(
            lambda *x: foveate.attention(*x, grid=grid, keep=0.5, backend=backend), inputs, upstream
        )

    usual = run()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(), run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert max(oracle.error(a, b.double()) for a, b in zip(first, usual, strict=True)) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
def test_the_last_rows_of_a_tensor_past_2_to_the_31_values(backend):
    grid = (10, 100, 100)
    qkv = torch.randn(1, 100_000, 3, 56, 128, dtype=torch.bfloat16, device=DEVICE)
    assert qkv.numel() > 2**31

    def run(*x):
        return foveate.attention(*x, grid=grid, keep=0.01, backend=backend)

    views = qkv.unbind(2)
    ours = oracle.with_gradients(run, views, views[:1])
    last = [x[:, :, -1:].contiguous() for x in views]
    for a, b in zip(ours, oracle.with_gradients(run, last, last[:1]), strict=True):
        assert oracle.error(a[:, -500:, -1:], b[:, -500:].double()) < 5e-3


@pytest.mark.gpu
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("budget", [{"keep": 0.1}, {"mass": 0.5}])
def test_a_step_never_waits_for_the_gpu(backend, budget):
    inputs = oracle.randn(1, 5005, 2, 128, dtype=torch.bfloat16, device=DEVICE)

    def step():
        out = foveate.attention(*inputs, grid=(5, 25, 40), text_tokens=5, backend=backend, **budget)
        return torch.autograd.grad(out, inputs, out)[0]

    first = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        second = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize("backend", INT8_KERNELS)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("dim", "grid", "tail", "text"),
    [
        (64, (3, 7, 13), True, 70),
        (128, (1, 10, 14), False, 0),
        pytest.param(128, (9, 21, 27), True, 300, marks=pytest.mark.gpu),
    ],
)
def test_eight_bits_err_by_their_rounding_alone(backend, dtype, dim, grid, tail, text):
    mask = (torch.rand(2, text, device=DEVICE) < 0.6) if text else None
    layout, selection = oracle.random_case(2, 2, grid, 0.4, DEVICE, mask)
    q, k, v = torch.randn(3, 2, math.prod(grid) + text, 2, dim, device=DEVICE)
    # What all keys share must cost no bits, and neither must another head's size or hidden text.
    size = torch.tensor([[1.0], [8.0]], device=DEVICE)
    q, k, v = (x.to(dtype) for x in (q / size, (k + 10 * k[:, :1]) * size, v))
    exact = oracle.sparse(q.double(), k.double(), v.double(), selection, layout, tail)[0]
    if text:
        k[:, -text:][~mask] = 1e4
    ours, plain = (
        attend_in_int8(q, k, v, selection, layout, tail, backend_named(each))
        for each in (backend, "reference")
    )
    if backend == "ampere":
        # It also rounds the values. A cube's mean of random values is only a few steps large.
        assert 0.003 < oracle.error(ours, exact) < (0.06 if tail else 0.025)
    else:
        assert 0.003 < oracle.error(ours, exact) < 0.02
        assert oracle.error(ours, plain.double()) < 0.007


@pytest.mark.parametrize("backend", INT8_KERNELS)
@pytest.mark.parametrize("sharpness", [0.0, 3.0])
def test_int8_follows_flat_and_rising_logits_and_values_with_an_offset(backend, sharpness):
    tokens = 3000 if DEVICE.type == "cuda" else 260
    q, k, v = torch.randn(3, 1, tokens, 1, 64, device=DEVICE)
    q[..., 0], k[0, :, 0, 0] = 30, torch.linspace(-8, 8, tokens)
    q, k, v = (x.half() for x in (sharpness * q / 3, k, v + 20 * v[:, :1]))
    out = foveate.attention(q, k, v, grid=(1, 1, tokens), keep=1.0, backend=backend, int8=True)
    exact, offset = oracle.dense(q.double(), k.double(), v.double()), v.double().mean(1, True)
    assert (out - exact).norm() < 0.04 * (v - offset).norm()


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 9, 7), (1, 3, 300), pytest.param((2, 9, 300), marks=pytest.mark.gpu)]
)
def test_the_schedule_has_every_item_once_and_long_ones_first(shape):
    counts = (torch.rand(*shape[:2], 1) * 20 * (1 + 9 * (torch.rand(shape) < 0.05))).int() + 1
    selection = pack(torch.arange(256) < counts[..., None]).to(DEVICE)
    x = torch.zeros(shape[0], 256, shape[1], 32, dtype=torch.float16, device=DEVICE)
    order = torch.arange(256, dtype=torch.int32, device=DEVICE)
    call = work.Call(x, x, x, selection, order, order, None, 0, False)
    found = work.prepare(call, pool.pool(x, x, *call[5:], pool.Extras()))
    usual = (counts.sum(2, keepdim=True) // shape[2]).expand(shape)
    want = (usual + 1000 * (counts > 2 * usual)).flatten().argsort(descending=True, stable=True)
    assert found.schedule.tolist() == want.tolist() and found.tickets == 0

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import foveate
from foveate.ops.backends import AUTO, REFERENCE, resolve
from tests import oracle
from tests.oracle import DEVICE, HALVES, KERNELS


def assert_dense(function, inputs, key_mask=None):
    upstream = [torch.randn_like(inputs[0])]
    got = oracle.with_gradients(function, inputs, upstream)
    want = oracle.with_gradients(
        lambda *x: oracle.dense(*x, key_mask), inputs, upstream, torch.float64
    )
    torch.testing.assert_close([x.double() for x in got], want, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("budget", [{"keep": 1.0}, {"mass": 1.0}, {"keep": 1, "tail": False}])
@pytest.mark.parametrize("grid", [(5, 7, 13), (1, 6, 6), (1, 1, 1), (1, 1, 127), (1, 3, 43)])
def test_keeping_everything_is_dense_attention(grid, budget, backend):
    q, k, v = oracle.randn(2, math.prod(grid), 2, 16)
    # Every logit is negative, so a padded slot with a logit of zero would dominate.
    inputs = [q.abs(), -k.abs(), v]
    assert_dense(lambda *x: foveate.attention(*x, grid=grid, backend=backend, **budget), inputs)


def test_keeping_everything_is_dense_attention_at_wans_480p_grid():
    q, k, v = torch.randn(3, 1, 21 * 30 * 52, 1, 4)
    out = foveate.attention(q, k, v, grid=(21, 30, 52), keep=1.0, backend="reference")
    assert (
        oracle.error(out[:, ::97], oracle.dense(q[:, ::97].double(), k.double(), v.double())) < 1e-5
    )


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("first", [False, True])
def test_each_sample_uses_its_own_text_mask(first, backend):
    mask = torch.arange(16) < torch.tensor([[3], [11]])
    parts = [torch.ones(2, 150, dtype=torch.bool), mask]
    text = {"text_tokens": 16, "text_mask": mask, "text_first": first, "backend": backend}
    assert_dense(
        lambda *x: foveate.attention(*x, grid=(2, 5, 15), keep=1.0, **text),
        oracle.randn(2, 166, 2, 16),
        torch.cat(parts[::-1] if first else parts, 1),
    )


@pytest.mark.parametrize("budget", [{"keep": 0.05}, {"mass": 0.3}])
def test_text_queries_attend_everything_and_text_keys_are_never_dropped(budget):
    q, k, v = (x.detach() for x in oracle.randn(1, 264, 2, 16))
    v[:, :256, :, 0], v[:, 256:, :, 0] = 0, 1
    out = foveate.attention(q, k, v, grid=(4, 8, 8), text_tokens=8, tail=False, **budget)
    exact = oracle.dense(q, k, v)
    torch.testing.assert_close(out[:, 256:], exact[:, 256:])
    assert (out[:, :256, :, 0] > exact[:, :256, :, 0]).all()


def test_error_falls_with_more_keys_and_with_the_tail():
    grid = (4, 16, 16)
    smooth = torch.nn.functional.interpolate(torch.randn(3, 32, 2, 4, 4), grid, mode="trilinear")
    q, k, v = 2 * smooth.flatten(2).mT[:, None, :, None]

    def error(**options):
        return oracle.error(foveate.attention(q, k, v, grid=grid, **options), oracle.dense(q, k, v))

    assert error(keep=0.5) < error(keep=0.1) < 0.6 * error(keep=0.1, tail=False)
    assert error() == error(keep=0.1)


@pytest.mark.parametrize("backend", ["reference", *KERNELS])
@pytest.mark.parametrize("dtype", HALVES)
def test_huge_logits_stay_finite(backend, dtype):
    q, k, v = oracle.randn(1, 200, 1, 64, dtype=dtype, device=DEVICE)
    results = oracle.with_gradients(
        lambda *x: foveate.attention(*x, grid=(2, 10, 10), keep=0.3, backend=backend),
        [30 * q, 30 * k, v],
        [torch.randn_like(q)],
    )
    assert all(x.isfinite().all() for x in results) and results[0].abs().max() > 1


@pytest.mark.parametrize("budget", ["keep", "mass"])
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_it_compiles_whole_and_sparsity_can_change(budget, compiler):
    on_gpu = compiler == "inductor"
    inputs = oracle.randn(
        1,
        205,
        2,
        64,
        dtype=torch.float16 if on_gpu else torch.float32,
        device=DEVICE if on_gpu else "cpu",
    )

    def run(q, k, v, share):
        return foveate.attention(q, k, v, grid=(2, 10, 10), text_tokens=5, **{budget: share})

    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    upstream = [torch.randn_like(inputs[0])]
    for share in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6):
        got, want = (
            oracle.with_gradients(lambda *x: f(*x, share), inputs, upstream)  # noqa: B023
            for f in (compiled, run)
        )
        torch.testing.assert_close(got, want, atol=2e-3, rtol=2e-3)
        if share == 0.2:
            settled = counter.frame_count
    assert counter.frame_count == settled <= 3


def test_autocast_sets_the_dtype():
    q, k, v = oracle.randn(1, 36, 1, 16)
    with torch.autocast("cpu", torch.bfloat16):
        out = foveate.attention(q, k, v.bfloat16(), grid=(1, 6, 6))
    halves = (x.bfloat16() for x in (q, k, v))
    assert torch.equal(out, foveate.attention(*halves, grid=(1, 6, 6)))


def test_numpy_numbers_are_numbers():
    inputs = oracle.randn(1, 34, 1, 8)  # a grid whose order no other test leaves cached
    out = foveate.attention(*inputs, grid=tuple(np.array([1, 2, 17])), keep=np.float32(0.25))
    assert torch.equal(out, foveate.attention(*inputs, grid=(1, 2, 17), keep=0.25))


def test_an_empty_batch_gives_an_empty_result():
    assert foveate.attention(*oracle.randn(0, 36, 2, 8), grid=(1, 6, 6)).shape == (0, 36, 2, 8)


X = torch.zeros(1, 36, 2, 8)


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        ({"q": X[0]}, ValueError, "q must have the shape"),
        ({"k": X[:, :35]}, ValueError, "one shape"),
        ({"v": None}, TypeError, "v must be a tensor"),
        ({"v": X.half()}, TypeError, "one dtype"),
        ({"q": X.int(), "k": X.int(), "v": X.int()}, TypeError, "dtype must be"),
        ({"k": X.to("meta")}, ValueError, "one device"),
        ({"grid": (1, 6, 7)}, ValueError, "has 42 tokens"),
        ({"grid": (6, 6)}, ValueError, "three positive"),
        ({"grid": (1, -6, -6)}, ValueError, "three positive"),
        ({"grid": (1, 6.0, 6)}, TypeError, "three integers"),
        ({"keep": 0}, ValueError, "keep must be in"),
        ({"keep": 1.5}, ValueError, "keep must be in"),
        ({"keep": math.nan}, ValueError, "keep must be in"),
        ({"keep": "0.1"}, TypeError, "keep must be a number"),
        ({"mass": -1}, ValueError, "mass must be in"),
        ({"keep": 0.1, "mass": 0.9}, ValueError, "not both"),
        ({"tail": "no"}, TypeError, "tail must be"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"backend": "triton"}, (TypeError, ValueError), "backend='triton' cannot run"),
        ({"text_tokens": -6, "grid": (1, 6, 7)}, ValueError, "negative"),
        ({"text_mask": torch.ones(1, 6)}, TypeError, "bool tensor"),
        ({"text_mask": torch.ones(1, 6).bool()}, ValueError, "text_mask must have the shape"),
    ],
)
def test_bad_input_is_named(change, kind, cause):
    with pytest.raises(kind, match=cause):
        foveate.attention(**{"q": X, "k": X, "v": X, "grid": (1, 6, 6), **change})


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    return done.stdout + done.stderr


def test_importing_loads_neither_diffusers_nor_triton():
    code = "from foveate import *; import sys; print({'diffusers', 'triton'} & set(sys.modules))"
    assert python(code) == "set()\n"


def test_without_triton_auto_says_so_and_a_named_backend_says_what_to_install():
    said = python(
        "import sys; sys.modules['triton'] = None\n"
        "import torch, foveate; x = torch.ones(1, 4, 1, 8)\n"
        "print('sum', int(foveate.attention(x, x, x, grid=(1, 2, 2)).sum().round()))\n"
        "foveate.attention(x, x, x, grid=(1, 2, 2), backend='triton')"
    )
    assert "sum 32" in said and "fell back to its slow PyTorch reference" in said
    assert "ImportError: backend='triton' cannot run: Triton is not installed (pip install" in said


def test_rocm_is_not_taken_for_hopper(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.warns(UserWarning, match="only forecasts: the kernels do not run on ROCm"):
        found = resolve.__wrapped__(AUTO, torch.device("cuda"), torch.bfloat16, 128, True)
    assert found is REFERENCE

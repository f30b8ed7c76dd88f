"""No kernel is trusted on a GPU before it has agreed with PyTorch there."""

import itertools
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from foveate.ops import backends
from foveate.ops.backends import AMPERE, AUTO, HOPPER, KITCHEN, REFERENCE, TRITON, Use, resolve
from foveate.ops.backends.checks import failure_of
from foveate.ops.backends.pytorch import ReferenceBackend
from tests import oracle

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
OWN = HOPPER, AMPERE, TRITON


@pytest.fixture(autouse=True)
def nothing_remembered():
    caches = resolve, failure_of, backends._warn_once
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("use", Use)
@pytest.mark.parametrize("name", oracle.INT8_KERNELS)
def test_the_kernels_pass_whatever_modes_their_caller_is_in(name, use):
    device, state = torch.device(oracle.DEVICE), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(device.type):
        assert failure_of(backends.BACKENDS[name], device, torch.float16, 64, use) is None
    assert torch.equal(state, torch.get_rng_state())


def spoilt(method, from_call=0):
    """A backend whose `method` gives zeros, or changes nothing, from its call with this number."""
    backend, calls = ReferenceBackend(), itertools.count()
    real = getattr(backend, method)

    def wrong(*arguments):
        if next(calls) < from_call:
            return real(*arguments)
        if method != "repair":
            return torch.utils._pytree.tree_map(torch.zeros_like, real(*arguments))

    setattr(backend, method, wrong)
    return backend


@pytest.mark.parametrize(
    ("method", "use", "calls_in_a_trial"),
    [
        ("select", Use.FORWARD, 2),
        ("forward", Use.FORWARD, 2),
        ("order_keys", Use.GENERATION, 1),
        ("arrange", Use.GENERATION, 1),
        ("select_weighted", Use.GENERATION, 2),
        ("attend_few", Use.FORWARD, 1),
        ("fit_repair", Use.GENERATION, 1),
        ("repair", Use.GENERATION, 1),
        ("backward", Use.BACKWARD, 1),
    ],
)
def test_a_wrong_kernel_is_found_also_if_only_its_replay_is_wrong(method, use, calls_in_a_trial):
    for from_call in (0, calls_in_a_trial):
        assert use.value in failure_of(spoilt(method, from_call), CPU, torch.float32, 16, use)
    assert failure_of(spoilt(method, 2 * calls_in_a_trial), CPU, torch.float32, 16, use) is None


@pytest.mark.parametrize(
    ("failing", "use", "only_output", "chosen", "said"),
    [
        *(((), use, True, HOPPER, None) for use in Use),
        ((HOPPER,), Use.GENERATION, True, AMPERE, "kernels for Ampere: hopper is broken"),
        ((HOPPER,), Use.BACKWARD, False, TRITON, "portable kernels: hopper is broken"),
        ((HOPPER, AMPERE), Use.GENERATION, True, TRITON, "portable kernels: hopper is broken"),
        (OWN, Use.GENERATION, True, KITCHEN, "comfy-kitchen's kernel: triton is broken"),
        (OWN, Use.FORWARD, False, REFERENCE, "only forecasts: triton is broken"),
        ((*OWN, KITCHEN), Use.FORWARD, True, REFERENCE, "triton is broken; and kitchen is broken"),
    ],
)
def test_auto_takes_the_next_backend_and_says_why_once(
    failing, use, only_output, chosen, said, monkeypatch
):
    for backend in (*OWN, KITCHEN):
        monkeypatch.setattr(backend, "obstacle", lambda *_: None)
    monkeypatch.setattr(
        backends, "failure_of", lambda x, *_: f"{x.name} is broken" if x in failing else None
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for head_dim in (64, 128):
            assert resolve(AUTO, GPU, torch.float16, head_dim, True, use, only_output) is chosen
    assert [said in str(each.message) for each in caught] == [True] * bool(said)
    if failing:
        with pytest.raises(RuntimeError, match="'hopper' cannot run: hopper is broken"):
            resolve(HOPPER, GPU, torch.float16, 64)


def test_a_triton_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.3.1"))
    with pytest.warns(UserWarning, match="only forecasts: Triton 3.3.1 is too old"):
        assert resolve(AUTO, GPU, torch.float16, 64, True) is REFERENCE


@pytest.mark.gpu
def test_without_a_c_compiler_attention_still_runs(tmp_path, monkeypatch):
    from tests.ops.test_attention import python

    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    said = python(
        "import torch, foveate; x = torch.ones(1, 4, 1, 64).cuda().half()\n"
        "print('sum', int(foveate.attention(x, x, x, grid=(1, 2, 2)).sum().round()))"
    )
    assert "sum 256" in said and said.count("Foveate fell back") == 1 and "no-compiler" in said

"""The backend for comfy-kitchen's kernel. On a CPU, comfy-kitchen runs its own reference."""

import math
import sys
import warnings

import pytest
import torch

import foveate
from foveate.ops.backends import KITCHEN, Use
from foveate.ops.backends.checks import failure_of
from foveate.runtime import workload
from tests import oracle, wans
from tests.oracle import DEVICE

kitchen = pytest.importorskip("comfy_kitchen")
pytestmark = pytest.mark.skipif(not hasattr(kitchen, "sol_attn"), reason="comfy-kitchen is too old")

DTYPE, DIM = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32, 128
ROUNDING = 0.03 if DEVICE.type == "cuda" else 1e-5


def local_video(grid, text=0):
    """q, k and v in which a token attends mostly to its neighbours in space, through all frames."""
    places = torch.stack(torch.unravel_index(torch.arange(math.prod(grid)), grid), 1).float()
    phases = places @ (torch.randn(3, DIM // 2) * torch.tensor([[0.02], [0.25], [0.25]]))
    waves = torch.cat([phases.sin(), phases.cos()], 1) * 4 / DIM**0.25
    q = torch.cat([waves, torch.randn(text, DIM)])[None, :, None].repeat(2, 1, 2, 1)
    return [x.to(DEVICE, DTYPE) for x in (q, q.clone(), q + torch.randn_like(q))]


@pytest.mark.parametrize(("text", "first"), [(0, False), (70, False), (128, True), (5, True)])
def test_with_every_key_it_is_exact_whatever_hidden_text_holds(text, first):
    grid = (3, 9, 11)
    q, k, v = (x.roll(text * first, 1) for x in local_video(grid, text))
    mask = torch.rand(2, text, device=DEVICE) < 0.6
    options = {"grid": grid, "text_tokens": text, "text_first": first, "text_mask": mask, "keep": 1}
    want = foveate.attention(q.double(), k.double(), v.double(), **options)
    if text:
        (k[:, :text] if first else k[:, -text:])[~mask] = 1e3
    assert oracle.error(foveate.attention(q, k, v, **options, backend="kitchen"), want) < ROUNDING


def test_the_cube_order_errs_less_than_the_raster_order_and_more_keys_less_than_few():
    grid = (4, 16, 32)
    inputs = local_video(grid)
    exact = oracle.dense(*(x.double() for x in inputs))
    few, more = (
        oracle.error(foveate.attention(*inputs, grid=grid, keep=keep, backend="kitchen"), exact)
        for keep in (0.15, 0.4)
    )
    assert more < few < 0.8 * oracle.error(kitchen.sol_attn(*inputs, topk_ratio=0.15), exact)


def test_it_passes_its_first_check_and_refuses_gradients():
    assert failure_of(KITCHEN, DEVICE, DTYPE, DIM, Use.GENERATION) is None
    q = torch.zeros(1, 4, 1, DIM, requires_grad=True)
    with pytest.raises(ValueError, match="no backward pass"):
        foveate.attention(q, q, q, grid=(1, 2, 2), backend="kitchen")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="its model is on the CPU")
@pytest.mark.parametrize("guidance", [1, 5])
def test_a_request_measures_its_error_and_names_what_it_left_out(
    guidance, short_is_long, kernel_costs, monkeypatch
):
    kernel_costs(per_key=1)
    monkeypatch.setattr(workload, "resolve", lambda *_: KITCHEN)  # as `auto` does without Triton
    pipe, options = wans.smooth_pipeline(), {"grid": (4, 12, 16), "guidance_scale": guidance}
    pipe.transformer = wans.transformer(attention_head_dim=DIM)
    want, errors = wans.sample(pipe, **options), []
    for tolerance in (1e-6, 0.5):
        with foveate.apply(pipe, tolerance=tolerance) as handle:
            errors.append(oracle.error(wans.sample(pipe, **options), want))
    report = handle.report()
    assert errors[0] < 1e-6 < errors[1] < 0.2 and report.request.error > 0
    assert report.backends == ("kitchen",) and report.sparse_calls > 0
    (line,) = (each for each in report.request.unused if "comfy-kitchen" in each)
    assert "cache" in line and ("sharing" in line) == (guidance > 1)


@pytest.mark.gpu
def test_without_triton_auto_takes_it_and_says_so(fast_host, monkeypatch):
    from foveate.ops import backends

    monkeypatch.setitem(sys.modules, "triton", None)
    backends.resolve.cache_clear()
    pipe, options = wans.smooth_pipeline(), {"grid": (8, 24, 32), "guidance_scale": 1}
    pipe.transformer = wans.transformer(attention_head_dim=128).to(DEVICE, torch.bfloat16)
    want = wans.sample(pipe, **options)
    with warnings.catch_warnings(record=True) as said, foveate.apply(pipe, tolerance=1.0) as handle:
        warnings.simplefilter("always")
        got = wans.sample(pipe, **options)
    backends.resolve.cache_clear()
    assert any("comfy-kitchen's kernel: Triton" in str(each.message) for each in said)
    assert handle.report().backends == ("kitchen",) and oracle.error(got, want.double()) < 0.3

"""The attention cache, through `VideoAttention` on given q, k and v."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from foveate.cache.entries import Form, Stored
from foveate.policy.layer_history import PROBE_KEEP
from tests import oracle
from tests.distributed.layouts import inputs_for
from tests.runtime.frozen import held_bytes, random_plans, step, worst_error

ON = {"reuse": True, "dispatch": "sparse", "keep": 0.3}
EXACT = 0.012 if torch.cuda.is_available() else 1e-5


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([(1, 6, 6), (5, 7, 13)]), st.booleans())
def test_with_frozen_inputs_every_plan_is_dense_attention(seed, grid, text):
    x, mask = inputs_for(grid, 2, 7 * text, 2)
    error, report, _ = worst_error(x, grid, mask, seed, 1 + seed % 2, dispatch="sparse")
    assert error < EXACT and report.sparse_calls


@pytest.mark.parametrize(("bits", "bytes_each"), [(16, 2.3), (8, 1.8)])
def test_the_cache_keeps_to_its_budget_and_errs_little_in_fewer_bits(bits, bytes_each):
    grid = (2, 16, 32)
    x, _ = inputs_for(grid, 2)
    budget = (bytes_each - 0.5 * x.is_cuda * (bits == 8)) * x[0].numel()
    options = {"cache_gib": budget / 2**30, "offload_gib": 0, "dispatch": "sparse"}
    error, report, held = worst_error(x, grid, None, 1, 2, 7, **options)
    assert 0 < held <= budget and error < 0.03 and f"{bits} bits" in report.cache


def test_windows_share_one_budget():
    grid, most = (2, 16, 32), 0
    windows = [inputs_for(grid, 2)[0] for _ in range(3)]
    module, budget = foveate.VideoAttention(1, 2, windows[0].shape[-1]), 1.5 * windows[0][0].nbytes
    handle = foveate.apply(module, **ON, tolerance=1.0, cache_gib=budget / 2**30, offload_gib=0)
    with handle, handle.request(24):
        for number in range(24):
            for x in windows:
                step(module, x, grid, None, 1 - number / 24)
            most = max(most, held_bytes())
    assert 0 < most <= budget and not held_bytes() and handle.report().sparse_calls


@pytest.mark.gpu
def test_a_cache_on_the_host_gives_the_same_result():
    x, _ = inputs_for((4, 16, 32), 2)
    for itemsize in (1, 2):
        away, here = (Stored(x[0], Form(itemsize, offload)) for offload in (True, False))
        away.prefetch()
        assert all(torch.equal(away.get(), here.get()) for _ in range(2))
        assert torch.equal(away.add_to(x[1].clone()), here.add_to(x[1].clone()))
        assert not any(stash._held is not None for stash in away._stashes)


def drifting(jump=None):
    """Each step's error against float64, and the report, as q, k and v move slowly."""
    grid, errors = (2, 16, 32), []
    (x, _), (other, _) = inputs_for(grid, 2), inputs_for(grid, 2)
    module = foveate.VideoAttention(1, 2, x.shape[-1])
    # Random inputs gain far less from more keys than plans assume, so keep what the probes keep.
    settings = ON | {"keep": PROBE_KEEP, "tolerance": "fast"}
    with foveate.apply(module, **settings) as handle, handle.request(30):
        for number in range(30):
            now = x + other * number / 200
            if jump is not None and number >= jump:
                now[:3] = other[:3]  # unannounced: the latents go on as before
            got = step(module, now, grid, None, 1 - number / 30)
            errors.append(oracle.error(got, oracle.dense(*now[:3].double())))
    return errors, handle.report()


def test_the_measured_error_is_the_true_one_and_includes_the_last_step():
    errors, report = drifting()
    (block,) = report.blocks
    sparse = [error for error, mark in zip(errors, block.schedule, strict=True) if mark == "F"]
    assert len(sparse) > 15 and block.schedule[-1] == "F" and block.work < 0.75
    assert block.reuse_error[1] == pytest.approx(sum(sparse) / len(sparse), rel=0.15)
    before, after = (drifting(jump)[1].request.error for jump in (None, 29))
    assert after > 1.1 * before


def test_an_error_that_passes_its_prediction_is_reported_and_backed_off_from():
    (calm,), jump = drifting()[1].blocks, 17
    jump += calm.schedule[jump:].index("F")
    errors, report = drifting(jump)
    assert errors[jump] > 0.3 and report.blocks[0].schedule[jump + 1] == "A"
    measured = report.blocks[0].reuse_error[1] * report.blocks[0].schedule.count("F")
    assert max(errors[jump + 1 :]) < 0.05 and measured == pytest.approx(sum(errors), rel=0.15)


def test_overwriting_inputs_and_outputs_leaves_the_cache_intact():
    grid = (2, 8, 16)
    x, _ = inputs_for(grid, 2)
    module, want = foveate.VideoAttention(1, 2, x.shape[-1]), oracle.dense(*x[:3].double())
    with foveate.apply(module, **ON) as handle, handle.request(), torch.no_grad(), random_plans(0):
        for number in range(14):
            lent, text = x.clone(), torch.ones(3)
            module.begin(lent[0], grid, noise=1 - number / 14, branch=text)
            out = module[0](*lent[:3])
            assert oracle.error(out, want) < EXACT
            out.zero_(), lent.zero_(), text.zero_()
    assert handle.report().sparse_calls


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": "quick"}, "one of careful, balanced, fast"),
        ({"cache_gib": -1}, "cache_gib must be a number"),
        ({"offload_gib": "8"}, "offload_gib must be a number"),
        ({"reuse": True, "mass": 0.9}, "give keep instead"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        foveate.Config(**options)

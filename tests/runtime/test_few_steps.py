"""Short schedules, the order by content and eight bits, beside the untouched pipeline."""

import pytest
import torch

import foveate
from foveate.integrations.apply import attach
from foveate.policy import costs
from foveate.policy.setup import Rules
from foveate.runtime import generation_layers
from foveate.runtime.model import Variant
from tests import oracle, wans

GRID = (4, 8, 16)


@pytest.fixture
def pipe(short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    return wans.smooth_pipeline()


def run(pipe, rules=None, guidance=1, steps=4, **settings):
    options = {"grid": GRID, "guidance_scale": guidance, "steps": steps}
    want = wans.sample(pipe, **options)
    with attach(pipe, foveate.Config(**settings), variant=Variant(rules or Rules())) as handle:
        return oracle.error(wans.sample(pipe, **options), want), handle.report()


def make_easy(block):
    """Its values are nearly all the same, so that any keys will do."""
    block.attn1.to_v.weight.data *= 0.001


def test_the_first_step_is_sparse_only_where_a_trial_shows_that_it_may_be(pipe):
    make_easy(pipe.transformer.blocks[0])
    pipe.transformer.blocks[1].attn1.norm_q.weight.data *= 5
    error, report = run(pipe, tolerance=0.05)
    assert [block.schedule[0] for block in report.blocks] == ["F", "A"] and 0 < error < 0.05
    assert report.request.speedup > 1
    assert run(pipe, guidance=5, tolerance=0.05)[1].blocks[0].schedule[:2] == "AF"
    assert run(pipe, steps=12, tolerance=0.05)[1].blocks[0].schedule[:2] == "AF"


@pytest.mark.parametrize("guided", [False, True])
def test_a_hand_written_loop_says_whether_it_is_guided(pipe, guided):
    make_easy(pipe.transformer.blocks[0])
    with foveate.apply(pipe) as handle, handle.request(4, guided=guided), torch.no_grad():
        pipe.transformer(**wans.inputs(GRID, timestep=1000.0))
    assert handle.report().blocks[0].schedule == "FA"[guided]


@pytest.mark.parametrize(("guidance", "steps"), [(1, 4), (5, 16)])
def test_the_order_by_content_errs_less_and_lasts_as_long_as_its_anchor(pipe, guidance, steps):
    for block in pipe.transformer.blocks:  # few directions matter, as in a trained model
        block.attn1.norm_q.weight.data.view(2, -1)[:, :-2] = 0
    settings = {"guidance": guidance, "steps": steps, "tolerance": 1.0, "keep": 0.1}
    errors = [
        run(pipe, Rules(forecasts=False, order_by_content=flag), **settings)[0]
        for flag in (False, True)
    ]
    assert 0 < errors[1] < 0.7 * errors[0]


def test_eight_bits_are_used_where_their_measured_error_fits(pipe, monkeypatch, kernel_costs):
    used, attend = [], generation_layers.attend_in_int8
    kernel_costs(int8_saving=0.2)
    monkeypatch.setattr(
        generation_layers, "attend_in_int8", lambda *x: used.append(1) or attend(*x)
    )
    error, report = run(pipe, tolerance=0.3)
    assert len(used) == report.sparse_calls > 0 and error < 0.1

    # A channel of k that the queries ignore takes all of the bits, and changes nothing else.
    used.clear()
    for block in pipe.transformer.blocks:
        block.attn1.norm_q.weight.data.view(2, -1)[:, :2] = 0
        block.attn1.norm_k.weight.data.view(2, -1)[:, :2] = 1e4
    assert run(pipe, tolerance=0.3)[1].sparse_calls > 2 * len(used)


def test_a_faster_dense_backend_leaves_less_to_gain(pipe, monkeypatch):
    sparse_calls = run(pipe, tolerance=0.3)[1].sparse_calls
    monkeypatch.setitem(costs._DENSE_TIMES, "_native_math", (0.05, 0.05))
    pipe.transformer.set_attention_backend("_native_math")
    try:
        assert run(pipe, tolerance=0.3)[1].sparse_calls == 0 < sparse_calls
        assert pipe.transformer.blocks[0].attn1.processor._attention_backend == "_native_math"
    finally:
        pipe.transformer.set_attention_backend("native")


@pytest.mark.parametrize(("guidance", "steps"), [(1, 1), (1, 4), (5, 2), (5, 4), (1, 12)])
def test_probes_that_find_nothing_to_save_stop_before_they_cost_3_percent(
    pipe, guidance, steps, monkeypatch
):
    """By the cost model, with probes as costly as they are on a GPU at 15,000 tokens."""
    estimate = costs.estimate
    monkeypatch.setattr(costs, "estimate", lambda *x: estimate(*x)._replace(probing=0.2, other=1))
    pipe.transformer = wans.transformer(num_layers=12)
    error, report = run(pipe, guidance=guidance, steps=steps, tolerance=1e-6)
    assert error < 1e-6 and 0.97 < report.request.speedup < 1

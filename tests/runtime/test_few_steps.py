"""Short schedules, the order by content and eight bits, beside the untouched pipeline."""

import itertools

import pytest
import torch

import foveate
from foveate.integrations.apply import attach
from foveate.policy import costs, fitted, generation
from foveate.policy.setup import Rules
from foveate.runtime import generation_layers, measuring
from foveate.runtime.model import Variant
from foveate.runtime.samples import sample_of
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
    many_steps = run(pipe, steps=12, tolerance=0.05)[1]
    assert [block.schedule[0] for block in many_steps.blocks] == ["F", "A"]


def test_both_cfg_branches_probe_the_queries_that_the_first_one_selected_for(pipe, monkeypatch):
    probed, real = [], measuring.try_selections
    monkeypatch.setattr(measuring, "try_selections", lambda *x: probed.append(x[1]) or real(*x))
    monkeypatch.setattr(generation, "_LARGEST_SLOWDOWN", 1e-6)  # so that layers probe in turn
    with foveate.apply(pipe, tolerance=1.0):
        wans.sample(pipe, grid=(4, 16, 24), guidance_scale=5, steps=4)
    first_step = [rows for rows in probed if rows.shape[-2] == 2 * measuring.PROBED_GROUPS]
    assert len(first_step) >= 2 and len(first_step) % 2 == 0
    layers = len(first_step) // 2
    assert all(map(torch.equal, first_step[:layers], first_step[layers:]))


@pytest.mark.parametrize("guided", [False, True])
def test_a_hand_written_loop_says_whether_it_is_guided(pipe, guided):
    make_easy(pipe.transformer.blocks[0])
    with foveate.apply(pipe) as handle, handle.request(4, guided=guided), torch.no_grad():
        pipe.transformer(**wans.inputs(GRID, timestep=1000.0))
    assert handle.report().blocks[0].schedule == "FA"[guided]


@pytest.mark.parametrize(("guidance", "steps"), [(1, 4), (5, 16)])
def test_the_order_by_content_errs_less_and_lasts_as_long_as_its_anchor(
    pipe, guidance, steps, monkeypatch
):
    monkeypatch.setattr(fitted, "PRICE", 1e3)  # so that both requests keep the same share of keys
    for block in pipe.transformer.blocks:  # few directions matter, as in a trained model
        block.attn1.norm_q.weight.data.view(2, -1)[:, :-2] = 0
    settings = {"guidance": guidance, "steps": steps, "tolerance": 1.0, "keep": 0.1}
    errors = [
        run(pipe, Rules(forecasts=False, repair=False, order_by_content=flag), **settings)[0]
        for flag in (False, True)
    ]
    assert 0 < errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize(("guidance", "steps"), [(1, 4), (5, 16)])
def test_each_heads_own_order_errs_less_and_lasts_as_long_as_its_anchor(pipe, guidance, steps):
    """Each frame attends to itself alone, and the order that suits most models spans all four."""
    for block in pipe.transformer.blocks:
        head_dim = block.attn1.norm_q.weight.numel() // 2
        in_time = head_dim - 4 * (head_dim // 6)  # the channels that Wan rotates by the frame
        for linear in (block.attn1.to_q, block.attn1.to_k):
            linear.weight.data *= 0.05
            linear.bias.data.view(2, -1)[:, :in_time] = 1
        block.attn1.norm_q.weight.data *= 8
    settings = {"guidance": guidance, "steps": steps, "tolerance": 1.0, "keep": 0.25}
    errors = [
        run(pipe, Rules(forecasts=False, repair=False, order_by_head=flag), **settings)[0]
        for flag in (False, True)
    ]
    assert 0 < errors[1] < 0.7 * errors[0]


def test_eight_bits_are_used_where_their_measured_error_fits(pipe, monkeypatch, kernel_costs):
    used, fused = [], generation_layers.select_and_attend
    kernel_costs(int8_saving=0.2)
    monkeypatch.setattr(
        generation_layers, "select_and_attend", lambda *x: used.extend([1] * x[3]) or fused(*x)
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
    assert error < 1e-6 and report.request.speedup > 0.97
    # With CFG the first block is the same in both branches, which may then share it exactly.
    assert report.request.speedup < 1 or report.sparse_calls == report.blocks[0].sparse_calls > 0


@pytest.mark.parametrize(
    ("last_sigma", "tolerance", "mark"), [(0.05, 0.12, "."), (0.05, 0.02, "A"), (0.2, 1.0, "A")]
)
def test_the_last_step_is_forecast_only_at_a_small_sigma_and_its_error_is_counted(
    pipe, last_sigma, tolerance, mark
):
    def sample(step):
        latents = noise
        for sigma, following in itertools.pairwise([*sigmas, 0]):
            latents = latents + (following - sigma) * step(sigma, latents, predict)
        return latents

    def predict(sigma, latents):
        """The exact velocity for latents that are 1 or -1 before the noise is added."""
        return (latents - torch.tanh(latents * (1 - sigma) / sigma**2)) / sigma

    noise, sigmas = torch.randn(1, 4, 2, 16, 16), [1.0, 0.9, 0.6, last_sigma]
    want = sample(lambda sigma, latents, predict: predict(sigma, latents))
    handle = foveate.apply(pipe, tolerance=tolerance)
    with handle, torch.no_grad(), handle.request(sigmas=sigmas, stochastic=False) as request:
        error = oracle.error(sample(request.step), want)
    report = request.report()
    assert report.schedule == "AAA" + mark and (error > 0) == (mark == ".")
    assert mark == "A" or 0.1 < report.error < error


@pytest.mark.parametrize("guidance", [1, 5])
@pytest.mark.parametrize(("tolerance", "mark"), [(1.0, "."), (1e-9, "A")])
def test_a_calibration_sees_the_final_latents_however_the_last_step_is_made(
    pipe, guidance, tolerance, mark
):
    seen, config = [], foveate.Config(tolerance=tolerance)
    with attach(pipe, config, variant=Variant(on_denoised=seen.append)) as handle:
        latents = wans.sample(pipe, GRID, steps=8, guidance_scale=guidance)
    assert handle.report().request.schedule[-1] == mark
    assert oracle.error(seen[-1], sample_of(latents)) < 1e-5

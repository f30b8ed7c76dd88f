import re

import diffusers
import pytest
import torch

from foveate.bench import consumer, decoding, fitting, large_training, requests
from foveate.bench.projection import Shape
from foveate.cli import bench_parts

TRANSFORMER = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 2, "ffn_dim": 16}
TEXT = {"vocab_size": 384, "d_model": 4096, "d_ff": 8, "num_layers": 1, "num_heads": 1}


@pytest.mark.parametrize(
    ("name", "billions"), [("Wan 2.1 1.3B", 1.42), ("Wan 2.2 TI2V-5B", 5.0), ("Wan 2.2 A14B", 14.3)]
)
def test_the_transformers_have_their_published_sizes(name, billions):
    with torch.device("meta"):
        model = diffusers.WanTransformer3DModel(**fitting.MODELS[name].transformer)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, rel=0.01)


def test_a_small_model_fills_its_cache_and_reuses_it(fast_host):
    vae, video = {"base_dim": 2, "num_res_blocks": 1}, {"frames": 13, "height": 512, "width": 512}
    model = fitting.Published(TRANSFORMER, vae, {"boundary_ratio": 0.875}, video, TEXT)
    row = fitting.measure(model, 8)
    assert "2 blocks" in row["foveate"]["cache"] and row["offload"] == "none"
    # The second branch at the anchors, and both branches after them.
    assert row["foveate"]["sparse_calls"] == 2 * 3
    assert [*row["foveate"]["step_seconds"]] == [*fitting.STEPS]


def test_whole_requests_follow_their_forced_plans(short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    vae, video = (
        {"base_dim": 2, "num_res_blocks": 1},
        {"num_frames": 9, "height": 128, "width": 192},
    )
    rows = requests.measure(fitting.Published(TRANSFORMER, vae, {}, video, TEXT), (4, 20), True)
    for row in rows:
        marks = ("F" if keep else "." for keep in requests.PLANS[row.steps])
        assert row.schedule == "".join(marks) and min(*row.foveate, *row.diffusers) > 0
    assert rows[0].first.total > 0 and rows[1].first is None


@pytest.mark.parametrize("version", [{}, fitting.VAE_5B | {"decoder_base_dim": 4}])
def test_each_decoder_is_compared_with_the_one_in_float32(version):
    config = version | {"base_dim": 4, "num_res_blocks": 1}
    job = decoding.Job("AutoencoderKLWan", config, (config.get("z_dim", 16), 3, 2, 3))
    exact, halved, ours = decoding.measure(job)
    assert exact.error == 0 < ours.error <= halved.error < 0.02


@pytest.mark.parametrize(("cap_gib", "fp8"), [(None, False), (24, False), (24, True)])
def test_large_training_times_every_block_of_each_kind_of_step(cap_gib, fp8, monkeypatch):
    handles, real = [], large_training.apply
    monkeypatch.setattr(
        large_training, "apply", lambda *x, **y: handles.append(real(*x, **y)) or handles[-1]
    )
    case = large_training.Case(Shape("small", 3, 2, 64, 16), (2, 8, 16), cap_gib, fp8)
    rows = list(large_training.measure(case, text=(4, 16)))
    assert [row.name for row in rows] == ["sparse", "dense", "distilling"][: 2 + bool(cap_gib)]
    calls = [each.report().sparse_calls for each in handles]
    assert calls == ([3, 3, 1, 3] if cap_gib else [1, 3])  # each timed step follows a warm-up
    assert all((row.projected_seconds is None) == bool(cap_gib) for row in rows)


def test_large_training_prints_speeds_over_the_dense_step(monkeypatch, capsys):
    rows = [large_training.Row("sparse", 2.0, 1.0), large_training.Row("dense", 6.0, 1.0)]
    monkeypatch.setattr(bench_parts, "_gpu_name", lambda *_: "a GPU")
    monkeypatch.setattr(large_training, "CASES", large_training.CASES[:1])
    monkeypatch.setattr(large_training, "measure", lambda _: iter(rows))
    bench_parts.large_training()
    printed = capsys.readouterr().out
    assert re.search(r"sparse\W+3\.00×", printed) and re.search(r"dense\W+1\.00×", printed)


@pytest.mark.parametrize(
    ("case", "blocks", "seconds", "gib"), [(2, 32, 40.98, 62.1), (3, 8, 4.48, 100.0)]
)
def test_the_planner_projects_the_dense_steps_that_an_h200_took(case, blocks, seconds, gib):
    case = large_training.CASES[case]
    case = case._replace(shape=case.shape._replace(blocks=blocks))
    assert large_training._projected(case)["dense"] == pytest.approx((seconds, gib), rel=0.15)


def test_only_as_many_blocks_are_trained_as_fit(monkeypatch):
    monkeypatch.setattr(large_training, "capacity", lambda _: (None, 140 * 2**30))
    *whole, largest = (large_training.with_blocks_that_fit(x) for x in large_training.CASES)
    assert whole == [*large_training.CASES[:-1]] and 2 < largest.shape.blocks < 12


def test_the_consumer_benchmark_compares_at_equal_error_and_by_the_slope():
    rows = [consumer.Row(consumer.OURS, 0.1, 0.1, 2), consumer.Row(consumer.OURS, 0.4, 0.025, 8)]
    assert consumer.speed_over_sol(rows) is consumer.time_for_a_key(rows) is None
    rows += [consumer.Row(consumer.SOL, 1, 0.06, 6), consumer.Row(consumer.SOL, 0, 0.05, 10)]
    rows.append(consumer.Row(consumer.DENSE_INT8, 1.0, 0.01, 16))
    assert consumer.speed_over_sol(rows) == pytest.approx(10 / 4)
    assert consumer.time_for_a_key(rows) == pytest.approx(20 / 16)

"""`foveate.compare` and `foveate.calibrate`, on a pipeline object."""

import copy
import dataclasses
import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from safetensors import safe_open

import foveate
from foveate.fidelity import psnr
from foveate.integrations.changes import digest_of
from foveate.runtime.calibrating import next_tolerance
from foveate.runtime.handle import Handle
from tests import wans


def decode(latents):
    return (128 + 30 * latents[:3].movedim(0, -1)).clamp(0, 255).round().to(torch.uint8)


def request(seed, steps=16, **changes):
    generator = torch.Generator().manual_seed(seed)
    prompt, negative = torch.randn(2, 1, 5, 32, generator=generator)
    given = {"prompt_embeds": prompt, "negative_prompt_embeds": negative, "generator": generator}
    given |= {"num_frames": 13, "height": 128, "width": 192, "num_inference_steps": steps}
    return given | {"output_type": "latent"} | changes


def video(pipe, seed, **changes):
    return decode(pipe(**request(seed, **changes)).frames[0])


@pytest.fixture
def pipe(short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    return wans.smooth_pipeline()


def calibrated(pipe, target, steps=16, **changes):
    requests = [request(seed, steps, **changes) for seed in range(3)]
    return foveate.calibrate(pipe, requests, target, decode=decode)


@pytest.mark.parametrize(("steps", "guidance", "target"), [(16, 5, 58), (4, 1, 56)])
def test_the_target_is_reached_within_the_budget_and_the_check_is_true(
    pipe, steps, guidance, target, tmp_path, monkeypatch
):
    reports, report = [], Handle.report
    monkeypatch.setattr(Handle, "report", lambda self: reports.append(report(self)) or reports[-1])
    found = calibrated(pipe, target, steps, guidance_scale=guidance)
    assert sum(1 / each.request.speedup for each in reports) <= 8 and -1 < found.psnr - target < 4
    assert ("short" in str(found)) == (found.psnr < target - 1)
    assert found.speedup > 1 and found.exact_psnr > 70 and f"{found.psnr:.1f} dB" in str(found)

    found.save(file := tmp_path / "mine.safetensors")
    options = {"steps": steps, "guidance_scale": guidance}
    dense = [video(pipe, seed, **options) for seed in range(3)]
    with foveate.apply(pipe, calibration=file) as handle:
        first, second, check = (psnr(video(pipe, n, **options), x) for n, x in enumerate(dense))
        assert (first + second) / 2 > target - 1 and check == pytest.approx(found.psnr)
        video(pipe, 7, **options, num_frames=9, width=256)
    report = handle.report()
    assert report.request.calibration == "followed" and handle.config.tolerance == found.tolerance
    assert not any("first steps" in block.dense_calls for block in report.blocks)
    with safe_open(file, "pt") as opened:
        about = json.loads(opened.metadata()["about"])
    assert about.keys() == {*dataclasses.asdict(found), "calls", "weights", "accuracy"} - {"prior"}


def add_lora(pipe):
    pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))


def test_other_weights_loras_and_schedules_are_never_trusted_silently(pipe):
    found = calibrated(pipe, 45, 4)
    changes = (
        ("schedule", lambda: None, 6),
        ("weights", lambda: pipe.transformer.proj_out.weight.data.mul_(1.05), 4),
        ("LoRAs", lambda: (pipe.transformer.proj_out.weight.data.div_(1.05), add_lora(pipe)), 4),
    )
    for cause, change, steps in changes:
        change()
        with (
            foveate.apply(pipe, calibration=found) as handle,
            pytest.warns(UserWarning, match=cause),
        ):
            video(pipe, 0, steps=steps)
        report = handle.report()
        assert cause in str(report) and report.blocks[0].dense_calls["first steps"]
    with pytest.raises(ValueError, match="2 blocks of 2 heads, and this one has 3 of 2"):
        foveate.apply(wans.transformer(num_layers=3), calibration=found)


@given(st.sampled_from([(32, 32), (1536, 1536), (8960, 1536), (3072, 64)]), st.integers(0, 11))
def test_a_change_to_any_quarter_of_a_matrix_changes_the_digest(shape, quarter):
    layer = torch.nn.Linear(*shape)
    before, weight = digest_of(layer), layer.weight.data
    assert digest_of(layer) == before and digest_of(copy.deepcopy(layer).bfloat16()) == before
    corners = [x for half in weight.chunk(2) for x in half.chunk(2, 1)]
    [*weight.chunk(4), *weight.chunk(4, 1), *corners][quarter].mul_(1.05)
    assert digest_of(layer).values != before.values


def test_a_calibration_that_is_too_hopeful_is_backed_off_from(pipe):
    found = calibrated(pipe, 60, 8, guidance_scale=1)
    steps = tuple(step._replace(head_mse=step.head_mse / 1e6) for step in found.prior.steps)
    hopeful = dataclasses.replace(found, prior=dataclasses.replace(found.prior, steps=steps))
    with foveate.apply(pipe, calibration=hopeful, reuse=False, tolerance=0.05) as handle:
        video(pipe, 0, steps=8, guidance_scale=1)
    report = handle.report()
    assert report.request.schedule[:2] == "FA"
    assert report.request.error > 10 * report.request.predicted_error


def test_what_cannot_be_done_is_said(pipe, monkeypatch, tmp_path):
    for requests, target, message in (
        ([request(0)], 30, "two or three requests"),
        ([request(0)] * 2, "best", "one of careful"),
        ([request(0)] * 2, math.nan, "one of careful"),
        (request(0), 30, "a list of prompts"),
    ):
        with pytest.raises(ValueError, match=message):
            foveate.calibrate(pipe, requests, target, decode=decode)
    with pytest.raises(ValueError, match="out of reach: even two runs"):
        foveate.calibrate(pipe, [request(0, 2)] * 2, 99, decode=lambda x: decode(1e5 * x % 4))
    monkeypatch.setattr("foveate.policy.costs.SHORTEST", 4096)
    with pytest.raises(
        ValueError, match=r"nothing to calibrate.* too short to gain; a longer or larger"
    ):
        calibrated(pipe, 30, 2)
    (tmp_path / "half").write_bytes(b"{}")
    for name, kind, message in (("half", ValueError, "damaged"), ("no", OSError, "not exist")):
        with pytest.raises(kind, match=message):
            foveate.apply(pipe, calibration=tmp_path / name)


@given(st.floats(-12, -4), st.floats(0.01, 0.9))
def test_the_search_finds_the_tolerance_in_a_few_tries(slope, wanted):
    tried, tolerance = {}, 0.15
    for _ in range(3):
        tried[tolerance] = 35 + slope * math.log(tolerance / wanted)
        tolerance = next_tolerance(tried, 35)
    assert tolerance == pytest.approx(wanted, rel=0.03)


def test_compare_takes_any_pipeline_and_clears_only_its_own_results(tmp_path):
    pipe, mine = wans.whole_pipeline(), tmp_path / "dense/mine.mp4"
    pipe.text_encoder.eval()
    size = {"num_frames": 5, "height": 96, "width": 144, "num_inference_steps": 2}
    requests = [{"prompt": text, **size} for text in ("red <b>cat</b>", "blue cat")]
    results = foveate.compare(pipe, requests, tmp_path, keep=0.1, dispatch="sparse")

    def frames():
        made = pipe(**requests[1], generator=torch.Generator().manual_seed(1), output_type="pt")
        return made.frames[0].movedim(1, -1).mul(255).round().to(torch.uint8)

    dense = frames()
    with foveate.apply(pipe, keep=0.1, dispatch="sparse"):
        assert results["videos"][1]["psnr"] == pytest.approx(psnr(frames(), dense))
    page = (tmp_path / "compare.html").read_text()
    assert page.count("<video") == 2 and "&lt;b&gt;cat" in page and "Loss" not in page

    mine.touch()
    foveate.compare(pipe, [{"prompt": "circle", **size}], tmp_path)
    videos = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.mp4")}
    assert videos == {"01.mp4", "dense/circle-0.mp4", "foveate/circle-0.mp4", "dense/mine.mp4"}

"""The estimate and the fidelity on a trained model, beside its untouched pipeline.

`FOVEATE_TEST_BED` is a folder with the rough test bed's `rough.py` (see docs/benchmarks.md). The
videos are small enough for a CPU, and are planned with the costs of 480p on an H100.
"""

import functools
import importlib
import os
from typing import NamedTuple

import pytest

import foveate
from foveate.fidelity import psnr
from foveate.ops.backends import HOPPER
from foveate.policy import costs, fitted, generation
from foveate.runtime.report import RequestReport
from tests import oracle

SIZE = {"num_frames": 17, "height": 256, "width": 320, "guidance_scale": 1.0}
PROMPT = 101


class Outcome(NamedTuple):
    psnr: float
    error: float
    report: RequestReport


@pytest.fixture(scope="module")
def generate():
    """A function that gives the `Outcome` for a count of steps, any target PSNR and settings."""
    if not (folder := os.environ.get("FOVEATE_TEST_BED")):
        pytest.skip("needs a trained model's folder in FOVEATE_TEST_BED")

    def estimate(shape, device, *rest, real=costs.estimate):
        shape = shape._replace(heads=12, parameters=46e6, tokens=32_760)
        return real(shape, device._replace(backend=HOPPER, flops=5.7e14), *rest)

    def request(prompt, steps):
        return bed.request(prompt, "cpu") | SIZE | {"num_inference_steps": steps}

    def sample(steps):
        return pipe(**request(PROMPT, steps)).frames[0]

    def outcome(steps, target=None, **settings):
        want = dense(steps)
        if target is not None:
            requests = [request(prompt, steps) for prompt in (3, 21)]
            settings["calibration"] = foveate.calibrate(pipe, requests, target, decode=codec.decode)
        with foveate.apply(pipe, **settings) as handle:
            got = sample(steps)
        decibels = psnr(codec.decode(got), codec.decode(want))
        return Outcome(decibels, oracle.error(got, want), handle.report().request)

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(costs, "estimate", estimate)
        patch.setattr(costs, "SHORTEST", 0)
        bed, dense = importlib.import_module("rough"), functools.cache(sample)
        pipe, codec = bed.pipeline("own", "cpu", euler=True)
        yield outcome


def check(outcome, least_psnr, least_speedup):
    assert outcome.psnr > least_psnr, "the video is too far from the dense one"
    assert outcome.report.speedup > least_speedup, "too little is saved"
    assert 1 / 2 < outcome.report.error / outcome.error < 2, "the estimate is far off"


@pytest.mark.parametrize(("steps", "least_psnr", "least_speedup"), [(4, 32, 1.1), (20, 31, 1.6)])
def test_the_default_is_close_to_dense_and_says_how_close(
    generate, steps, least_psnr, least_speedup
):
    check(generate(steps), least_psnr, least_speedup)


def test_the_sensitivity_is_the_models_however_many_steps_are_computed(generate, monkeypatch):
    def sensitivity(**settings):
        generate(20, dispatch="dense", reuse=True, **settings)
        return found[-1]

    found, real = [], generation.sensitivity_of
    monkeypatch.setattr(fitted, "MOST_SENSITIVITY", 100)
    monkeypatch.setattr(fitted, "FITTED_TOKENS", 1)  # so that the roughness alone decides
    monkeypatch.setattr(
        generation, "sensitivity_of", lambda *x: found.append(real(*x)) or found[-1]
    )
    assert sensitivity(tolerance=0.01) == pytest.approx(sensitivity(tolerance=0.3), rel=0.2)


def test_the_check_fails_if_attentions_error_is_priced_27_times_too_low(generate, monkeypatch):
    monkeypatch.setattr(fitted, "CORRELATED", fitted.CORRELATED / 27)
    with pytest.raises(AssertionError, match="too far from the dense one"):
        check(generate(4), 32, 1.1)


@pytest.mark.exhaustive
def test_a_calibration_predicts_the_error_and_the_psnr_of_another_prompt(generate):
    outcome = generate(4, target=30)
    assert 1 / 1.3 < outcome.report.error / outcome.error < 1.3
    assert abs(outcome.report.expected_psnr - outcome.psnr) < 2 and outcome.psnr > 28
    assert f"about {outcome.report.expected_psnr:.0f} dB" in str(outcome.report)

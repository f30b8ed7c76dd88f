"""The nodes' inputs and files, and the two nodes that sample for themselves."""

import dataclasses
import re

import pytest
import torch

import foveate
from foveate.fidelity import psnr
from foveate.integrations.comfyui.nodes import (
    Foveate,
    FoveateCalibrate,
    FoveateCompare,
    FoveateDoctor,
)
from foveate.ops.backends import TRITON
from foveate.policy.timings import BackendTimes, Timings
from foveate.runtime import doctor
from tests import oracle, wans
from tests.comfyui import models
from tests.comfyui.models import build, condition, faster, last_request, sample, text_of
from tests.comfyui.stand_ins import Vae

pytestmark = oracle.cpu_sampling


def sampler_inputs(model, name="wan", steps=12, last_step=None):
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Noise_RandomNoise

    guider, entry = comfy.samplers.CFGGuider(model), models.MODELS[name]
    guider.set_conds(*(condition(seed, **entry.fields) for seed in (1, 2)))
    guider.set_cfg(3.0)
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", steps)
    return {
        "noise": Noise_RandomNoise(0),
        "guider": guider,
        "sampler": comfy.samplers.sampler_object("euler"),
        "sigmas": sigmas[: last_step and last_step + 1],
        "latent_image": {"samples": models.empty(entry.shapes)},
        "vae": Vae(),
    }


def as_bytes(frames):
    return frames.mul(255).round().byte()


@pytest.fixture
def progress(monkeypatch):
    """The shares that ComfyUI's progress bar is set to."""
    import comfy.utils

    shares = []
    monkeypatch.setattr(
        comfy.utils.ProgressBar, "update_absolute", lambda bar, x: shares.append(x / bar.total)
    )
    return shares


@pytest.mark.parametrize("last_step", [None, 8])
@pytest.mark.parametrize("name", ["wan", "h3", "flux"])
def test_comparing_gives_what_the_sampler_gives_with_the_node_and_without(
    name, last_step, progress
):
    model, options = build(name), {"steps": 12, "last_step": last_step}
    found = FoveateCompare().compare(**sampler_inputs(faster(model), name, **options))
    fast, plain, fast_frames, plain_frames, *seconds, decibels, text = found["result"]
    assert progress == sorted(progress) and len(progress) > 20 and progress[-1] == 1
    assert models.error(plain["samples"], sample(model, name, **options)) == 0
    assert models.error(fast["samples"], sample(faster(model), name, **options)) == 0
    assert 20 < decibels == psnr(as_bytes(fast_frames), as_bytes(plain_frames)) < 80
    assert f"{decibels:.1f} dB" in text and f"{seconds[1] / seconds[0]:.2f}× as fast" in text
    assert found["ui"]["text"] == [text] and fast_frames.shape[3:] == (3,)


def calibrated(model, files, target="50 dB"):
    text = FoveateCalibrate().calibrate(target, "mine", **sampler_inputs(faster(model)))["result"][
        0
    ]
    return re.search(r"Saved as (\S+)\. ", text)[1], float(re.search(r"reached ([\d.]+)", text)[1])


def test_a_calibration_is_trusted_for_its_own_model_alone(files, progress):
    model = models.with_lora(plain := build())
    name, reached = calibrated(model, files)
    assert progress == sorted(progress) and progress[-1] == 1 and abs(reached - 50) < 3
    assert Foveate.INPUT_TYPES()["optional"]["calibration"][0] == ["none", name]

    # The same checkpoint and LoRA, loaded again, with the node before the LoRA.
    fast = models.with_lora(faster(build(), "auto", calibration=name))
    videos = (as_bytes(Vae().decode(sample(each, steps=12))) for each in (fast, model))
    assert psnr(*videos) > 47 and last_request(fast).calibration == "followed"
    others = plain, models.with_lora(plain, 1), models.with_lora(plain, strength=0.9)
    for other in (*others, models.with_lora(build(seed=1))):
        with pytest.warns(UserWarning, match="the weights or LoRAs are others"):
            sample(fast := faster(other, "auto", calibration=name), steps=12)
        assert "PSNR not promised" in text_of(fast)
    with pytest.raises(ValueError, match="2 blocks of 2 heads, and this one has 3"):
        sample(faster(build(num_layers=3), calibration=name))

    first = (files / name).read_bytes()
    assert calibrated(model, files, "fast")[0] != name and (files / name).read_bytes() == first


@pytest.mark.parametrize("node", ["compare", "calibrate"])
def test_an_interruption_stops_them_and_writes_nothing(node, files, monkeypatch):
    import comfy.utils
    from comfy import model_management

    def interrupt(bar, value):
        model_management.interrupt_current_processing(value > bar.total / 5)

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", interrupt)
    inputs = sampler_inputs(faster(build()))
    with pytest.raises(model_management.InterruptProcessingException):
        if node == "compare":
            FoveateCompare().compare(**inputs)
        else:
            FoveateCalibrate().calibrate("50", "mine", **inputs)
    assert not list(files.iterdir()) and "foveate" not in inputs["guider"].model_options


def test_the_doctor_times_the_attention_that_the_model_would_use(files, monkeypatch):
    monkeypatch.setattr(TRITON, "obstacle", lambda *_: ImportError("Triton is not installed"))
    model, shapes = build(), []

    def attention_sage(dense, q, *rest, **options):
        shapes.append(q.shape[1::2])
        return dense(q, *rest, **options)

    model.model_options["transformer_options"]["optimized_attention_override"] = attention_sage
    (text,) = FoveateDoctor().examine(True, model)["result"]
    assert set(shapes) == {(12, 128)} and re.search(r"yours \(.*sage.*\): [\d.]+ ms", text)
    assert "cannot run: Triton is not installed" in text and not list(files.iterdir())


def test_the_doctors_saved_times_reach_the_report(files, monkeypatch):
    timings = Timings("RTX 4090", 1.6e14, {"triton": BackendTimes(1.2, 0.1, 1.0)}, {})
    monkeypatch.setattr(doctor, "examine", lambda *_: doctor.Diagnosis(["timed"], timings))
    assert FoveateDoctor().examine(False)["result"] == ("timed",) and not list(files.iterdir())
    name = re.search(r"Saved as (\S+)\. ", FoveateDoctor().examine(True)["result"][0])[1]
    assert Foveate.INPUT_TYPES()["optional"]["costs"][0] == ["none", name]
    sample(fast := faster(build(), costs=name))
    assert f"{name}, timed on RTX 4090" in text_of(fast)


def test_a_trained_loras_settings_and_predictors_are_used(files, report):
    settings = {"keep": 0.3, "dispatch": "sparse", "selector": "learned", "recall": 0.01}
    with torch.inference_mode(False):
        transformer = wans.transformer(attention_head_dim=24)
        with foveate.apply(transformer, **settings) as handle:
            for _ in range(5):
                transformer(**wans.inputs()).sample.square().mean().backward()
                handle.step()
            handle.save(files)
    (files / "foveate.safetensors").rename(files / "my lora.safetensors")
    sample(faster(build(), "auto", lora_settings="my lora.safetensors"))
    assert [block.stage for block in report().blocks] == [2, 2] and not report().dense_calls
    assert report().keep == pytest.approx(0.3, abs=0.02)
    own = faster(build(), "fast", keep=0.5, lora_settings="my lora.safetensors")
    wanted = dataclasses.replace(handle.config, keep=0.5, tolerance="fast", dispatch="trained")
    assert own.get_attachment("foveate").config == wanted
    with pytest.raises(ValueError, match="is not a foveate-calibration file"):
        faster(build(), calibration="my lora.safetensors")


def test_what_is_typed_or_connected_wrongly_is_named(files):
    model = build()
    for text, want in ((" Fast ", "fast"), ("0,2", 0.2), ("auto", "balanced")):
        assert faster(model, text).get_attachment("foveate").config.tolerance == want
    with pytest.raises(ValueError, match="one of careful, balanced, fast"):
        faster(model, "quick")
    with pytest.raises(FileNotFoundError, match="not in models/foveate"):
        faster(model, calibration="../other.safetensors")
    with pytest.raises(ValueError, match="out of the Foveate node"):
        text_of(model)
    with pytest.raises(ValueError, match="out of the Foveate node"):
        FoveateCompare().compare(**sampler_inputs(model))
    calibrate, inputs = FoveateCalibrate().calibrate, sampler_inputs(faster(model))
    with pytest.raises(ValueError, match="must be decibels or one of"):
        calibrate("best", "mine", **inputs)
    with pytest.raises(Exception, match="outside"):
        calibrate("30", "../mine", **inputs)
    with pytest.raises(ValueError, match=r"nothing to calibrate.*does not know this model"):
        calibrate("30", "mine", **sampler_inputs(faster(build("flux")), "flux"))
    assert not list(files.parent.rglob("*.safetensors"))

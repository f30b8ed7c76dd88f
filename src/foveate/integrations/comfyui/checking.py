"""Samples a guider with Foveate and without it, to compare the videos or to calibrate."""

import copy
import dataclasses
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.fidelity import psnr
from foveate.integrations.comfyui import families
from foveate.integrations.comfyui.neighbours import OVERRIDE, find_neighbours, preferred_attention
from foveate.integrations.comfyui.sampling import KEY, Accelerator
from foveate.policy.config import Config
from foveate.runtime import calibrating, doctor
from foveate.runtime.calibration import Calibration
from foveate.runtime.model import Variant
from foveate.runtime.report import RequestReport

_SEEDS = 3  # two for a calibration's fit, and one for its check
_PARTS = 1000  # of the progress bar


class Sampled(NamedTuple):
    """`latent` is ComfyUI's LATENT. `denoised` is the video, if the sampler leaves noise in it."""

    latent: dict[str, Any]
    denoised: Any
    seconds: float


class Comparison(NamedTuple):
    """The frames are ComfyUI's IMAGE."""

    plain: Sampled
    fast: Sampled
    plain_frames: Tensor
    fast_frames: Tensor
    psnr: float
    report: str

    def __str__(self) -> str:
        plain, fast = self.plain.seconds, self.fast.seconds
        return (
            f"Without Foveate: {plain:.2f} s\nWith Foveate: {fast:.2f} s, {plain / fast:.2f}× as "
            f"fast\nPSNR between the two videos: {self.psnr:.1f} dB\n\n{self.report}"
        )


_DOCTOR_BYTES = 1.5 * 2**30


class SamplerInputs(NamedTuple):
    """Those of ComfyUI's SamplerCustomAdvanced node, and a VAE."""

    noise: Any
    guider: Any
    sampler: Any
    sigmas: Tensor
    latent_image: dict[str, Any]
    vae: Any


class _Sampler:
    """Samples the same inputs several times, under one progress bar that is full after `videos`."""

    def __init__(self, inputs: SamplerInputs, videos: float) -> None:
        import comfy.sample
        from comfy.utils import ProgressBar

        self._noise, self._guider, self._sampler, self._sigmas, latent, self._vae = inputs
        self.accelerator: Accelerator = self._guider.model_patcher.get_attachment(KEY)
        if self.accelerator is None:
            raise ValueError("give the guider the model that comes out of the Foveate node")
        if len(self._sigmas) < 2:
            raise ValueError("the sigmas have no step to sample; raise steps or denoise")
        self._bar, self._videos, self._done = ProgressBar(_PARTS), videos, 0.0
        # An empty latent may note the size that it was made for.
        self._latent = {name: x for name, x in latent.items() if "downscale_ratio" not in name}
        ratios = {name: x for name, x in latent.items() if name not in self._latent}
        self._latent["samples"] = comfy.sample.fix_empty_latent_channels(
            self._guider.model_patcher, latent["samples"], **ratios
        )

    def sample(
        self, accelerator: Accelerator | None, seed_offset: int = 0, steps: int | None = None
    ) -> Sampled:
        """With this `accelerator` in the node's place, or with none. It may stop after `steps`."""
        from comfy import model_management

        guider, noise, previews = copy.copy(self._guider), copy.copy(self._noise), list[Any]()
        guider.model_options = {**guider.model_options, KEY: accelerator}
        noise.seed = (noise.seed + seed_offset) % 2**64
        sigmas = self._sigmas[: None if steps is None else steps + 1].clone()

        def after_step(step: int, denoised: Any, *_: object) -> None:
            previews[:] = [denoised]
            model_management.throw_exception_if_processing_interrupted()
            done = self._done + (step + 1) / (len(self._sigmas) - 1)
            self._bar.update_absolute(min(int(_PARTS * done / self._videos), _PARTS - 1))

        start, leaves_noise = noise.generate_noise(self._latent), bool(sigmas[-1] > 0.01)
        started = time.perf_counter()
        samples = guider.sample(
            start,
            self._latent["samples"],
            self._sampler,
            sigmas,
            denoise_mask=self._latent.get("noise_mask"),
            callback=after_step,
            disable_pbar=True,
            seed=noise.seed,
        ).cpu()  # which waits for the GPU
        seconds = time.perf_counter() - started
        self._done += (len(sigmas) - 1) / (len(self._sigmas) - 1)
        model = guider.model_patcher.model
        denoised = model.process_latent_out(previews[0].cpu()) if leaves_noise else samples
        return Sampled({**self._latent, "samples": samples}, denoised, seconds)

    def frames(self, sampled: Sampled) -> Tensor:
        video = sampled.denoised.unbind()[0] if sampled.denoised.is_nested else sampled.denoised
        return self._vae.decode(video).flatten(0, -4)

    def finish(self) -> None:
        self._bar.update_absolute(_PARTS)


def _as_bytes(frames: Tensor) -> Tensor:
    return frames.float().clamp(0, 1).mul_(255).round_().to("cpu", torch.uint8)


def compare(inputs: SamplerInputs) -> Comparison:
    """Each side is timed after a warm-up."""
    sampler = _Sampler(inputs, videos=3.1)
    own = dataclasses.replace(sampler.accelerator, reports=[])
    sampler.sample(dataclasses.replace(own))  # this loads the model, and compiles the kernels
    fast = sampler.sample(own)
    sampler.sample(None, steps=1)
    plain = sampler.sample(None)
    plain_frames, fast_frames = sampler.frames(plain), sampler.frames(fast)
    sampler.finish()
    decibels = psnr(_as_bytes(plain_frames), _as_bytes(fast_frames))
    return Comparison(plain, fast, plain_frames, fast_frames, decibels, own.report)


def calibrate(inputs: SamplerInputs, target: float | str) -> Calibration:
    """On the noise's seed and the two after it."""
    calibrating.check_request(_SEEDS, target)
    sampler = _Sampler(inputs, videos=1.5 * calibrating.BUDGET)

    def make(number: int, config: Config, variant: Variant) -> tuple[Tensor, RequestReport | None]:
        own = Accelerator(config, variant, sampler.accelerator.lora_settings)
        sampled = sampler.sample(own, number)
        return _as_bytes(sampler.frames(sampled)), own.reports[-1]

    found = calibrating.search(make, _SEEDS, sampler.accelerator.config, target, lambda note: None)
    sampler.finish()
    return found


def examine(model: Any) -> doctor.Diagnosis:
    """Beside the dense attention that a MODEL would use, or else ComfyUI's own choice."""
    from comfy import model_management, utils
    from comfy.ldm.modules.attention import optimized_attention

    options, attentions = {}, []
    if model is not None:
        options = model.model_options.get("transformer_options", {})
        network = families.uncompiled(model.model.diffusion_model)
        if family := families.family_of(network):
            attentions = [*families.attentions_of(network, family).values()]
    preferred = (
        preferred_attention(attentions[0]) if attentions and OVERRIDE not in options else None
    )

    def attend(*inputs: Tensor) -> Tensor:
        by_head, heads = (x.transpose(1, 2) for x in inputs), inputs[0].shape[2]
        kernel = preferred or optimized_attention
        return kernel(*by_head, heads, skip_reshape=True, transformer_options=options)

    def advance() -> None:
        model_management.throw_exception_if_processing_interrupted()
        progress.update(1)

    device, progress = (
        model_management.get_torch_device(),
        utils.ProgressBar(len(doctor.candidates())),
    )
    model_management.free_memory(_DOCTOR_BYTES, device)
    return doctor.examine(
        device, {find_neighbours(options, attentions).dense_kernel: attend}, advance
    )

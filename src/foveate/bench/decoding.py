"""The decoding benchmark: VAEs of published shapes with random weights, run in several ways."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from foveate.bench.fitting import VAE_5B, random_model
from foveate.bench.timing import PeakMemory
from foveate.devices import best_device, synchronized_time
from foveate.integrations.decoding import WAN_VAE, fast_decoding

Decoder = Callable[[Tensor], Tensor]


class Job(NamedTuple):
    """A class of diffusers, how its config differs from the default, and a video's latents."""

    kind: str
    config: Mapping[str, object]
    latents: tuple[int, int, int, int]


JOBS = {
    "Wan 2.1, 81 frames of 480p": Job(WAN_VAE, {}, (16, 21, 60, 104)),
    "Wan 2.1, 81 frames of 720p": Job(WAN_VAE, {}, (16, 21, 90, 160)),
    "Wan 2.2 TI2V, 81 frames of 704p": Job(WAN_VAE, VAE_5B, (48, 21, 44, 80)),
    "LTX-2, 121 frames of 704p": Job("AutoencoderKLLTX2Video", {}, (128, 16, 22, 40)),
    "MiniMax-H3, 39 frames of 640×640": Job("AutoencoderKLMiniMaxH3", {}, (24, 12, 40, 40)),
}


class Row(NamedTuple):
    """`error` is relative to the first row's video, and `peak_gib` leaves out the weights."""

    name: str
    seconds: float
    error: float
    peak_gib: float | None


def _cast(vae: Any, dtype: torch.dtype, channels_last: bool = False) -> Decoder:
    """Cast a VAE as `from_pretrained` does, which leaves some of its modules in float32."""
    vae, exact = copy.deepcopy(vae), set(vae._keep_in_fp32_modules or ())
    for name, weight in vae.named_parameters():
        weight.data = weight.data.to(torch.float32 if exact & {*name.split(".")} else dtype)
        if channels_last and weight.ndim == 5:
            weight.data = weight.data.contiguous(memory_format=torch.channels_last_3d)
    return lambda latents: vae.decode(latents.to(dtype)).sample


def _with_foveate(vae: Any, latents: Tensor) -> Tensor:
    with fast_decoding(vae):
        return vae.decode(latents).sample


def _decoders(job: Job) -> Iterator[tuple[str, Decoder]]:
    kind = getattr(diffusers, job.kind)
    vae = random_model(lambda: kind(**job.config), torch.float32).to(best_device())
    yield "diffusers, float32", lambda latents: vae.decode(latents).sample
    if job.kind == WAN_VAE:
        yield "diffusers, float16", _cast(vae, torch.float16)
        yield "Foveate", functools.partial(_with_foveate, vae)
    else:
        yield "diffusers, bfloat16", _cast(vae, torch.bfloat16)
        yield "the same with channels last", _cast(vae, torch.bfloat16, channels_last=True)


@torch.no_grad()
def measure(job: Job) -> list[Row]:
    """Each decoder is warmed up on the first frames, and then timed once."""
    device, rows, reference = best_device(), [], None
    latents = torch.randn(1, *job.latents, generator=torch.Generator().manual_seed(0)).to(device)
    for name, decode in _decoders(job):
        decode(latents[:, :, : 3 if job.kind == WAN_VAE else None])
        with PeakMemory(device) as memory:
            start = synchronized_time()
            video = decode(latents)
            seconds = synchronized_time() - start
        reference = video if reference is None else reference
        error = float((video.float() - reference).norm() / reference.norm())
        rows.append(Row(name, seconds, error, memory.gib))
    return rows

"""Distillation's data from prompts: the latents that the dense model meets as it samples them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from foveate.data import parts, runs
from foveate.data.cache import Cache, Item, load
from foveate.data.clips import Bucket, shared_out
from foveate.data.encoders import Encoder
from foveate.generate.loading import load_sampler
from foveate.generate.requests import Request, request_for
from foveate.generate.samplers import Sampler
from foveate.pipelines.spec import SLOTS, Tensors
from foveate.train.settings import Job

_MOST_STEPS = 8  # that are kept of one video, since neighbouring steps teach much the same


def requests_for(prompts: Sequence[str], job: Job, encoder: Encoder) -> list[Request]:
    """Each prompt's videos in turn, at the job's schedule or else the model's own."""
    settings, recipe = job.settings, runs.find_model(job.settings.model).recipe
    if encoder.spec.NEEDS_IMAGE:
        raise ValueError("this model needs an image beside a prompt; distil it on clips alone")
    given = settings.sampling.model_dump(exclude={"videos", "scheduler", "shift"})
    texts = (prompt for prompt in prompts for _ in range(settings.sampling.videos))
    # Far from the seeds that people compare with.
    seeded = enumerate(texts, 2**32 * (1 + settings.seed % 2**30))
    return [request_for(encoder, recipe, **given, prompt=text, seed=seed) for seed, text in seeded]


def sampled_items(
    requests: list[Request], job: Job, encoder: Encoder, cache: Cache, texts: Mapping[str, Path]
) -> list[Item]:
    """An item for each request. The model loads only if the cache lacks one."""
    settings, sampling = job.settings, job.settings.sampling
    lora = runs.find_model(settings.model).lora
    weights = runs.identity_of(*job.start()) or job.base, lora and parts.identity([lora])
    facts = encoder.fingerprint, weights, settings.transformer, sampling.scheduler, sampling.shift

    @functools.cache
    def sampler() -> Sampler:
        found = load_sampler(settings.model, scheduler=sampling.scheduler, shift=sampling.shift)
        found.embed = lambda caption: load(texts[caption])
        return found

    def item(request: Request) -> Item:
        slot = SLOTS[settings.transformer - 1]
        path = cache.entry((*facts, request), lambda: _steps(sampler(), request, slot))
        bucket = Bucket(request.frames, request.height, request.width)
        return Item(bucket, path, texts[request.prompt], sampled=True)

    return shared_out("Sampling with dense attention", requests, item)


def _steps(sampler: Sampler, request: Request, slot: str) -> Tensors:
    """Some steps' latents `[steps, channels, t, h, w]` and timesteps, of one transformer."""
    seen: dict[float, torch.Tensor] = {}

    def note(_: object, __: object, given: dict[str, Any]) -> None:
        latents = given["hidden_states"][0]
        latents = latents.transpose(0, 1) if sampler.encoder.spec.MODEL.grid == "btchw" else latents
        seen[float(given["timestep"].max())] = latents.to("cpu", torch.half)

    with getattr(sampler.pipeline, slot).register_forward_pre_hook(note, with_kwargs=True):
        sampler.denoise(request, None)
    if not seen:
        raise ValueError(f"at {request.steps} steps the {slot} never runs; sample more steps")
    every = -(-len(seen) // _MOST_STEPS)
    kept = list(seen)[request.seed % every :: every]
    return {
        "value": torch.stack([seen[timestep] for timestep in kept]),
        "timestep": torch.tensor(kept),
        "guidance": torch.full((len(kept),), request.guidance),
    }

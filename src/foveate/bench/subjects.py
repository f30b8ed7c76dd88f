"""What the video benchmark runs: a pipeline, its requests, and a way to decode its videos."""

import copy
import dataclasses
import functools
import pkgutil
import runpy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

Denoise = Callable[[int | None], Tensor]
"""Makes one request's latents, in its own count of steps or in another."""


class Case(NamedTuple):
    """One request. Those of one `size` share their compiled code."""

    denoise: Denoise
    decode: Callable[[Tensor], Tensor]
    size: object


class Subject(NamedTuple):
    pipeline: DiffusionPipeline
    cases: dict[str, Case]


def load_subject(name: str, prompts: Sequence[str], video: Mapping[str, Any]) -> Subject:
    """`name` is a run, a folder or a hub id, or a function as `file.py:name` or `module:name`."""
    source, _, function = name.rpartition(":")
    if not (source and function.isidentifier()) or Path(name).exists():
        return _from_model(name, prompts, video)
    if prompts or set(video) - {"steps"}:
        raise ValueError(f"{name} gives its own requests; only --steps can change them")
    if not source.endswith(".py"):
        module = vars(pkgutil.resolve_name(f"{source}:"))
    elif Path(source).is_file():
        module = runpy.run_path(source)
    else:
        raise FileNotFoundError(f"{source} does not exist")
    if not callable(module.get(function)):
        raise ValueError(f"{source} has no function {function}")
    found = module[function]()
    if not (isinstance(found, tuple) and len(found) == 3 and isinstance(found[1], Mapping)):
        raise ValueError(f"{name} must return a pipeline, its requests by name, and a decoder")
    pipeline, requests, decode = found

    def denoise(request: Mapping[str, object], steps: int | None) -> Tensor:
        steps = steps or video.get("steps")
        changes = {"generator": copy.deepcopy(request["generator"]), "output_type": "latent"}
        changes |= {"num_inference_steps": steps} if steps else {}
        return pipeline(**{**request, **changes})[0][0]

    cases = {}
    for label, request in requests.items():
        if not isinstance(request.get("generator"), torch.Generator):
            raise ValueError(f"the request {label} needs a generator, so that its video repeats")
        size = [request.get(key) for key in ("num_frames", "height", "width")]
        cases[str(label)] = Case(functools.partial(denoise, request), decode, size)
    return Subject(pipeline, cases)


def _from_model(name: str, prompts: Sequence[str], video: Mapping[str, Any]) -> Subject:
    from foveate.generate.samplers import Request, load_sampler

    sampler = load_sampler(name, image="image" in video)
    if not (prompts := prompts or sampler.prompts[:4]):
        raise ValueError("give --prompt or --prompts")

    def denoise(request: Request, steps: int | None) -> Tensor:
        return sampler.denoise(dataclasses.replace(request, steps=steps or request.steps), None)

    cases = {}
    for seed, prompt in enumerate(prompts):
        request = sampler.request(prompt=prompt, seed=seed, **video)
        decode = functools.partial(sampler.decode, request=request)
        cases[f"{seed}: {prompt}"] = Case(functools.partial(denoise, request), decode, None)
    return Subject(sampler.pipeline, cases)

"""What is compared, calibrated and benchmarked: a pipeline, and requests that it can repeat."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveate import ranks
from foveate.integrations.apply import attach
from foveate.integrations.decoding import all_ranks, fast_decoding, vae_to_speed_up
from foveate.integrations.spec import ModelSpec
from foveate.ops.attention import check_flag
from foveate.policy.config import Config
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.runtime.model import Variant

if TYPE_CHECKING:
    from foveate.generate.requests import Request
    from foveate.generate.samplers import Sampler

Decode = Callable[[Tensor], Tensor]
"""From one video's latents to uint8 `[frames, height, width, 3]`."""

_ABOUT = {"num_frames": "frames", "num_inference_steps": "steps", "guidance_scale": "guidance"}
_ABOUT |= {name: name for name in ("prompt", "negative_prompt", "height", "width")}


class Case(NamedTuple):
    """One request.

    Attributes:
        about: its `prompt`, `seed`, `steps` and size, as far as they are known.
        denoise: runs it, in its own count of steps or in another.
        decode: turns what that gave into the video.
        run_alone: runs it so that a hook can see the transformer's calls. It needs no other rank,
            and decodes only if the pipeline insists on that.
        prepare: does beforehand what is to be no part of its time.
        decodes_on_all_ranks: the ranks share the work of `decode`, so each must call it.
    """

    about: dict[str, Any]
    denoise: Callable[[int | None], Tensor]
    decode: Decode
    run_alone: Callable[[], object]
    prepare: Callable[[], object] = lambda: None
    decodes_on_all_ranks: bool = False

    def video(self, steps: int | None = None) -> Tensor:
        return self.finish(self.denoise(steps))

    def finish(self, denoised: Tensor) -> Tensor:
        """The video on the CPU. Of several ranks, only the first is sure to have it."""
        if self.decodes_on_all_ranks:
            return self.decode(denoised).cpu()
        videos = []
        ranks.first(lambda: videos.append(self.decode(denoised).cpu()))
        return videos[0] if videos else torch.empty(0)


class Subject(NamedTuple):
    """`accelerated` applies Foveate to the `pipeline`, by default with the settings `config`.

    A distilled model has a way to load its `original`, with the same cases.
    """

    pipeline: Any
    cases: list[Case]
    accelerated: Callable[[Config, Variant], Handle]
    config: Config
    fps: float
    original: Callable[[], "Subject"] | None = None


def of_sampler(
    sampler: "Sampler", requests: Sequence["Request"], title: str | None = None
) -> Subject:
    """With a `title`, each denoising shows its progress."""

    def case(request: "Request") -> Case:
        def denoise(steps: int | None) -> Tensor:
            return sampler.denoise(
                dataclasses.replace(request, steps=steps or request.steps), title
            )

        together = sampler.encoder.decodes_fast
        decode = functools.partial(sampler.decode, request=request, on_all_ranks=together)
        return Case(
            dataclasses.asdict(request),
            denoise,
            decode,
            functools.partial(denoise, None),
            functools.partial(sampler.prepare, request),
            together,
        )

    cases = [*map(case, requests)]
    return Subject(sampler.pipeline, cases, sampler.accelerated, sampler.attention, sampler.fps)


def of_pipeline(
    pipeline: Any,
    requests: Sequence[Mapping[str, Any] | str],
    decode: Decode | None = None,
    config: Config | str | os.PathLike[str] | None = None,
    spec: ModelSpec | None = None,
    fps: float = 16,
    fast_decode: bool = False,
    first_seed: int = 0,
) -> Subject:
    """The arguments are those of `foveate.compare`. Seeds count up from `first_seed`."""
    if isinstance(requests, (str, Mapping)) or not (requests := list(requests)):
        raise ValueError("requests must be a list of prompts, or of the pipeline's arguments")
    folders = [Path(config)] if isinstance(config, (str, os.PathLike)) else []
    settings = stored.read_config(folders[0]) if folders else config or Config()
    if not isinstance(settings, Config):
        raise TypeError(f"config must be a foveate.Config or a folder, not {type(config).__name__}")

    def accelerated(config: Config, variant: Variant) -> Handle:
        return attach(pipeline, config, None, *folders, variant=variant, spec=spec)

    check_flag("fast_decode", fast_decode)
    vae = vae_to_speed_up(pipeline) if fast_decode else None
    seeded = enumerate(requests, first_seed)
    cases = [_case(pipeline, each, seed, decode, vae) for seed, each in seeded]
    return Subject(pipeline, cases, accelerated, settings, fps)


def _case(
    pipeline: Any,
    given: Mapping[str, Any] | str,
    seed: int,
    decode: Decode | None,
    fast_vae: object,
) -> Case:
    """Any `fast_vae` decodes inside the pipeline, on all ranks."""
    if not isinstance(given, (str, Mapping)):
        raise TypeError(f"a request must be a prompt or a dict, not {type(given).__name__}")
    request = {"prompt": given} if isinstance(given, str) else dict(given)
    generator = request.pop("generator", None) or torch.Generator().manual_seed(seed)
    if not isinstance(generator, torch.Generator) or not isinstance(
        request.get("prompt") or "", str
    ):
        raise ValueError("a request must make one video, with one prompt and one generator")
    generator = copy.deepcopy(generator)  # its owner may go on using it
    modular = hasattr(pipeline, "blocks")
    leaves_decoding = ranks.rank() and not modular and fast_vae is None
    request["output_type"] = "latent" if decode or leaves_decoding else "np"

    def denoise(steps: int | None) -> Tensor:
        call = {**request, "generator": copy.deepcopy(generator)}
        call |= {"num_inference_steps": steps} if steps else {}
        with nullcontext() if fast_vae is None else fast_decoding(fast_vae, all_ranks()):
            if modular:
                return pipeline(**call, output="latents" if decode else "videos")[0]
            return pipeline(**call)[0][0]

    def run_alone() -> None:
        # Some modular pipelines, such as MiniMax-H3's, refuse to return latents.
        output_type = "np" if modular else "latent"
        pipeline(**request | {"generator": copy.deepcopy(generator), "output_type": output_type})

    about = {name: request.get(key) for key, name in _ABOUT.items()}
    about |= {"prompt": about["prompt"] or f"request {seed + 1}", "seed": generator.initial_seed()}
    return Case(about, denoise, decode or _as_bytes, run_alone)


def _as_bytes(frames: Tensor) -> Tensor:
    """A video in uint8, from a pipeline's array of values in [0, 1]."""
    return torch.from_numpy(np.asarray(frames)).mul(255).round().to(torch.uint8)

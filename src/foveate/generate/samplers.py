"""Making videos with a Foveate run, or with a diffusers pipeline from a folder or the hub."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveate import ranks
from foveate.data import runs
from foveate.data.encoders import Encoder
from foveate.data.pictures import fitted, read_picture
from foveate.devices import best_device
from foveate.integrations.apply import attach
from foveate.ops.dense import fastest_dense
from foveate.pipelines.spec import Sampling, Tensors
from foveate.policy.config import Config, is_dense
from foveate.progress import bar
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.runtime.runner import Variant


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str = ""
    negative_prompt: str = ""
    image: str | None = None
    frames: int
    height: int
    width: int
    steps: int
    guidance: float
    guidance_2: float | None = None
    seed: int = 0


def _host_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _read_image(request: Request) -> Image.Image | None:
    """Upright, and cropped to the video's shape."""
    if request.image is None:
        return None
    try:
        return fitted(read_picture(Path(request.image)), request.height, request.width)
    except ValueError as error:
        raise ValueError(f"the image {request.image} cannot be read: {error}") from None


class Sampler:
    """Transformers in their pipeline, with the request and the attention settings that suit them.

    Attributes:
        pipeline: it denoises only. `embed` comes before it, and the encoder decodes after it.
        saved: the folders with attention settings and predictors. The last one's settings count.
    """

    def __init__(
        self, transformers: Mapping[str, Any], encoder: Encoder, recipe: runs.Recipe | None
    ) -> None:
        self.device, self.encoder, spec = best_device(), encoder, encoder.spec
        self.pipeline = spec.denoiser(transformers, spec.dtype(self.device))
        self.pipeline.set_progress_bar_config(disable=True)
        self.embed: Callable[[str], Tensors] = functools.lru_cache(4)(encoder.embed)
        self.saved: list[Path] = []
        usual = spec.usual()._replace(steps=40, guidance=2.0) if spec.name is None else spec.usual()
        frames, height, width = usual.video if recipe is None else recipe.video
        self.defaults = Request(
            frames=frames,
            height=height,
            width=width,
            steps=usual.steps,
            guidance=usual.guidance,
            guidance_2=usual.guidance_2,
        )
        self.fps = (recipe and recipe.settings.data.fps) or usual.fps
        self.prompts = recipe.prompts if recipe else ()

    @property
    def attention(self) -> Config:
        return stored.read_config(self.saved[-1]) if self.saved else Config()

    def accelerated(self, attention: Config, variant: Variant | None = None) -> Handle:
        """Apply `attention`, with the model's predictors if it asks for them, over all ranks."""
        needed = attention.selector == "learned" and not is_dense(attention)
        if needed and self.attention.selector != "learned":
            raise ValueError(
                "this model has no predictors; `foveate train --tune predictors` fits them"
            )
        return attach(self.pipeline, attention, ranks.everyone(), *self.saved, variant=variant)

    def request(self, **given: Any) -> Request:
        """The defaults, with whatever is given and not None. Sizes are checked."""
        given = {name: value for name, value in given.items() if value is not None}
        if "guidance" in given:
            given.setdefault("guidance_2", None)  # which follows the first
        request, spec = dataclasses.replace(self.defaults, **given), self.encoder.spec
        if request.guidance_2 is not None and spec.boundary is None:
            raise ValueError("--guidance-2 is for Wan 2.2's second transformer; this model has one")
        for name in ("frames", "height", "width", "steps"):
            if getattr(request, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(request, name)}")
        if not (math.isfinite(request.guidance) and request.guidance >= 1):
            raise ValueError(f"guidance must be 1 (off) or more, not {request.guidance}")
        self.encoder.latents.check(request.frames, request.height, request.width)
        if (size := 12 * request.frames * request.height * request.width) > _host_bytes():
            raise MemoryError(
                f"the video alone would take {size / 2**30:,.0f} GiB, more than this machine has; "
                "try fewer frames or a smaller size"
            )
        if request.negative_prompt and not spec.TAKES_NEGATIVE:
            raise ValueError("this model's guidance is built in, so it takes no negative prompt")
        if _read_image(request) is None and spec.NEEDS_IMAGE:
            raise ValueError("this model makes a video from an image; give --image")
        return request

    def prepare(self, request: Request) -> None:
        """Encode its prompts, which are kept, and move the text encoder off the card."""
        for caption in (request.prompt, request.negative_prompt):
            self.embed(caption)
        self.encoder.rest()

    def denoise(self, request: Request, title: str | None = "Generating") -> Tensor:
        self.prepare(request)
        size, dtype = (
            (request.frames, request.height, request.width),
            self.encoder.spec.dtype(self.device),
        )
        text, negative = (
            {name: x[None].to(self.device, dtype) for name, x in self.embed(caption).items()}
            for caption in (request.prompt, request.negative_prompt)
        )
        second = {} if request.guidance_2 is None else {"guidance_scale_2": request.guidance_2}
        generator, shape = torch.Generator().manual_seed(request.seed), self.encoder.latents.shape
        with bar(title, request.steps) as advance, fastest_dense():

            def count_step(*_: object) -> dict[str, Tensor]:
                advance()
                return {}

            latents = self.encoder.spec.denoise(
                self.pipeline,
                Sampling(text, negative, size, shape(*size), generator, _read_image(request)),
                generator=generator,
                num_inference_steps=request.steps,
                guidance_scale=request.guidance,
                callback_on_step_end=count_step,
                output_type="latent",
                **second,
            )
        if not latents.isfinite().all():
            raise FloatingPointError("the model gave values that are not finite")
        return latents

    def decode(self, latents: Tensor, request: Request) -> Tensor:
        """The video, as uint8 `[frames, height, width, 3]` on the CPU."""
        # CogVideoX's VAE repeats the first frame of some lengths.
        return self.encoder.decode(latents)[-request.frames :].cpu()

    def __call__(self, request: Request, title: str = "Generating") -> Tensor:
        return self.decode(self.denoise(request, title), request)

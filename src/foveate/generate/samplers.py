"""Making videos with a Foveate run, or with a diffusers pipeline from a folder or the hub."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveate import ranks
from foveate.data import parts, runs
from foveate.data.encoders import Encoder
from foveate.data.pictures import fitted, read_picture
from foveate.devices import best_device, compute_dtype
from foveate.integrations.apply import attach
from foveate.ops.dense import fastest_dense
from foveate.pipelines import weights
from foveate.pipelines.spec import SLOTS, Sampling, Tensors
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
        self.pipeline = spec.denoiser(transformers, compute_dtype(self.device))
        self.pipeline.set_progress_bar_config(disable=True)
        self.embed: Callable[[str], Tensors] = functools.lru_cache(4)(encoder.embed)
        self.saved: list[Path] = []
        size = spec.usual_video() if recipe is None else recipe.video
        steps, guidance = (40, 2.0) if spec.name is None else spec.SAMPLING
        self.defaults = Request(
            frames=size[0], height=size[1], width=size[2], steps=steps, guidance=guidance
        )
        self.fps = (recipe and recipe.settings.data.fps) or spec.FPS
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
        request, spec = dataclasses.replace(self.defaults, **given), self.encoder.spec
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

    def denoise(self, request: Request, title: str | None = "Generating") -> Tensor:
        size, dtype = (request.frames, request.height, request.width), compute_dtype(self.device)
        text, negative = (
            {name: x[None].to(self.device, dtype) for name, x in self.embed(caption).items()}
            for caption in (request.prompt, request.negative_prompt)
        )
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


def load_sampler(name: str, *loras: Path, image: bool = False) -> Sampler:
    """`name` is a run, a diffusers folder or a hub id. A LoRA is a run, a folder or a file."""
    model, device = runs.find_model(name), best_device()
    for lora in loras:
        if not lora.exists():
            raise FileNotFoundError(f"the LoRA {lora} does not exist")
        parts.check(lora if lora.is_dir() else lora.parent)
    runs.verify(model)
    encoder = runs.encoder_of(model.pipeline, Path(model.name), image)
    transformers = {
        SLOTS[n]: weights.load_transformer(encoder.spec, *model.place(n + 1), compute_dtype(device))
        for n in range(1 if encoder.spec.boundary is None else 2)
    }
    sampler = Sampler(transformers, encoder, model.recipe)
    folders: Sequence[Path] = [Path(model.name)]
    for number, path in enumerate(filter(None, (model.lora, *loras))):
        folders = [*folders, folder := path if path.is_dir() else path.parent]
        trained = runs.Recipe.load(folder).settings if (folder / runs.RECIPE).is_file() else None
        weights.load_lora(
            sampler.pipeline, path, f"lora{number}", trained.transformer if trained else 1
        )
    sampler.pipeline.to(device)
    sampler.saved = [folder for folder in folders if (folder / stored.NAME).is_file()]
    return sampler

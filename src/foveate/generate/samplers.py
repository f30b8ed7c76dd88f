"""Making videos with a Foveate run, or with a diffusers pipeline from a folder or the hub."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveate import ranks, runs
from foveate.data.encoders import Encoder
from foveate.devices import best_device, compute_dtype
from foveate.models import stored, wan_parts
from foveate.models.handle import Handle, apply
from foveate.ops.dense import fastest_dense
from foveate.progress import bar
from foveate.sparsity.config import Config, is_dense


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str = ""
    negative_prompt: str = ""
    frames: int
    height: int
    width: int
    steps: int
    guidance: float
    seed: int = 0


class Sampler:
    """A transformer in its pipeline, with the request and the attention settings that suit it.

    Attributes:
        pipeline: it denoises only. `embed` comes before it, and the encoder decodes after it.
        saved: the folder with the model's attention settings and predictors, if it has any.
    """

    def __init__(
        self, transformer: Any, source: str | None, encoder: Encoder, recipe: runs.Recipe | None
    ) -> None:
        self.device, self.encoder = best_device(), encoder
        self.pipeline = wan_parts.denoiser(transformer, source, compute_dtype(self.device))
        self.pipeline.set_progress_bar_config(disable=True)
        self.embed: Callable[[str], Tensor] = encoder.embed
        self.saved: Path | None = None
        size = wan_parts.VIDEO if recipe is None else recipe.video
        steps, guidance = (40, 2.0) if source is None else wan_parts.SAMPLING
        self.defaults = Request(
            frames=size[0], height=size[1], width=size[2], steps=steps, guidance=guidance
        )
        self.fps = (recipe and recipe.settings.data.fps) or wan_parts.FPS
        self.prompts = recipe.prompts if recipe else ()

    @property
    def attention(self) -> Config:
        return Config() if self.saved is None else stored.read_config(self.saved)

    def accelerated(self, attention: Config) -> Handle:
        """Apply `attention`, with the model's predictors if it asks for them, over all ranks."""
        needed = attention.selector == "learned" and not is_dense(attention)
        if needed and self.attention.selector != "learned":
            raise ValueError(
                "this model has no predictors; `foveate train --tune predictors` fits them"
            )
        return apply(
            self.pipeline, self.saved, group=ranks.everyone(), **dataclasses.asdict(attention)
        )

    def request(self, **given: Any) -> Request:
        """The defaults, with whatever is given and not None. Sizes are checked."""
        given = {name: value for name, value in given.items() if value is not None}
        request = dataclasses.replace(self.defaults, **given)
        for name in ("frames", "height", "width", "steps"):
            if getattr(request, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(request, name)}")
        if not (math.isfinite(request.guidance) and request.guidance >= 1):
            raise ValueError(f"guidance must be 1 (off) or more, not {request.guidance}")
        self.encoder.latents.check(request.frames, request.height, request.width)
        return request

    def denoise(self, request: Request, title: str = "Generating") -> Tensor:
        shape = self.encoder.latents.shape(request.frames, request.height, request.width)
        generator = torch.Generator().manual_seed(request.seed)
        with bar(title, request.steps) as advance, fastest_dense():

            def count_step(*_: object) -> dict[str, Tensor]:
                advance()
                return {}

            (latents,) = self.pipeline(
                latents=torch.randn(1, *shape, generator=generator),
                prompt_embeds=self.embed(request.prompt)[None].to(self.device),
                negative_prompt_embeds=self.embed(request.negative_prompt)[None].to(self.device),
                num_inference_steps=request.steps,
                guidance_scale=request.guidance,
                callback_on_step_end=count_step,
                output_type="latent",
            ).frames
        if not latents.isfinite().all():
            raise FloatingPointError("the model gave values that are not finite")
        return latents

    def __call__(self, request: Request, title: str = "Generating") -> Tensor:
        """The video, as uint8 `[frames, height, width, 3]` on the CPU."""
        return self.encoder.decode(self.denoise(request, title)).cpu()


def load_sampler(name: str, lora: Path | None = None) -> Sampler:
    """`name` is a run, a diffusers folder or a hub id. `lora` is a run, a folder or a file."""
    model, device = runs.find_model(name), best_device()
    if lora is not None and not lora.exists():
        raise FileNotFoundError(f"the LoRA {lora} does not exist")
    encoder = runs.encoder_of(model.pipeline, Path(model.name))
    transformer = wan_parts.load_transformer(model.weights, compute_dtype(device))
    sampler = Sampler(transformer, model.pipeline, encoder, model.recipe)
    folders = [Path(model.name)]
    for number, path in enumerate(filter(None, (model.lora, lora))):
        wan_parts.load_lora(sampler.pipeline, path, f"lora{number}")
        folders.append(path if path.is_dir() else path.parent)
    sampler.pipeline.to(device)
    sampler.saved = next((f for f in reversed(folders) if (f / stored.NAME).is_file()), None)
    return sampler

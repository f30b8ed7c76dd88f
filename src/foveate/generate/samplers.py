"""Making videos with a Foveate run, or with a diffusers pipeline from a folder or the hub."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveate import ranks
from foveate.data import runs
from foveate.data.encoders import Encoder
from foveate.devices import best_device
from foveate.generate.requests import Request, request_for
from foveate.integrations.apply import attach
from foveate.ops.dense import fastest_dense
from foveate.pipelines.schedulers import rescheduled
from foveate.pipelines.spec import Sampling, Tensors
from foveate.policy.config import Config, is_dense
from foveate.progress import bar
from foveate.runtime import stored
from foveate.runtime.handle import Handle
from foveate.runtime.model import Variant


def saved_config(folders: Sequence[Path]) -> Config:
    """The attention settings of the last of these folders, or else the defaults."""
    return stored.read_config(folders[-1]) if folders else Config()


def accelerated(
    pipeline: Any, folders: Sequence[Path], attention: Config, variant: Variant | None = None
) -> Handle:
    """Apply `attention` over all ranks, with the predictors in `folders` if it asks for them."""
    needed = attention.selector == "learned" and not is_dense(attention)
    if needed and saved_config(folders).selector != "learned":
        raise ValueError(
            "this model has no predictors; `foveate train --tune predictors` fits them"
        )
    return attach(pipeline, attention, ranks.everyone(), *folders, variant=variant)


class Sampler:
    """Transformers in their pipeline, with the request and the attention settings that suit them.

    Attributes:
        pipeline: it denoises only. `embed` comes before it, and the encoder decodes after it.
        saved: the folders with attention settings and predictors.
    """

    def __init__(
        self, transformers: Mapping[str, Any], encoder: Encoder, recipe: runs.Recipe | None
    ) -> None:
        self.device, self.encoder, spec = best_device(), encoder, encoder.spec
        self.pipeline = spec.denoiser(transformers, spec.dtype(self.device))
        self.pipeline.set_progress_bar_config(disable=True)
        if recipe and ((own := recipe.settings.sampling).scheduler or own.shift):
            self.pipeline.scheduler = rescheduled(self.pipeline.scheduler, own.scheduler, own.shift)
        self.embed: Callable[[str], Tensors] = functools.lru_cache(4)(encoder.embed)
        self.saved: list[Path] = []
        self.recipe, self.fps = recipe, (recipe and recipe.settings.data.fps) or spec.usual().fps
        self.prompts = recipe.prompts if recipe else ()

    @property
    def attention(self) -> Config:
        return saved_config(self.saved)

    def accelerated(self, attention: Config, variant: Variant | None = None) -> Handle:
        return accelerated(self.pipeline, self.saved, attention, variant)

    def request(self, **given: Any) -> Request:
        return request_for(self.encoder, self.recipe, **given)

    def prepare(self, request: Request) -> None:
        """Encode its prompts, which are kept, and move the encoders off the GPU."""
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
                Sampling(text, negative, size, shape(*size), generator, request.pictures()),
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

    def decode(self, latents: Tensor, request: Request, on_all_ranks: bool = False) -> Tensor:
        """The video, as uint8 `[frames, height, width, 3]` on the CPU."""
        decode = self.encoder.decode_on_all_ranks if on_all_ranks else self.encoder.decode
        # CogVideoX's VAE repeats the first frame of some lengths.
        return decode(latents)[-request.frames :].cpu()

    def __call__(self, request: Request, title: str = "Generating") -> Tensor:
        return self.decode(self.denoise(request, title), request)

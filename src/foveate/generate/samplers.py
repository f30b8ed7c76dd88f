"""Models that make videos: a Foveate run, or a diffusers pipeline from a folder or the hub."""

import dataclasses
import math
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline
from torch import Tensor

from foveate import runs
from foveate.data.codec import CHANNELS, PATCH, Codec
from foveate.data.text import encode_text
from foveate.devices import best_device, compute_dtype
from foveate.models import wan
from foveate.ops.dense import fastest_dense
from foveate.progress import bar
from foveate.sparsity.config import Config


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


class Sampler(ABC):
    """A pipeline, with the request and the attention settings that suit it."""

    pipeline: Any
    defaults: Request
    fps: int
    attention = Config()
    prompts: tuple[str, ...] = ()

    def __init__(self) -> None:
        self.device = best_device()

    def request(self, **given: Any) -> Request:
        """The defaults, with whatever is given and not None. Sizes are checked."""
        given = {name: value for name, value in given.items() if value is not None}
        request = dataclasses.replace(self.defaults, **given)
        for name in ("frames", "height", "width", "steps"):
            if getattr(request, name) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(request, name)}")
        if not (math.isfinite(request.guidance) and request.guidance >= 1):
            raise ValueError(f"guidance must be 1 (off) or more, not {request.guidance}")
        config, (in_time, in_space) = self.pipeline.transformer.config, self.compression()
        if (request.frames - 1) % in_time:
            raise ValueError(f"frames must be {in_time}n + 1, not {request.frames}")
        most = config.rope_max_seq_len
        for name, side in (("height", request.height), ("width", request.width)):
            unit = in_space * config.patch_size[1]
            if side % unit or side > unit * most:
                raise ValueError(
                    f"{name} must be a multiple of {unit} up to {unit * most}, not {side}"
                )
        if request.frames > in_time * (most - 1) + 1:
            raise ValueError(f"frames must be at most {in_time * (most - 1) + 1}")
        return request

    def __call__(self, request: Request, title: str = "Generating") -> Tensor:
        """The video, as uint8 `[frames, height, width, 3]` on the CPU."""
        self.pipeline.set_progress_bar_config(disable=True)
        with bar(title, request.steps) as advance, fastest_dense():

            def count_step(*_: object) -> dict[str, Tensor]:
                advance()
                return {}

            return self._sample(
                request,
                generator=torch.Generator().manual_seed(request.seed),
                num_inference_steps=request.steps,
                guidance_scale=request.guidance,
                callback_on_step_end=count_step,
            ).cpu()

    @abstractmethod
    def compression(self) -> tuple[int, int]:
        """Frames and pixels that one latent position spans."""

    @abstractmethod
    def _sample(self, request: Request, **options: Any) -> Tensor: ...


def _finite(video: Tensor) -> Tensor:
    if not video.isfinite().all():
        raise FloatingPointError("the model gave values that are not finite")
    return video


class RunSampler(Sampler):
    def __init__(self, run: Path) -> None:
        super().__init__()
        recipe = runs.Recipe.load(run)
        if not (run / runs.TRANSFORMER).is_dir():
            raise FileNotFoundError(f"{run} has not finished training; repeat its train command")
        self.codec = Codec.load(run / runs.CODEC)
        transformer = wan.TRANSFORMER.from_pretrained(
            run / runs.TRANSFORMER, dtype=compute_dtype(self.device), use_safetensors=True
        )
        scheduler = FlowMatchEulerDiscreteScheduler(shift=5.0)
        self.pipeline = WanPipeline(None, None, None, scheduler, transformer).to(self.device)
        size = recipe.schedule
        self.defaults = Request(
            frames=size.frames, height=size.height, width=size.width, steps=40, guidance=2.0
        )
        self.fps, self.prompts = size.fps, tuple(recipe.prompts)
        # A model that was trained sparse depends on how. One that was trained dense does not.
        if recipe.attention.dispatch != "dense" and recipe.attention.keep != 1:
            self.attention = recipe.attention

    def compression(self) -> tuple[int, int]:
        return 1, PATCH

    def _sample(self, request: Request, **options: Any) -> Tensor:
        shape = (1, CHANNELS, request.frames, request.height // PATCH, request.width // PATCH)
        latents = self.pipeline(
            latents=torch.randn(shape, generator=options["generator"]),
            prompt_embeds=encode_text(request.prompt)[None].to(self.device),
            negative_prompt_embeds=encode_text(request.negative_prompt)[None].to(self.device),
            output_type="latent",
            **options,
        ).frames
        return self.codec.decode(_finite(latents[0]))


class PretrainedSampler(Sampler):
    def __init__(self, name: str) -> None:
        super().__init__()
        kind = WanPipeline.load_config(name).get("_class_name")
        if kind != WanPipeline.__name__:
            raise ValueError(
                f"{name} is a {kind}; the command line runs Foveate runs and WanPipeline"
            )
        # Wan's VAE loses detail in 16 bits.
        dtypes = {"default": compute_dtype(self.device), "vae": torch.float32}
        self.pipeline = WanPipeline.from_pretrained(name, dtype=dtypes, use_safetensors=True)
        self.pipeline.to(self.device)
        self.defaults = Request(frames=81, height=480, width=832, steps=50, guidance=5.0)
        self.fps = 16

    def compression(self) -> tuple[int, int]:
        return self.pipeline.vae_scale_factor_temporal, self.pipeline.vae_scale_factor_spatial

    def _sample(self, request: Request, **options: Any) -> Tensor:
        size = request.height, request.width, request.frames
        video = self.pipeline(
            request.prompt, request.negative_prompt, *size, output_type="pt", **options
        ).frames[0]
        return (_finite(video).permute(0, 2, 3, 1) * 255).round().to(torch.uint8)


def load_sampler(name: str) -> Sampler:
    """`name` is a run, a diffusers folder or a hub id."""
    path = Path(name)
    if (path / runs.RECIPE).is_file():
        return RunSampler(path)
    if path.exists() and not (path / "model_index.json").is_file():
        raise FileNotFoundError(f"{name} has neither a {runs.RECIPE} nor a model_index.json")
    hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.is_dir()
    if not path.exists() and not hub_id:
        raise FileNotFoundError(f"{name} does not exist, and is not a hub id")
    return PretrainedSampler(name)

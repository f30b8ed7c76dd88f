"""What all families share."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import diffusers
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from foveate.devices import compute_dtype
from foveate.integrations.models import KnownModel
from foveate.integrations.spec import TIMESTEPS
from foveate.pipelines.damage import naming_damage
from foveate.pipelines.memory import tile_when_full
from foveate.pipelines.schedulers import shift_of
from foveate.pipelines.sizes import largest_sides
from foveate.pipelines.sources import load_model

PATCH = 2
SLOTS = "transformer", "transformer_2"
_NO_PARTS = {"self", "scheduler", "boundary_ratio", "expand_timesteps"}  # or always loaded
Tensors = Mapping[str, Tensor]
"""A caption's or a clip's encoding: its `value`, and whatever else the family needs."""


class Example(NamedTuple):
    """A batch: clean latents `[batch, channels, t, h, w]`, and the noise to add at each `level`."""

    clean: Tensor
    noise: Tensor
    level: Tensor
    text: Tensor
    extra: Tensors = MappingProxyType({})

    def timestep(self) -> Tensor:
        return self.level * TIMESTEPS

    def noisy(self) -> Tensor:
        """The noisy latents, mixed as flow matching mixes them."""
        return torch.lerp(self.clean, self.noise, self.level.view(-1, 1, 1, 1, 1))


class Sampling(NamedTuple):
    """A request, as a pipeline needs it. `latents` is the shape of one video's."""

    text: Tensors
    negative: Tensors
    size: tuple[int, int, int]
    latents: tuple[int, int, int, int]
    generator: torch.Generator
    pictures: Mapping[str, Any]

    def noise(self) -> Tensor:
        return torch.randn(1, *self.latents, generator=self.generator)

    def prompts(self) -> dict[str, Tensor]:
        names = "prompt_embeds", "negative_prompt_embeds"
        return {n: x["value"] for n, x in zip(names, (self.text, self.negative), strict=True)}

    def sizes(self) -> dict[str, int]:
        return dict(zip(("num_frames", "height", "width"), self.size, strict=True))


class Usual(NamedTuple):
    """A model's default request. `video` has frames, height and width.

    `guidance_2` is for a second transformer.
    """

    video: tuple[int, int, int]
    fps: int
    steps: int
    guidance: float
    guidance_2: float | None = None


class PipelineSpec(ABC):
    """How one family of pipelines is encoded, sampled and trained.

    It is made for the pipeline `name`, whose `config` is its model_index.json.

    Attributes:
        PIPELINE: its class in diffusers, by name, since importing one loads its text encoders.
        SIZES, LENGTHS: training's buckets. Each size also comes at a half and a quarter.
        TEXT_PARTS: the components that encode a caption.
    """

    MODEL: ClassVar[KnownModel]
    PIPELINE: ClassVar[str]
    VAE: ClassVar[Any]
    SIZES: ClassVar[tuple[tuple[int, int], ...]] = (480, 832), (832, 480), (624, 624)
    LENGTHS: ClassVar[tuple[int, ...]] = 5, 17, 33, 49, 81
    TEXT_PARTS: ClassVar[tuple[str, ...]] = "text_encoder", "tokenizer"
    NEEDS_IMAGE: ClassVar[bool] = False
    TAKES_NEGATIVE: ClassVar[bool] = True

    def __init__(self, name: str | None, config: Mapping[str, Any]) -> None:
        self.name, self.config = name, config
        self.boundary: float | None = config.get("boundary_ratio")
        """The sigma below which a second transformer takes over."""

    @property
    def pipeline_class(self) -> Any:
        return getattr(diffusers, self.PIPELINE)

    @cached_property
    def vae_config(self) -> tuple[dict[str, Any], str | None]:
        """The VAE's configuration, and its commit on the hub."""
        return self.VAE.load_config(self.name, subfolder="vae", return_commit_hash=True)

    @cached_property
    def transformer_config(self) -> dict[str, Any]:
        return self.MODEL.model_class.load_config(self.name, subfolder=SLOTS[0])

    def check_pictures(self, names: Collection[str]) -> None:
        """Raise unless a request has just the pictures that the model can take."""
        if names:
            raise ValueError("this model makes videos from text alone, and takes no image")

    @abstractmethod
    def latent_space(self) -> tuple[int, int, int]:
        """Channels, and the compression in time and in space."""

    def largest_sides(self) -> tuple[int, int]:
        """The height and the width in pixels that its positions cover."""
        return largest_sides({}, self.latent_space()[2])

    def lora_targets(self) -> tuple[str, ...]:
        return "to_q", "to_k", "to_v", "to_out.0"

    @abstractmethod
    def usual(self) -> Usual:
        """The request that the model's authors recommend."""

    def dtype(self, device: torch.device) -> torch.dtype:
        """The precision that it is sampled in."""
        return compute_dtype(device)

    def load_vae(self) -> Any:
        # In 16 bits a VAE loses detail.
        return tile_when_full(load_model(self.VAE, str(self.name), "vae", torch.float32))

    def statistics(self, vae: Any, like: Tensor) -> Tensor:
        """The mean and the deviation by which latents are normalised."""
        return like.new_tensor([0, 1 / vae.config.scaling_factor])

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        """`[frames, height, width, 3]` in [-1, 1] to latents `[channels, t, h, w]`."""
        latents = vae.encode(pixels.permute(3, 0, 1, 2)[None]).latent_dist.mode()[0]
        mean, deviation = self.statistics(vae, latents)
        return (latents - mean) / deviation

    def decode(self, vae: Any, latents: Tensor) -> Tensor:
        mean, deviation = self.statistics(vae, latents := latents.float())
        return vae.decode((latents * deviation + mean)[None]).sample[0].permute(1, 2, 3, 0)

    def load_pipeline(self, wanted: tuple[str, ...], dtype: torch.dtype, **given: Any) -> Any:
        """The pipeline with only its scheduler, the `wanted` components and the `given` ones."""
        parts = inspect.signature(self.pipeline_class.__init__).parameters.keys() - _NO_PARTS
        given = dict.fromkeys(parts - set(wanted)) | given
        with naming_damage(str(self.name)):
            return self.pipeline_class.from_pretrained(
                self.name, **given, dtype=dtype, use_safetensors=True
            )

    def denoiser(self, transformers: Mapping[str, Any], dtype: torch.dtype) -> Any:
        """The pipeline around `transformers`, without the parts that encode and decode."""
        return self.load_pipeline((), dtype, **transformers)

    @abstractmethod
    def embed(self, pipeline: Any, caption: str) -> Tensors: ...

    def conditions(self, encoder: Any, video: Tensor) -> Tensors:
        """What training needs of a clip beside its latents."""
        return {}

    @abstractmethod
    def denoise(self, pipeline: Any, sampling: Sampling, **options: Any) -> Tensor:
        """Latents `[channels, t, h, w]`. `options` are the same for every pipeline."""

    def noise_defaults(self) -> dict[str, float]:
        """Training's distribution of sigmas, at the shift that the pipeline samples with."""
        kind = getattr(diffusers, self.config["scheduler"][1])
        scheduler = kind.from_pretrained(self.name, subfolder="scheduler")
        return {"shift": shift_of(scheduler), "spread": 1.0}

    def training_defaults(self) -> dict[str, Any]:
        unit = PATCH * self.latent_space()[2]
        sizes = [[side // n // unit * unit for side in s] for s in self.SIZES for n in (1, 2, 4)]
        most = self.largest_sides()
        sizes = [size for size in sizes if size[0] <= most[0] and size[1] <= most[1]] or [[*most]]
        data = {"sizes": sizes, "frames": self.LENGTHS, "fps": self.usual().fps}
        return {**self.noise_defaults(), "checkpointing": True, "data": data}

    def levels(self, normal: Tensor, shift: float, spread: float, transformer: int = 1) -> Tensor:
        """A logit-normal level `t`, shifted as in sampling to `shift t / (1 + (shift - 1) t)`.

        Each of two transformers gets that distribution's part on its own side of the boundary.
        """
        if self.boundary is not None:
            edge = (torch.tensor(self.boundary).double().logit() - math.log(shift)) / spread
            side, share = (-1, 1)[transformer - 1], torch.special.ndtr(normal.double())
            normal = side * torch.special.ndtri(share * torch.special.ndtr(side * edge)).to(normal)
        return (spread * normal + math.log(shift)).sigmoid()

    @abstractmethod
    def inputs(self, transformer: Any, example: Example) -> dict[str, Any]:
        """The arguments that its pipeline would give the transformer."""

    def predict(self, transformer: Any, example: Example) -> Tensor:
        return transformer(**self.inputs(transformer, example), return_dict=False)[0].float()

    def loss(self, transformer: Any, example: Example) -> Tensor:
        """Flow matching: from a mix of video and noise, predict noise minus video."""
        return mse_loss(self.predict(transformer, example), example.noise - example.clean)

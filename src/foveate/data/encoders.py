"""Between videos and captions, and the tensors that a transformer takes."""

import hashlib
from abc import ABC, abstractmethod
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.data import codec, text
from foveate.devices import best_device, compute_dtype
from foveate.distributed.transport import Transport
from foveate.integrations.decoding import WAN_VAE, all_ranks, fast_decoding
from foveate.pipelines import spec_for
from foveate.pipelines.memory import move_encoders
from foveate.pipelines.sizes import MOST_POSITIONS, check_sides
from foveate.pipelines.spec import PATCH, PipelineSpec, Tensors


class Latents(NamedTuple):
    """A latent position spans `in_time` frames, the first apart, and `in_space` pixels a side."""

    channels: int
    in_time: int
    in_space: int

    def shape(self, frames: int, height: int, width: int) -> tuple[int, int, int, int]:
        time = (frames - 1) // self.in_time + 1
        return self.channels, time, height // self.in_space, width // self.in_space

    def check(self, frames: int, height: int, width: int) -> None:
        if (frames - 1) % self.in_time:
            raise ValueError(f"frames must be {self.in_time}n + 1, not {frames}")
        if frames > (most := self.in_time * (MOST_POSITIONS - 1) + 1):
            raise ValueError(f"frames must be at most {most}")
        unit = self.in_space * PATCH
        for name, side in (("height", height), ("width", width)):
            if side % unit or side > unit * MOST_POSITIONS:
                raise ValueError(
                    f"{name} must be a multiple of {unit} up to {unit * MOST_POSITIONS}, not {side}"
                )


class Encoder(ABC):
    """Turns videos and captions into a transformer's inputs, and its latents into videos.

    Attributes:
        decodes_fast: it has Wan's VAE, and runs that in 16 bits.
    """

    latents: Latents
    spec: PipelineSpec
    decodes_fast = False

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest that changes whenever the encoder's results would."""

    @abstractmethod
    def encode(self, video: Tensor) -> Tensor:
        """uint8 `[frames, height, width, 3]` to latents `[channels, t, h, w]`."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...

    def decode_on_all_ranks(self, latents: Tensor) -> Tensor:
        """`decode`, for every rank to call. They share the work if it `decodes_fast`."""
        return self.decode(latents)

    @abstractmethod
    def embed(self, caption: str) -> Tensors:
        """The caption's encoding, whose `value` is `[tokens, width]`."""

    def check_size(self, frames: int, height: int, width: int) -> None:
        """Raise unless the model can take a video of this size."""
        self.latents.check(frames, height, width)
        if self.spec.name is not None:
            check_sides(self.spec.largest_sides(), height, width)

    @torch.no_grad()
    def conditions(self, video: Tensor) -> Tensors:
        return self.spec.conditions(self, video)

    def rest(self) -> None:  # noqa: B027
        """Move any weights off the GPU, so that the transformer has its memory."""

    def release(self) -> None:  # noqa: B027
        """Free the memory of any weights. They load again when they are needed."""


class Builtin(Encoder):
    latents = Latents(codec.CHANNELS, 1, codec.PATCH)
    spec = spec_for(None)

    def __init__(self, fitted: codec.Codec) -> None:
        self.codec = fitted

    @cached_property
    def fingerprint(self) -> str:
        numbers = b"".join(x.numpy().tobytes() for x in vars(self.codec).values())
        return hashlib.sha256(numbers).hexdigest()

    def encode(self, video: Tensor) -> Tensor:
        return self.codec.encode(video)

    def decode(self, latents: Tensor) -> Tensor:
        return self.codec.decode(latents)

    def embed(self, caption: str) -> Tensors:
        return {"value": text.encode_text(caption)}


class Pretrained(Encoder):
    """The VAE and the text encoder of a diffusers folder or hub id, each loaded at first use."""

    def __init__(self, name: str, image: bool = False) -> None:
        self.name, self.device, self.spec = name, best_device(), spec_for(name, image)
        self.latents = Latents(*self.spec.latent_space())
        self.decodes_fast = self.spec.VAE.__name__ == WAN_VAE
        self._parts: dict[tuple[str, ...], Any] = {}

    @cached_property
    def fingerprint(self) -> str:
        parts = "vae", "text_encoder*", "tokenizer*", "image_*"
        stats = [
            (f.name, f.stat()) for part in parts for f in sorted(Path(self.name).glob(f"{part}/*"))
        ]
        marks = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        facts = self.spec.PIPELINE, self.spec.vae_config[1], marks
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @cached_property
    def _vae(self) -> Any:
        return self.spec.load_vae()

    @property
    def vae(self) -> Any:
        return self._vae.to(self.device)

    def part(self, names: tuple[str, ...]) -> Any:
        """A pipeline with these components alone."""
        if names not in self._parts:
            pipeline = self.spec.load_pipeline(names, compute_dtype(self.device))
            if absent := [name for name in names if getattr(pipeline, name) is None]:
                raise ValueError(f"{self.name} has no {absent[0]}")
            self._parts[names] = pipeline
        move_encoders(self._parts[names], self.device)
        return self._parts[names]

    def rest(self) -> None:
        self._vae.cpu()  # and a broken one shows before any denoising
        for pipeline in self._parts.values():
            move_encoders(pipeline, torch.device("cpu"))

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        return self.spec.encode(self.vae, video.to(self.device) / 127.5 - 1)

    def decode_on_all_ranks(self, latents: Tensor) -> Tensor:
        return self.decode(latents, all_ranks())

    @torch.no_grad()
    def decode(self, latents: Tensor, ranks: Transport | None = None) -> Tensor:
        with fast_decoding(self.vae, ranks) if self.decodes_fast else nullcontext():
            pixels = self.spec.decode(self.vae, latents)
        if not pixels.isfinite().all():
            raise FloatingPointError("the VAE gave values that are not finite")
        return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)

    @torch.no_grad()
    def embed(self, caption: str) -> Tensors:
        return self.spec.embed(self.part(self.spec.TEXT_PARTS), caption)

    def release(self) -> None:
        vars(self).pop("_vae", None)
        self._parts.clear()

"""Between videos and captions, and the tensors that a transformer takes."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.data import codec, text
from foveate.devices import best_device, compute_dtype
from foveate.models import wan_parts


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
        if frames > (most := self.in_time * (wan_parts.MOST_POSITIONS - 1) + 1):
            raise ValueError(f"frames must be at most {most}")
        unit = self.in_space * wan_parts.PATCH
        for name, side in (("height", height), ("width", width)):
            if side % unit or side > unit * wan_parts.MOST_POSITIONS:
                raise ValueError(
                    f"{name} must be a multiple of {unit} up to {unit * wan_parts.MOST_POSITIONS}, "
                    f"not {side}"
                )


class Encoder(ABC):
    latents: Latents

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the results would."""

    @abstractmethod
    def encode(self, video: Tensor) -> Tensor:
        """uint8 `[frames, height, width, 3]` to latents `[channels, t, h, w]`."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor: ...

    @abstractmethod
    def embed(self, caption: str) -> Tensor:
        """`[tokens, width]`."""

    def release(self) -> None:  # noqa: B027
        """Give back the memory of any weights. They load again when needed."""


class Builtin(Encoder):
    latents = Latents(codec.CHANNELS, 1, codec.PATCH)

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

    def embed(self, caption: str) -> Tensor:
        return text.encode_text(caption)


class Pretrained(Encoder):
    """The VAE and the text encoder of a diffusers folder or hub id, each loaded at first use."""

    def __init__(self, name: str) -> None:
        self.name, self.device = name, best_device()
        config, self._commit = wan_parts.VAE.load_config(
            name, subfolder="vae", return_commit_hash=True
        )
        self.latents = Latents(*wan_parts.latent_space(config))

    @cached_property
    def fingerprint(self) -> str:
        files = (Path(self.name).glob(f"{part}/*") for part in ("vae", "text_encoder", "tokenizer"))
        stats = [(file.name, file.stat()) for part in files for file in sorted(part)]
        marks = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
        return hashlib.sha256(repr((self._commit, marks)).encode()).hexdigest()

    @cached_property
    def _vae(self) -> Any:
        return wan_parts.load_vae(self.name).to(self.device)

    @cached_property
    def _writer(self) -> Any:
        return wan_parts.load_text_pipeline(self.name, compute_dtype(self.device)).to(self.device)

    @torch.no_grad()
    def encode(self, video: Tensor) -> Tensor:
        return wan_parts.encode_video(self._vae, video.to(self.device))

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        return wan_parts.decode_video(self._vae, latents)

    @torch.no_grad()
    def embed(self, caption: str) -> Tensor:
        return wan_parts.embed_caption(self._writer, caption)

    def release(self) -> None:
        for name in ("_vae", "_writer"):
            vars(self).pop(name, None)

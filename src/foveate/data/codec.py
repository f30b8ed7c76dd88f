"""The built-in codec: the principal components of 8×8 patches, fitted to the clips."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from foveate.files import read_tensors, write_tensors

PATCH = 8
CHANNELS = 16
_VALUES = 3 * PATCH**2
_FORMAT = "foveate-codec", 1


def _patches(video: Tensor) -> Tensor:
    """uint8 `[frames, height, width, 3]` to `[frames, rows, columns, 192]` in [-1, 1]."""
    return pixel_unshuffle(video.permute(0, 3, 1, 2) / 127.5 - 1, PATCH).permute(0, 2, 3, 1)


@dataclass(frozen=True)
class Codec:
    mean: Tensor  # [192]
    basis: Tensor  # [192, 16], orthonormal
    scale: Tensor  # [16]

    @classmethod
    def fit(cls, videos: Iterable[Tensor]) -> Self:
        """Fit the codec to some videos, of which only one is in memory at a time."""
        count, total = 0, torch.zeros(_VALUES, dtype=torch.float64)
        products = total.outer(total)
        for video in videos:
            patches = _patches(video[::4]).reshape(-1, _VALUES).double()
            count += len(patches)
            total += patches.sum(0)
            products += patches.T @ patches
        mean = total / count
        variances, vectors = torch.linalg.eigh(products / count - mean.outer(mean))
        # Dividing by the root of the deviation, not by the deviation, leaves coarse structure
        # louder than fine texture. A small model then learns scenes first.
        scale = variances.flip(0)[:CHANNELS].clamp(min=1e-6) ** 0.25
        return cls(mean.float(), vectors.flip(1)[:, :CHANNELS].float(), scale.float())

    def encode(self, video: Tensor) -> Tensor:
        """uint8 `[frames, height, width, 3]` to `[16, frames, height / 8, width / 8]`."""
        return ((_patches(video) - self.mean) @ self.basis / self.scale).permute(3, 0, 1, 2)

    def decode(self, latents: Tensor) -> Tensor:
        mean, basis, scale = (x.to(latents.device) for x in (self.mean, self.basis, self.scale))
        patches = (latents.float().permute(1, 2, 3, 0) * scale) @ basis.T + mean
        pixels = pixel_shuffle(patches.permute(0, 3, 1, 2), PATCH).permute(0, 2, 3, 1)
        return ((pixels + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)

    def save(self, path: Path) -> None:
        write_tensors(path, *_FORMAT, vars(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = read_tensors(path, *_FORMAT)
        shapes = {name: tuple(x.shape) for name, x in tensors.items()}
        if shapes != {"mean": (_VALUES,), "basis": (_VALUES, CHANNELS), "scale": (CHANNELS,)}:
            raise ValueError(f"{path} does not hold a codec's mean, basis and scale")
        return cls(**tensors)

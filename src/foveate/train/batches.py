"""A step's batch. It depends on the seed and the step alone, so a resumed run sees the same."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.data.manifest import Clip
from foveate.data.text import encode_text

_UNCAPTIONED = 0.1  # guidance needs a model that also works without a caption


class Batch(NamedTuple):
    clean: Tensor
    noise: Tensor
    level: Tensor
    text: Tensor


class Batches:
    def __init__(self, clips: list[tuple[Clip, Tensor]], seed: int, device: torch.device) -> None:
        self.clips = [(encode_text(clip.caption), latents) for clip, latents in clips]
        self.seed, self.device = seed, device

    def draw(self, step: int, size: int, frames: int) -> Batch:
        dice = random.Random(f"{self.seed}/{step}")
        windows, texts = [], []
        for text, latents in dice.choices(self.clips, k=size):
            windows.append(latents.narrow(1, dice.randint(0, latents.shape[1] - frames), frames))
            texts.append(text * (dice.random() >= _UNCAPTIONED))
        clean, text = self._send(windows).float(), self._send(texts)
        generator = torch.Generator(self.device).manual_seed(dice.getrandbits(63))
        noise = torch.randn(clean.shape, generator=generator, device=self.device)
        # Mostly high noise, where the layout of a scene is decided.
        level = (1.5 + 1.2 * torch.randn(size, generator=generator, device=self.device)).sigmoid()
        return Batch(clean, noise, level, text)

    def _send(self, tensors: list[Tensor]) -> Tensor:
        stacked = torch.stack(tensors)
        if self.device.type == "cuda":
            stacked = stacked.pin_memory()
        return stacked.to(self.device, non_blocking=True)

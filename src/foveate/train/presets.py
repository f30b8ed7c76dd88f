"""Models to train from scratch: configurations of Wan, each with a schedule that suits it."""

from typing import Any, NamedTuple

import torch

from foveate.data import codec, text
from foveate.models import wan
from foveate.runs import Schedule


class Preset(NamedTuple):
    blocks: int
    heads: int
    head_dim: int
    ffn_dim: int
    schedule: Schedule

    def build(self) -> Any:
        return wan.TRANSFORMER(
            num_layers=self.blocks,
            num_attention_heads=self.heads,
            attention_head_dim=self.head_dim,
            ffn_dim=self.ffn_dim,
            in_channels=codec.CHANNELS,
            out_channels=codec.CHANNELS,
            text_dim=text.WIDTH,
        )


PRESETS = {
    # 512 tokens, for a CPU.
    "tiny": Preset(3, 2, 64, 256, Schedule(
        height=64, width=128, frames=16, clip_frames=24, fps=12, batch=1, steps=1400,
        short_frames=1, short_batch=12, short_steps=1120, learning_rate=2e-3,
    )),
    # 16,384 tokens, for a GPU.
    "small": Preset(6, 4, 128, 1536, Schedule(
        height=256, width=512, frames=32, clip_frames=48, fps=16, batch=1, steps=3600,
        short_frames=4, short_batch=8, short_steps=2400, learning_rate=8e-4,
    )),
}  # fmt: skip


def find_preset(name: str | None, device: torch.device) -> str:
    if name is None:
        return "small" if device.type == "cuda" else "tiny"
    if name not in PRESETS:
        raise ValueError(f"unknown model {name!r}; the presets are {', '.join(PRESETS)}")
    return name

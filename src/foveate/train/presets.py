"""Models to train from scratch: configurations of Wan, each with settings that suit it."""

from typing import Any, NamedTuple

import torch


class Preset(NamedTuple):
    blocks: int
    heads: int
    head_dim: int
    ffn_dim: int
    settings: dict[str, Any]

    def config(self, channels: int, text_width: int) -> dict[str, int]:
        return {
            "num_layers": self.blocks,
            "num_attention_heads": self.heads,
            "attention_head_dim": self.head_dim,
            "ffn_dim": self.ffn_dim,
            "in_channels": channels,
            "out_channels": channels,
            "text_dim": text_width,
        }


def _settings(steps: int, rate: float, checkpointing: bool, **data: Any) -> dict[str, Any]:
    # Mostly high noise, where the layout of a scene is decided.
    noise = {"shift": 4.5, "spread": 1.2}
    rest = {"steps": steps, "learning_rate": rate, "checkpointing": checkpointing}
    return {**noise, **rest, "data": data}


_LARGE = _settings(
    100_000, 1e-4, True, sizes=[(480, 832), (832, 480), (624, 624)], frames=[17, 33], fps=16
)

STAND_IN = "stand-in"

PRESETS = {
    # 512 tokens, for a CPU.
    "tiny": Preset(3, 2, 64, 256, _settings(
        1400, 2e-3, False, sizes=[(64, 128)], frames=[8, 16], clip_frames=24
    )),
    # 16,384 tokens, for a GPU.
    "small": Preset(6, 4, 128, 1536, _settings(
        3600, 8e-4, False, sizes=[(256, 512)], frames=[16, 32], clip_frames=48
    )),
    # 32,760 tokens, as in Wan's 480p, for the video benchmark.
    STAND_IN: Preset(12, 3, 128, 768, _settings(
        3000, 8e-4, False, sizes=[(480, 832)], frames=[21]
    )),
    # DSV's blocks and heads, with feed-forward widths that give its counts of parameters.
    "0.8B": Preset(28, 12, 96, 7680, _LARGE),
    "2.7B": Preset(32, 16, 128, 12288, _LARGE),
    "30B": Preset(42, 24, 256, 32768, _LARGE),
}  # fmt: skip

_SHORT = {"tiny": (0.8, 1, 12), "small": (2 / 3, 4, 8), STAND_IN: (0.8, 3, 8)}


def default_preset(device: torch.device) -> str:
    return "small" if device.type == "cuda" else "tiny"


def hurried(preset: str, steps: int | None) -> dict[str, Any]:
    """Settings that get scenes out of a small preset in minutes: short windows, and a decay."""
    steps = steps or PRESETS[preset].settings["steps"]
    share, frames, batch = _SHORT[preset]
    return {
        "model": preset,
        "steps": steps,
        "decay_steps": steps // 3,
        "short": {"steps": int(share * steps), "frames": frames, "batch": batch},
        "log": {"validate_every": 0, "sample_every": 0},
    }

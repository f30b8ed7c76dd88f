"""Clips of moving shapes, for a demo without footage."""

from pathlib import Path

import torch
from torch import Tensor

from foveate.data.manifest import write_captions
from foveate.data.video import write_video

_COLOURS = {
    "red": (225, 45, 45),
    "green": (40, 170, 70),
    "blue": (45, 85, 220),
    "yellow": (245, 215, 55),
    "white": (240, 240, 240),
    "black": (20, 20, 25),
}
_DIRECTIONS = {"right": (0, 1), "left": (0, -1), "down": (1, 0), "up": (-1, 0)}
_SCENES = (
    ("red", "circle", "right", "white"),
    ("yellow", "square", "left", "blue"),
    ("white", "diamond", "down", "green"),
    ("blue", "circle", "up", "yellow"),
    ("green", "square", "right", "black"),
    ("black", "diamond", "left", "red"),
)


def _render(scene: tuple[str, str, str, str], frames: int, height: int, width: int) -> Tensor:
    colour, shape, direction, ground = scene
    down, right = _DIRECTIONS[direction]
    travel = torch.linspace(-0.25, 0.25, frames)[:, None, None]
    y = (torch.arange(height)[:, None] - height * (0.5 + down * travel)).abs()
    x = (torch.arange(width) - width * (0.5 + right * travel)).abs()
    distance = {"circle": torch.hypot(y, x), "square": torch.maximum(y, x), "diamond": y + x}[shape]
    inside = (min(height, width) / 4 - distance).clamp(0, 1)[..., None]
    back, front = (torch.tensor(_COLOURS[name], dtype=torch.float32) for name in (ground, colour))
    return torch.lerp(back, front, inside).to(torch.uint8)


def render_clips(folder: Path, frames: int, height: int, width: int, fps: float) -> None:
    """Write the clips and their `metadata.csv`."""
    captions = {}
    for scene in _SCENES:
        name = f"{scene[0]}_{scene[1]}.mp4"
        write_video(folder / name, _render(scene, frames, height, width), fps)
        captions[name] = "A {} {} moves {} on a {} ground.".format(*scene)
    write_captions(folder, captions)

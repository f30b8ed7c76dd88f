"""Scenes for the benchmark's stand-in model: clips seen by a moving camera, under drifting shapes.

A scene's caption names only the two clips that it is made of. The camera and the shapes are random,
so a model that learns these scenes takes its content from the noise, as a real one does.
"""

import math
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from foveate.data.clips import Bucket
from foveate.data.manifest import Clip, write_captions
from foveate.data.video import read_video, write_video
from foveate.devices import best_device
from foveate.progress import bar, say

_SHAPES = 12
_MOST_CLIPS = 32
_WRITERS = 8


def _moving_frame(size: Bucket, device: torch.device, dice: random.Random, reach: float) -> Tensor:
    """Each pixel's coordinates `[frames, height, width]` in a frame that drifts and turns.

    They are complex numbers, in units of half the picture's height. The frame's origin starts
    within `reach` of the picture's middle, as a share of the way to its edges.
    """
    aspect = size.width / size.height
    time = torch.linspace(-0.5, 0.5, size.frames, device=device)[:, None, None]
    rows = torch.linspace(-1, 1, size.height, device=device)[:, None]
    columns = torch.linspace(-aspect, aspect, size.width, device=device)
    start = complex(aspect * dice.uniform(-reach, reach), dice.uniform(-reach, reach))
    origin = start + complex(dice.gauss(0, 0.3), dice.gauss(0, 0.3)) * time
    angle = reach**2 * (dice.uniform(-math.pi, math.pi) + dice.gauss(0, 1) * time)
    return (columns + 1j * rows - origin) * torch.exp(-1j * angle)


def _seen_at(clip: Tensor, places: Tensor) -> Tensor:
    """The colours `[frames, 3, height, width]` of a clip at these complex coordinates."""
    aspect = clip.shape[3] / clip.shape[2]
    grid = torch.stack([places.real / aspect, places.imag], -1)
    return grid_sample(clip.float(), grid, padding_mode="reflection", align_corners=False)


def render_scene(back: Tensor, front: Tensor, seed: int) -> Tensor:
    """uint8 `[frames, height, width, 3]`: polygons cut from the clip `front`, over `back`."""
    dice, size = random.Random(seed), Bucket(*back.shape[:3])
    back, front = (clip.permute(0, 3, 1, 2) for clip in (back, front))
    scene = _seen_at(back, _moving_frame(size, back.device, dice, 0.25) * dice.uniform(0.6, 1))
    for _ in range(_SHAPES):
        places, sector = _moving_frame(size, back.device, dice, 1), math.tau / dice.randint(3, 8)
        toward_edge = places.abs() * torch.cos(places.angle() % sector - sector / 2)
        inside = toward_edge < dice.uniform(0.08, 0.3)
        cut_from = complex(dice.uniform(-1, 1), dice.uniform(-1, 1))
        tint = scene.new_tensor([dice.uniform(0.5, 1.5) for _ in range(3)])[:, None, None]
        scene = torch.where(inside[:, None], _seen_at(front, places + cut_from) * tint, scene)
    return scene.clamp(0, 255).round().to(torch.uint8).permute(0, 2, 3, 1)


def _footage(clips: Sequence[Clip], size: Bucket, fps: float) -> list[Tensor]:
    """A clip that is too short holds its last frame, so a picture stands still."""
    found: list[Tensor] = []
    for clip in clips:
        try:
            video = read_video(clip.path, *size, fps)
        except ValueError as error:
            say(f"Skipped {clip.path}: {error}")
            continue
        found.append(video[torch.arange(size.frames).clamp(max=len(video) - 1)].to(best_device()))
        if len(found) == _MOST_CLIPS:
            break
    if not found:
        raise ValueError(f"none of the {len(clips)} clips can be read")
    return found


def write_scenes(clips: Sequence[Clip], folder: Path, count: int, size: Bucket, fps: float) -> None:
    """Write `count` scenes into `folder`, and then their captions."""
    footage, dice = _footage(clips, size, fps), random.Random(0)
    pairs = [dice.choices(range(len(footage)), k=2) for _ in range(count)]

    def write(number: int) -> tuple[str, str]:
        back, front = pairs[number]
        name = f"{number:04}.mp4"
        write_video(folder / name, render_scene(footage[back], footage[front], number), fps)
        return name, f"scene{back} behind shapes{front}"

    captions = {}
    with ThreadPoolExecutor(_WRITERS) as writers, bar("Rendering scenes", count) as advance:
        for name, caption in writers.map(write, range(count)):
            captions[name] = caption
            advance()
    write_captions(folder, captions)

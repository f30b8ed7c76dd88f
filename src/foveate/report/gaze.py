"""Where chosen queries look, drawn over the frames of a video."""

import io
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor

Point = tuple[int, int, int]
"""A frame, and a pixel's row and column."""

_SHOWN, _COLUMNS, _WIDTH = 8, 4, 320
_GLOW = torch.tensor([255.0, 200.0, 0.0])


class Gaze(NamedTuple):
    """`held` is the share of the query's attention that a tenth of the video's keys hold."""

    point: Point
    picture: bytes
    held: float


def gaze_of(video: Tensor, weights: Tensor, point: Point) -> Gaze:
    """`weights` `[t, h, w]` is the attention of the query at `point` in `video`."""
    held = weights.flatten().topk(max(1, weights.numel() // 10)).values.sum()
    return Gaze(point, _drawn(video, weights, point), float(held))


def _drawn(video: Tensor, weights: Tensor, point: Point) -> bytes:
    frames, height, width, _ = video.shape
    shown = torch.linspace(0, frames - 1, min(_SHOWN, frames)).round().long()
    shown[(shown - point[0]).abs().argmin()] = point[0]
    scale, columns = _WIDTH / width, min(_COLUMNS, len(shown))
    size = _WIDTH, max(1, round(height * scale))
    rows = -(-len(shown) // columns)
    sheet = Image.new("RGB", (columns * (size[0] + 4) - 4, rows * (size[1] + 4) - 4), "white")
    # A root, since a few keys would outshine all others.
    strength = (weights / weights.max()).sqrt()
    for place, frame in enumerate(shown.tolist()):
        glow = strength[frame * len(weights) // frames][None, None]
        glow = torch.nn.functional.interpolate(glow, (height, width))[0, 0, :, :, None]
        pixels = (0.55 * video[frame]).lerp(_GLOW, 0.9 * glow).to(torch.uint8)
        tile = Image.fromarray(pixels.numpy()).resize(size)
        pen = ImageDraw.Draw(tile)
        pen.text((4, 2), f"frame {frame}", "white")
        if frame == point[0]:
            y, x = point[1] * scale, point[2] * scale
            pen.ellipse((x - 8, y - 8, x + 8, y + 8), outline="#ff2d55", width=3)
        sheet.paste(tile, (place % columns * (size[0] + 4), place // columns * (size[1] + 4)))
    sheet.save(file := io.BytesIO(), "JPEG", quality=88)
    return file.getvalue()

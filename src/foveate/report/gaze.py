"""Where chosen queries look, drawn over the frames of a video."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from foveate.generate.samplers import Request, Sampler
from foveate.models.handle import apply
from foveate.ops.order import Grid

Point = tuple[int, int, int]
"""A frame, and a pixel's row and column."""

_SHOWN, _COLUMNS, _WIDTH = 8, 4, 320
_GLOW = torch.tensor([255.0, 200.0, 0.0])


class Gaze(NamedTuple):
    """`held` is the share of the query's attention that a tenth of the video's keys hold."""

    point: Point
    picture: bytes
    held: float


def default_points(request: Request) -> list[Point]:
    frame, height, width = request.frames // 2, request.height, request.width
    return [(frame, height * y // 4, width * x // 4) for y, x in ((2, 2), (1, 1), (3, 3))]


def _token(point: Point, request: Request, grid: Grid) -> int:
    sizes = request.frames, request.height, request.width
    t, y, x = (at * tokens // size for at, tokens, size in zip(point, grid, sizes, strict=True))
    return (t * grid[1] + y) * grid[2] + x


def look(sampler: Sampler, request: Request, points: Sequence[Point]) -> list[Gaze]:
    """Dense attention in the middle block, halfway through denoising, as a mean over the heads."""
    for point in points:
        sizes = request.frames, request.height, request.width
        if not all(at < size for at, size in zip(point, sizes, strict=True)):
            raise ValueError(f"the query {point} lies outside the video, which is {sizes}")
    seen: list[Tensor] = []  # one for each call

    def watch(engine: Any) -> None:
        processor = engine.processors[len(engine.processors) // 2]
        attend = processor.attend

        def attending(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
            grid = engine.now.grid
            queries = q[-1, [_token(point, request, grid) for point in points]].float()
            keys = k[-1, : grid[0] * grid[1] * grid[2]].float()
            weights = (torch.einsum("qhd,khd->qhk", queries, keys) * q.shape[-1] ** -0.5).softmax(
                -1
            )
            seen.append(weights.mean(1).view(-1, *grid).cpu())
            return attend(q, k, *rest)

        processor.attend = attending

    with apply(sampler.pipeline, dispatch="dense") as handle:
        for patch in handle._patches.values():
            watch(patch.engine)
        video = sampler(request, "Following queries")
    calls = max(1, len(seen) // request.steps)  # the first of a step's has the prompt
    pairs = zip(points, seen[request.steps // 2 * calls], strict=True)
    return [Gaze(point, _drawn(video, each, point), _held(each)) for point, each in pairs]


def _held(weights: Tensor) -> float:
    return float(weights.flatten().topk(max(1, weights.numel() // 10)).values.sum())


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

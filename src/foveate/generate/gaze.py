"""Where chosen queries look while a video is made."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveate.generate.requests import Request
from foveate.generate.samplers import Sampler
from foveate.integrations.apply import attach
from foveate.ops.order import Grid
from foveate.ops.placement import Placement
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.config import Config
from foveate.report.gaze import Gaze, Point, gaze_of
from foveate.runtime.model import Variant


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

    middle = len(sampler.encoder.spec.MODEL.blocks(sampler.pipeline.transformer)) // 2

    def watch(layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        if layer == middle:
            q, k = (placement.layout.video(x)[-1].float() for x in inputs[:2])
            queries = q[[_token(point, request, placement.grid) for point in points]]
            logits = torch.einsum("qhd,khd->qhk", queries, k) * q.shape[-1] ** -0.5
            seen.append(logits.softmax(-1).mean(1).view(-1, *placement.grid).cpu())

    with attach(sampler.pipeline, Config(dispatch="dense"), variant=Variant(observer=watch)):
        video = sampler(request, "Following queries")
    calls = max(1, len(seen) // request.steps)  # the first of a step's has the prompt
    pairs = zip(points, seen[request.steps // 2 * calls], strict=True)
    return [gaze_of(video, weights, point) for point, weights in pairs]

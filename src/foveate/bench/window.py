"""DSV's baseline: each group of queries attends to a fixed 3D window around itself."""

import functools

import torch
from torch import Tensor, nn

from foveate.integrations.apply import attach
from foveate.kernels import GROUP
from foveate.ops.backends import BACKENDS
from foveate.ops.bits import pack
from foveate.ops.order import Grid, Layout, layout_of
from foveate.ops.placement import Placement
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.config import Config
from foveate.runtime.handle import Handle
from foveate.runtime.model import Variant


@functools.lru_cache(maxsize=8)
def window(grid: Grid, keep: float, device: torch.device) -> Tensor:
    """`[groups, words]`: a box with `keep` of the video, of its shape, and inside it."""
    order = layout_of(grid, device).keys
    real, sides = order >= 0, torch.tensor(grid, device=device)
    place = (torch.stack(torch.unravel_index(order.clamp(min=0), grid), 1) + 0.5) / sides
    counts = real.view(-1, GROUP).sum(1, keepdim=True)
    middle = (place * real[:, None]).view(-1, GROUP, 3).sum(1) / counts
    half = keep ** (1 / 3) / 2
    away = torch.cdist(middle.clamp(half, 1 - half), place, torch.inf).masked_fill(~real, torch.inf)
    nearest = away.argsort(stable=True)[:, : max(1, round(keep * int(real.sum())))]
    return pack(torch.zeros_like(away, dtype=torch.bool).scatter_(1, nearest, True))


def attach_windows(model: nn.Module, config: Config) -> Handle:
    """`apply`, with windows in the place of selection."""
    grids: list[Grid] = []

    def note_grid(layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        grids[:] = [placement.grid]

    class Windows(Selector):
        def select(self, inputs: Triple, layout: Layout, keep: Tensor) -> Tensor:
            q = inputs[0]
            chosen = window(grids[0], config.keep, q.device)
            return chosen.expand(q.shape[0], q.shape[2], -1, -1).contiguous()

    return attach(
        model,
        config,
        variant=Variant(selector=Windows(BACKENDS[config.backend]), observer=note_grid),
    )

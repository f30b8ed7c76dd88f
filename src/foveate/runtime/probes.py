"""What the layers measure in one pass, gathered on the device and read once a step."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.devices import upload
from foveate.ops.order import STRETCHES
from foveate.ops.placement import Heads
from foveate.policy.importance import Importance
from foveate.policy.layer_history import Measurements, relative
from foveate.policy.shapes import Array

_SKETCH = 512


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * bits - 1).to(device)


class Scales(NamedTuple):
    """The `channels` and `floors` of an `Importance`, the former on the device."""

    channels: Tensor
    floors: list[float]

    @classmethod
    def of(cls, importance: Importance, device: torch.device) -> "Scales":
        channels = torch.from_numpy(importance.channels).float()
        return cls(upload(channels, device), importance.floors.tolist())

    def applied(self, layer: int, heads: Heads, rows: Tensor) -> Tensor:
        """`rows` at the size with which they reach the residual stream.

        `rows` `[n, batch, queries, heads, d]` are an exact output and then differences from it. Of
        the output, only the magnitude of its difference from its mean over the queries is kept.
        """
        scaled = rows * heads.narrow(self.channels[layer], 0).to(rows.device)
        exact, real = scaled[0], rows[0].any(3, keepdim=True)  # rows of padding are zero
        mean = exact.sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)
        exact.sub_(mean).square_().add_(self.floors[layer]).sqrt_().mul_(real)
        return scaled


class ProbeShape(NamedTuple):
    """The counts that a pass covers. Its batch has all `videos` of one branch, then of the next."""

    layers: int
    heads: int
    branches: int
    videos: int
    far_groups: int


class Probes:
    """Sums over a few queries of each layer, for each CFG branch and video of a pass.

    An error is kept as a *sketch*: a few sums with random signs. Sketches add up as errors do, and
    their products are about those of the errors. This rank runs the `own` part of the batch, and
    `total` adds the ranks' figures up.

    Attributes:
        far: `[layers, 1 + far groups]`, the output's squared norm, and each far group's part.
        int8: `[layers, 2]`, that norm, and that of what INT8 changes.
        token_orders: the relative squared error in each order.
    """

    def __init__(
        self,
        shape: ProbeShape,
        own: slice,
        device: torch.device,
        total: Callable[[Tensor], Tensor] | None,
    ) -> None:
        layers, heads, branches, videos, far_groups = self.shape = shape
        sizes = [layers * heads * branches * videos * (2 + _SKETCH), layers * (1 + far_groups)]
        sizes += [2 * layers, len(STRETCHES)]
        self._all = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self._own, self._total = own, total
        figures, far, int8, self.token_orders = self._all.split(sizes)
        self._figures = figures.view(layers, heads, branches * videos, -1)
        self.far, self.int8 = far.view(layers, -1), int8.view(layers, 2)

    def add(self, layer: int, heads: Heads, rows: Tensor) -> None:
        """`rows` `[2 or 3, batch, queries, heads, d]` are from `Scales.applied`.

        They are the exact output, its error and, for an anchor, the residual that it stores.
        """
        target, exact = self._figures[layer, :, self._own], rows[0]
        # Another cache may give the layers only a part of the batch, whose rows are then pooled.
        samples = target.shape[1] if len(exact) == target.shape[1] else 1
        flat = rows.unflatten(1, (samples, -1)).permute(0, 4, 1, 2, 3, 5).flatten(3)
        squares = torch.linalg.vector_norm(flat[:: len(flat) - 1], dim=3).square_().permute(1, 2, 0)
        signed = pad(flat[1] * _signs(flat.shape[3], flat.device), (0, -flat.shape[3] % _SKETCH))
        sketch = signed.unflatten(2, (-1, _SKETCH)).sum(2)
        target += heads.padded(torch.cat([squares, sketch], 2), 0).to(target.device)

    def pool(self) -> None:
        """Add the ranks' figures up, unless that is done."""
        if self._total is not None:
            self._total(self._all)
            self._total = None

    def by_video(self) -> Tensor:
        """`[videos, layers, heads, branches, norm + residual + sketch]`."""
        return self._figures.unflatten(2, (self.shape.branches, -1)).movedim(3, 0)


def read(probes: Sequence[Probes], guidance: Array) -> Measurements:
    """The measurements of a step's passes, on the host."""
    for each in probes:
        each.pool()
    first, figures = probes[0], torch.cat([each.by_video() for each in probes], 3)
    sketches = figures[..., 2:].double()
    found = [
        figures[..., 0].sum(2),
        figures[..., 0, 1],
        sketches @ sketches.mT,
        first.int8[:, 1] / first.int8[:, 0],
        first.far[:, 1:] / first.far[:, :1],
        first.token_orders,
    ]
    on_host = torch.cat([x.flatten() for x in found]).cpu().split([x.numel() for x in found])
    by_branch, residuals, errors, int8_mse, far, token_orders = (
        part.view(x.shape).numpy() for part, x in zip(on_host, found, strict=True)
    )
    probed = by_branch[..., 0]
    norms = np.where(probed != 0, probed, by_branch.max(-1))
    guided = np.einsum("vlhab,a,b->vl", errors, guidance, guidance)
    worst = relative(guided + residuals.sum(2), norms).argmax(0), np.arange(norms.shape[1])
    return Measurements(
        guidance,
        norms[worst],
        residuals[worst],
        int8_mse,
        errors[worst],
        far,
        token_orders,
        probed[worst],
    )

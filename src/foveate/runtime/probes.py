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
from foveate.policy.importance import Importance, mean_gains, split_gains
from foveate.policy.layer_history import Measurements, relative
from foveate.policy.shapes import Array
from foveate.runtime.call import SplitGuidance

_SKETCH = 509  # a prime, so that a channel with large errors is spread over all the sums


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * bits - 1).to(device)


def _channel_sums(exact: Tensor, error: Tensor) -> Tensor:
    """From two of `[..., queries, heads, d]`, the `[..., heads, 4, d]` that `Scales` reads.

    They are sums over the queries: of one for each that is not padding, of the exact output, of
    its square, and of the square of the error.
    """
    return torch.stack([exact != 0, exact, exact * exact, error * error], -2).sum(-4)


class Scales(NamedTuple):
    """An `Importance` on the device."""

    layers: Tensor
    channels: Tensor
    floors: Tensor

    @classmethod
    def of(cls, importance: Importance, device: torch.device) -> "Scales":
        return cls(*(upload(torch.from_numpy(x).float(), device) for x in importance))

    def stream_gains(self, sums: Tensor, layers: slice = slice(None)) -> Tensor:
        """`[videos, layers, heads]`, as `policy.importance` defines them. NaN without an error.

        `sums` are the `_channel_sums` of `[videos, layers, heads, branches]`.
        """
        counts, totals, squares, errors = sums.unbind(-2)
        weights, floors = self.channels[layers, :, None], self.floors[layers, None, None, None]
        variances = (squares - totals.square() / counts.clamp(min=1)).clamp(min=0)
        stream = (variances * weights + floors * counts).sum((2, 3, 4))
        by_layer = self.layers[layers] * squares.sum((2, 3, 4)) / stream
        return by_layer[..., None] * (errors * weights).sum((3, 4)) / errors.sum((3, 4))


class ProbeShape(NamedTuple):
    """The counts that a pass covers. Its batch has all `videos` of one branch, then of the next."""

    layers: int
    heads: int
    head_dim: int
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
        scales: Scales,
        total: Callable[[Tensor], Tensor] | None,
    ) -> None:
        layers, heads, head_dim, branches, videos, far_groups = self.shape = shape
        self.scales, device = scales, scales.layers.device
        sizes = [layers * heads * branches * videos * (_SKETCH + 4 * head_dim)]
        sizes += [layers * (1 + far_groups), 2 * layers, len(STRETCHES)]
        self._all = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self._own, self._total = own, total
        figures, far, int8, self.token_orders = self._all.split(sizes)
        self._figures = figures.view(layers, heads, branches * videos, -1)
        self.far, self.int8 = far.view(layers, -1), int8.view(layers, 2)

    def add(
        self, layer: int, heads: Heads, exact: Tensor, error: Tensor, residual: Tensor | None = None
    ) -> None:
        """All three are `[batch, queries, heads, d]`. An anchor gives its stored `residual`."""
        target = self._figures[layer, :, self._own]
        # Another cache may give the layers only a part of the batch, whose rows are then pooled.
        samples = target.shape[1] if len(exact) == target.shape[1] else 1
        exact, error, missed = (
            x.float().reshape(samples, -1, *x.shape[2:])
            for x in (exact, error, error if residual is None else residual)
        )
        flat = error.permute(2, 0, 1, 3).flatten(2)
        signed = pad(flat * _signs(flat.shape[2], flat.device), (0, -flat.shape[2] % _SKETCH))
        sketch = signed.unflatten(2, (-1, _SKETCH)).sum(2)
        sums = _channel_sums(exact, missed).flatten(2).transpose(0, 1)
        target += heads.padded(torch.cat([sketch, sums], 2), 0).to(target.device)

    def squares_of(self, layer: int, rows: Tensor) -> Array:
        """`[videos, n, heads]`: the squared norms of `rows`, as `read` would count them.

        `rows` `[n, videos, queries, heads, d]` are an exact output, and then differences from it.
        """
        rows = rows.float().to(self._all.device)
        sums = _channel_sums(rows[0], rows[1])[:, None, :, None]
        gains = self.scales.stream_gains(sums, slice(layer, layer + 1))
        found = torch.cat([gains, rows.square().sum((2, 4)).transpose(0, 1)], 1).double().cpu()
        on_host, squares = found[:, :1].numpy(), found[:, 1:].numpy()
        squares[:, 1:] *= split_gains(on_host)[0]
        return squares

    def pool(self) -> None:
        """Add the ranks' figures up, unless that is done."""
        if self._total is not None:
            self._total(self._all)
            self._total = None

    def add_other_branch(self, split: SplitGuidance) -> None:
        """From here on both ranks hold the guided error, as if it were that of one branch."""
        self._figures[..., :_SKETCH] *= split.weight
        self._figures[..., _SKETCH:] /= 2
        split.total(self._all)

    def by_video(self) -> Tensor:
        """`[videos, layers, heads, branches, sketch + channel sums]`."""
        return self._figures.unflatten(2, (self.shape.branches, -1)).movedim(3, 0)


def read(probes: Sequence[Probes], guidance: Array) -> Measurements:
    """The measurements of a step's passes, on the host."""
    for each in probes:
        each.pool()
    first, figures = probes[0], torch.cat([each.by_video() for each in probes], 3)
    sketches, sums = figures[..., :_SKETCH].double(), figures[..., _SKETCH:].unflatten(-1, (4, -1))
    found = [
        sums[..., 2, :].sum((2, 4)),
        sums[..., 0, 3, :].sum(3),
        sketches @ sketches.mT,
        first.scales.stream_gains(sums),
        first.int8[:, 1] / first.int8[:, 0],
        first.far[:, 1:] / first.far[:, :1],
        first.token_orders,
    ]
    on_host = torch.cat([x.flatten() for x in found]).cpu().split([x.numel() for x in found])
    by_branch, residuals, errors, gains, int8_mse, far, token_orders = (
        part.view(x.shape).numpy() for part, x in zip(on_host, found, strict=True)
    )
    planned, remaining = split_gains(gains)
    residuals, errors = residuals * planned, errors * planned[..., None, None]
    probed = by_branch[..., 0]
    norms = np.where(probed != 0, probed, by_branch.max(-1))
    guided = np.einsum("vlhab,a,b->vlh", errors, guidance, guidance)
    worst = relative((guided + residuals).sum(2), norms).argmax(0), np.arange(norms.shape[1])
    return Measurements(
        guidance,
        norms[worst],
        residuals[worst],
        int8_mse * planned[worst].mean(1),
        errors[worst],
        far,
        token_orders,
        probed[worst],
        mean_gains(remaining[worst], guided[worst]),
    )

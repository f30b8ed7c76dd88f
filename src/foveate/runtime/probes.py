"""What the layers measure in one pass, gathered on the device and read once a step."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.ops.order import STRETCHES
from foveate.ops.placement import Heads
from foveate.policy.forecasts import OUTPUTS
from foveate.policy.plans import Array, Measurements

_SKETCH = 512


@functools.lru_cache(maxsize=32)
def _signs(count: int, device: torch.device) -> Tensor:
    bits = torch.randint(2, (count,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2.0 * bits - 1).to(device)


class Probes:
    """Sums over a few queries of each layer, for the guidance `branches` that a pass covers.

    An error is kept as a *sketch*: a few sums with random signs. Sketches add up as errors do, and
    their products are about those of the errors. This rank runs the branches in `own`, and `total`
    adds the ranks' figures up.
    """

    def __init__(
        self,
        shape: tuple[int, int, int],
        own: slice,
        far: int,
        device: torch.device,
        total: Callable[[Tensor], Tensor] | None,
    ) -> None:
        """`shape` has the counts of layers, of heads and of branches."""
        layers, heads, branches = shape
        sizes = [layers * heads * branches * (2 + _SKETCH), layers * (1 + far)]
        sizes += [2 * layers, len(STRETCHES)]
        self._all = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        self.branches, self._own, self._total = branches, own, total
        figures, parts, rounding, self.orders = self._all.split(sizes)
        self._figures = figures.view(*shape, -1)
        self.norms, self.residuals = self._figures[..., 0], self._figures[..., 1]
        self.sketches = self._figures[..., 2:]
        self.far = parts.view(layers, -1)  # the output's squared norm, then each far group's part
        self.rounding = rounding.view(layers, 2)  # that norm, and that of what eight bits change

    def add(
        self, layer: int, heads: Heads, exact: Tensor, error: Tensor, residual: Tensor | None = None
    ) -> None:
        """All three are `[batch, queries, heads, d]`, in float32."""
        target = self._figures[layer, :, self._own]
        both = torch.stack([exact, exact if residual is None else residual, error]).float()
        flat = both.unflatten(1, (target.shape[1], -1)).permute(0, 4, 1, 2, 3, 5).flatten(3)
        squares = torch.linalg.vector_norm(flat[:2], dim=3).square_().permute(1, 2, 0)
        signed = pad(flat[2] * _signs(flat.shape[3], flat.device), (0, -flat.shape[3] % _SKETCH))
        sketch = signed.unflatten(2, (-1, _SKETCH)).sum(2)
        target += heads.padded(torch.cat([squares, sketch], 2), 0).to(target.device)

    def pool(self) -> None:
        """Add the ranks' figures up, unless that is done."""
        if self._total is not None:
            self._total(self._all)
            self._total = None


def mean_products(rows: Tensor) -> Tensor:
    """Of a few long rows with each other, in float64. A matrix product would not fill a GPU."""
    rows = rows.double()
    return (rows[:, None] * rows).mean(2)


def read(probes: Sequence[Probes], outputs: Sequence[Tensor], guidance: Array) -> Measurements:
    """A step's measurements, on the host.

    `outputs` has samples of all the stored ones, by step and then by branch, or is empty.
    """
    for each in probes:
        each.pool()
    first, sketches = probes[0], torch.cat([each.sketches for each in probes], 2).double()
    rows = OUTPUTS * len(guidance)
    products = sketches.new_full((rows, rows), torch.nan)
    if outputs:
        products = mean_products(torch.stack(list(outputs)).reshape(rows, -1)).to(sketches)
    norms = torch.stack([each.norms[..., 0].sum(1) for each in probes])
    norms = norms[0].where(norms[0] != 0, norms.amax(0))
    found = [
        products,
        norms,
        first.residuals[..., 0],
        first.rounding[:, 1] / first.rounding[:, 0],
        sketches @ sketches.mT,
    ]
    found += [first.far[:, 1:] / first.far[:, :1], first.orders, first.norms[..., 0].sum(1)]
    on_host = torch.cat([x.flatten() for x in found]).cpu().split([x.numel() for x in found])
    arrays = (part.view(x.shape).numpy() for part, x in zip(on_host, found, strict=True))
    return Measurements(guidance, *arrays)

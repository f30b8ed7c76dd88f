"""The implementations of sparse attention, and the choice among them."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from foveate.ops.backends.gpu import HopperBackend, TritonBackend, require, scoring_head_dim
from foveate.ops.backends.interface import AttentionBackend as AttentionBackend
from foveate.ops.backends.interface import KernelCosts
from foveate.ops.backends.pytorch import ReferenceBackend
from foveate.ops.order import Layout
from foveate.ops.scoring import Criteria
from foveate.ops.state import Triple

REFERENCE: AttentionBackend = ReferenceBackend()
TRITON: AttentionBackend = TritonBackend()
HOPPER: AttentionBackend = HopperBackend()


class _AutoBackend(AttentionBackend):
    """Gives each call to the fastest backend that can take its tensors."""

    name = "auto"

    def _for(self, x: Tensor, head_dim: int | None = None) -> AttentionBackend:
        return resolve(self, x.device, x.dtype, head_dim or x.shape[-1])

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        return None

    def costs(self, head_dim: int) -> KernelCosts:
        raise TypeError("the costs depend on the backend that is chosen; call resolve first")

    def aim(
        self, q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
    ) -> Criteria:
        return self._for(q, scoring_head_dim(q)).aim(q, order, k, rows, positions, keep)

    def mark(
        self, criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None
    ) -> Tensor:
        return self._for(k, scoring_head_dim(k)).mark(criteria, k, order, keys, positions)

    def select(self, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
        return self._for(q, scoring_head_dim(q)).select(q, k, *rest)

    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        return self._for(inputs[0]).forward(inputs, selection, layout, tail, int8)

    def backward(
        self,
        upstream: tuple[Tensor, Tensor],
        outputs: Triple,
        inputs: Triple,
        selection: Tensor,
        layout: Layout,
        tail: bool,
    ) -> Triple:
        return self._for(inputs[0]).backward(upstream, outputs, inputs, selection, layout, tail)

    def order_keys(self, q: Tensor, logits: Tensor, key_order: Tensor, keys: int) -> Tensor:
        return self._for(q).order_keys(q, logits, key_order, keys)

    def arrange(self, k: Tensor, v: Tensor, order: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        return self._for(k).arrange(k, v, order, layout)

    def repair(self, out: Tensor, weights: Tensor, biases: Tensor) -> None:
        self._for(out).repair(out, weights, biases)


AUTO = _AutoBackend()

BACKENDS: dict[str, AttentionBackend] = {
    each.name: each for each in (AUTO, REFERENCE, TRITON, HOPPER)
}
"""By name, which is what settings hold and what `torch.library` operators can be given."""


def backend_named(name: str) -> AttentionBackend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    return BACKENDS[name]


@functools.cache
def resolve(
    backend: AttentionBackend,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    may_stay_dense: bool = False,
) -> AttentionBackend:
    """The backend that will run. A named one that cannot is an error; `AUTO` warns instead.

    `may_stay_dense` says that the caller will not use the reference backend on a GPU.
    """
    if backend is not AUTO:
        require(backend, device, dtype, head_dim)
        return backend
    obstacle, on_gpu = TRITON.obstacle(device, dtype, head_dim), device.type == "cuda"
    if obstacle is not None and may_stay_dense and on_gpu:
        warnings.warn(f"Foveate keeps attention dense and only forecasts: {obstacle}", stacklevel=2)
    elif isinstance(obstacle, ImportError) or (obstacle is not None and on_gpu):
        warnings.warn(f"Foveate fell back to its slow PyTorch reference: {obstacle}", stacklevel=2)
    if obstacle is not None or not on_gpu:
        return REFERENCE
    obstacle = HOPPER.obstacle(device, dtype, head_dim)
    if isinstance(obstacle, ImportError):
        warnings.warn(f"Foveate fell back to its portable kernels: {obstacle}", stacklevel=2)
    return HOPPER if obstacle is None else TRITON

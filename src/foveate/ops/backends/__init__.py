"""The implementations of sparse attention, and the choice among them."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from foveate.ops.backends.checks import Use as Use
from foveate.ops.backends.checks import failure_of
from foveate.ops.backends.gpu import (
    AmpereBackend,
    HopperBackend,
    TritonBackend,
    require,
    scoring_head_dim,
)
from foveate.ops.backends.interface import AttentionBackend as AttentionBackend
from foveate.ops.backends.interface import KernelCosts
from foveate.ops.backends.kitchen import KitchenBackend
from foveate.ops.backends.pytorch import ReferenceBackend
from foveate.ops.order import Layout
from foveate.ops.scoring import Criteria
from foveate.ops.state import Triple

_SLOW = "fell back to its slow PyTorch reference"

REFERENCE: AttentionBackend = ReferenceBackend()
TRITON: AttentionBackend = TritonBackend()
AMPERE: AttentionBackend = AmpereBackend()
HOPPER: AttentionBackend = HopperBackend()
KITCHEN: AttentionBackend = KitchenBackend()


class _AutoBackend(AttentionBackend):
    """Gives each call to the fastest backend that can take its tensors."""

    name = "auto"

    def _for(self, x: Tensor, head_dim: int = 0, use: Use = Use.FORWARD) -> AttentionBackend:
        return resolve(self, x.device, x.dtype, head_dim or x.shape[-1], use=use)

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

    def select_weighted(self, inputs: Triple, *rest: Any) -> Tensor:
        return self._for(inputs[0], use=Use.GENERATION).select_weighted(inputs, *rest)

    def select_and_attend(self, inputs: Triple, *rest: Any) -> tuple[Tensor, Tensor]:
        return self._for(inputs[0], use=Use.GENERATION).select_and_attend(inputs, *rest)

    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        use = Use.GENERATION if int8 else Use.FORWARD
        return self._for(inputs[0], use=use).forward(inputs, selection, layout, tail, int8)

    def backward(
        self,
        upstream: tuple[Tensor, Tensor],
        outputs: Triple,
        inputs: Triple,
        selection: Tensor,
        layout: Layout,
        tail: bool,
    ) -> Triple:
        backend = self._for(inputs[0], use=Use.BACKWARD)
        return backend.backward(upstream, outputs, inputs, selection, layout, tail)

    def order_keys(self, q: Tensor, logits: Tensor, order: Tensor, keys: int) -> Tensor:
        return self._for(q, use=Use.GENERATION).order_keys(q, logits, order, keys)

    def arrange(self, k: Tensor, v: Tensor, order: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        return self._for(k, use=Use.GENERATION).arrange(k, v, order, layout)

    def attend_few(self, inputs: Triple, layout: Layout, padded: bool) -> Tensor:
        return self._for(inputs[0]).attend_few(inputs, layout, padded)

    def fit_repair(self, q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        return self._for(q, use=Use.GENERATION).fit_repair(q, errors)

    def repair(self, out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
        self._for(out, use=Use.GENERATION).repair(out, q, weights, biases)


AUTO = _AutoBackend()

BACKENDS: dict[str, AttentionBackend] = {
    each.name: each for each in (AUTO, HOPPER, AMPERE, TRITON, KITCHEN, REFERENCE)
}
"""By name, which is what settings hold and what `torch.library` operators can be given."""


def backend_named(name: str) -> AttentionBackend:
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    return BACKENDS[name]


def failure_on_gpu(
    backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_dim: int, use: Use
) -> str | None:
    """Why kernels that should take such tensors do not work. Every use needs the forward pass."""
    if device.type != "cuda" or backend is REFERENCE:
        return None
    failures = (failure_of(backend, device, dtype, head_dim, each) for each in (Use.FORWARD, use))
    return next(filter(None, failures), None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


@functools.cache
def resolve(
    backend: AttentionBackend,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    may_stay_dense: bool = False,
    use: Use = Use.FORWARD,
    only_output: bool = False,
) -> AttentionBackend:
    """The backend that will run. A named one that cannot is an error; `AUTO` warns instead.

    `may_stay_dense` says that the caller will not use the reference backend on a GPU, and
    `only_output` that it needs neither gradients nor states.
    """
    tensors, on_gpu = (device, dtype, head_dim), device.type == "cuda"
    if backend is not AUTO:
        require(backend, *tensors)
        if failure := failure_on_gpu(backend, *tensors, use):
            raise RuntimeError(f"backend={backend.name!r} cannot run: {failure}")
        return backend

    if not on_gpu:
        if isinstance(missing := TRITON.obstacle(*tensors), ImportError):
            _warn_once(f"Foveate {_SLOW}: {missing}")
        return REFERENCE
    # Without INT8, the kernels of AMPERE are those of TRITON.
    own, problem = [HOPPER, *[AMPERE] * (use is Use.GENERATION), TRITON], None
    for candidate in own:
        if not (cause := candidate.obstacle(*tensors) or failure_on_gpu(candidate, *tensors, use)):
            if problem:
                _warn_once(f"Foveate fell back to its {candidate.title}: {problem}")
            return candidate
        if not isinstance(cause, ValueError):  # which only says that this is another GPU or size
            problem = problem or cause
    if only_output:
        if not (other := KITCHEN.obstacle(*tensors) or failure_on_gpu(KITCHEN, *tensors, use)):
            _warn_once(f"Foveate fell back to its {KITCHEN.title}: {cause}")
            return KITCHEN
        cause = f"{cause}; and {other}"
    outcome = "keeps attention dense and only forecasts" if may_stay_dense else _SLOW
    _warn_once(f"Foveate {outcome}: {cause}")
    return REFERENCE

"""Tries a backend on a small input before it is trusted with a real one.

Kernels that import may still fail to compile, fail to launch, or be miscompiled on a GPU where they
have never run. Each check runs twice on different tensors, since the second call of a shape replays
the first one's launches through Triton's private launcher.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from enum import Enum

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveate.kernels import GROUP
from foveate.ops.backends.interface import AttentionBackend
from foveate.ops.backends.pytorch import ReferenceBackend
from foveate.ops.bits import unpack
from foveate.ops.order import layout_of
from foveate.ops.state import Triple

_GRID, _TOKENS, _HEADS, _KEEP = (2, 10, 15), 300, 2, 0.25
_LARGEST_ERROR = 0.04  # rounding to bfloat16 gives 0.005, and INT8 0.015
_REFERENCE = ReferenceBackend()


class Use(Enum):
    """What a backend is wanted for. Only the kernels of uses that occur are compiled."""

    FORWARD = "selection and attention"
    GENERATION = "INT8, the order by content and the repair"
    BACKWARD = "the backward pass"


class _Trial:
    """Random q, k, v and an upstream gradient, beside PyTorch's attention in float32."""

    def __init__(self, backend: AttentionBackend, tensors: Tensor) -> None:
        self.backend, self.layout = backend, layout_of(_GRID, tensors.device)
        q, k, v, self.upstream = tensors
        self.inputs, leaves = (q, k, v), tensors[:3].float().cpu().requires_grad_()
        out = scaled_dot_product_attention(*leaves.transpose(2, 3)).transpose(1, 2)
        (self.gradients,) = torch.autograd.grad(out, leaves, self.upstream.float().cpu())
        self.exact = out.detach()

    def selection(self, keep: float) -> Tensor:
        (q, k, _), order = self.inputs, self.layout.keys
        ratios = q.new_full((1, _HEADS, len(order) // GROUP), keep, dtype=torch.float32)
        positions = torch.arange(_TOKENS, dtype=torch.int32, device=q.device)
        return self.backend.select(q, k, order, order, positions, ratios, _TOKENS)

    def attend(self, selection: Tensor, int8: bool = False) -> Triple:
        return self.backend.forward(self.inputs, selection, self.layout, True, int8)


def _compare(what: str, got: Tensor, want: Tensor) -> None:
    got, want = got.float().cpu(), want.float().cpu()
    if not (error := float(got.dist(want) / want.norm())) <= _LARGEST_ERROR:
        raise ArithmeticError(f"{what} differs from PyTorch's by {error:.0%}")


def _check_forward(trial: _Trial) -> None:
    _compare("attention over all keys", trial.attend(trial.selection(1.0))[0], trial.exact)
    selection = trial.selection(_KEEP)
    counts = unpack(selection).sum(-1)
    _compare("the count of selected keys", counts, torch.full_like(counts, int(_KEEP * _TOKENS)))
    want = _REFERENCE.forward(trial.inputs, selection, trial.layout, True, False)[0]
    _compare("sparse attention", trial.attend(selection)[0], want)


def _check_generation(trial: _Trial) -> None:
    backend, layout, (q, k, v) = trial.backend, trial.layout, trial.inputs
    logits = k.transpose(1, 2) @ q[:, :32].permute(0, 2, 3, 1)
    order = backend.order_keys(q, logits, layout.keys, _TOKENS)
    if not order.sort().values.eq(torch.arange(_TOKENS, device=q.device)).all():
        raise ArithmeticError("the order by content loses keys")
    trial.inputs = q, *backend.arrange(k, v, order, layout)
    out = trial.attend(trial.selection(1.0), int8=True)[0]
    _compare("attention in INT8", out, trial.exact)
    doubling = torch.eye(q.shape[3], device=q.device).repeat(1, _HEADS, 1, 1)
    backend.repair(out, doubling, torch.zeros_like(doubling[:, :, :1]))
    _compare("the repair", out, 2 * trial.exact)


def _check_backward(trial: _Trial) -> None:
    outputs = trial.attend(selection := trial.selection(1.0))
    upstream = trial.upstream, torch.zeros_like(outputs[1])
    found = trial.backend.backward(upstream, outputs, trial.inputs, selection, trial.layout, True)
    for name, got, want in zip("qkv", found, trial.gradients, strict=True):
        _compare(f"the gradient of {name}", got, want)


_CHECKS: dict[Use, Callable[[_Trial], None]] = {
    Use.FORWARD: _check_forward,
    Use.GENERATION: _check_generation,
    Use.BACKWARD: _check_backward,
}


@functools.cache
def failure_of(
    backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_dim: int, use: Use
) -> str | None:
    """In one line, what goes wrong when `backend` is put to this `use`. None if nothing does."""

    def check() -> None:
        generator, shape = torch.Generator().manual_seed(0), (4, 1, _TOKENS, _HEADS, head_dim)
        both = torch.randn(2, *shape, generator=generator, device="cpu").to(device, dtype)
        for tensors in both:
            _CHECKS[use](_Trial(backend, tensors))

    # Another thread is outside the caller's autocast, inference mode and tracing.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(check).exception()
    if isinstance(error, torch.OutOfMemoryError):  # which says nothing of the kernels
        raise error
    if error is None:
        return None
    # A compiler's message ends with its cause.
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"the {backend.name} backend failed its check of {use.value}: {lines[-1].strip()[:300]}"

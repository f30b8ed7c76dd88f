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
from foveate.ops.head_orders import HEAD_STRETCHES, with_stretches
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

    def request(self, keep: float) -> tuple[Tensor, Tensor]:
        """The sampled keys, which are all of them, and each group's keep ratio."""
        order = self.layout.keys
        ratios = order.new_full((1, _HEADS, len(order) // GROUP), keep, dtype=torch.float32)
        return torch.arange(_TOKENS, dtype=torch.int32, device=order.device), ratios

    def selection(self, keep: float) -> Tensor:
        (q, k, _), order = self.inputs, self.layout.keys
        return self.backend.select(q, k, order, order, *self.request(keep), _TOKENS)

    def check_sparse(self, selection: Tensor, out: Tensor) -> None:
        """For a selection at `_KEEP`, and attention's output over it."""
        counts = unpack(selection).sum(-1)
        wanted = torch.full_like(counts, int(_KEEP * _TOKENS))
        _compare("the count of selected keys", counts, wanted)
        want = _REFERENCE.forward(self.inputs, selection, self.layout, True, False)[0]
        _compare("sparse attention", out, want)

    def attend_few(self) -> Tensor:
        return self.backend.attend_few(self.inputs, self.layout, False)

    def attend(self, selection: Tensor) -> Triple:
        return self.backend.forward(self.inputs, selection, self.layout, True, False)


def _compare(what: str, got: Tensor, want: Tensor) -> None:
    got, want = got.float().cpu(), want.float().cpu()
    if not (error := float(got.dist(want) / want.norm())) <= _LARGEST_ERROR:
        raise ArithmeticError(f"{what} differs from PyTorch's by {error:.0%}")


def _check_forward(trial: _Trial) -> None:
    _compare("attention over all keys", trial.attend(trial.selection(1.0))[0], trial.exact)
    _compare("attention of a few queries", trial.attend_few(), trial.exact)
    selection = trial.selection(_KEEP)
    trial.check_sparse(selection, trial.attend(selection)[0])


def _check_generation(trial: _Trial) -> None:
    backend, (q, k, v) = trial.backend, trial.inputs
    stretches = torch.arange(_HEADS, device=q.device) * (len(HEAD_STRETCHES) - 1)
    layout = trial.layout = with_stretches(trial.layout, _GRID, stretches)
    logits = k.transpose(1, 2) @ q[:, :32].permute(0, 2, 3, 1)
    order = backend.order_keys(q, logits, layout.queries, _TOKENS)
    if not order.sort().values.eq(torch.arange(_TOKENS, device=q.device)).all():
        raise ArithmeticError("the order by content loses keys")
    trial.inputs = q, *backend.arrange(k, v, order, layout)
    out = backend.select_and_attend(trial.inputs, layout, *trial.request(1.0), True)[1]
    _compare("attention in INT8", out, trial.exact)
    selection, sparse = backend.select_and_attend(trial.inputs, layout, *trial.request(_KEEP), True)
    trial.check_sparse(selection, sparse)
    want = trial.exact.to(q.device, copy=True)
    backend.repair(out, q, *backend.fit_repair(q, q))
    _REFERENCE.repair(want, q, *_REFERENCE.fit_repair(q, q))
    _compare("the repair", out, want)


def _check_backward(trial: _Trial) -> None:
    outputs = trial.attend(selection := trial.selection(1.0))
    upstream = trial.upstream, torch.zeros_like(outputs[1])
    found = trial.backend.backward(upstream, outputs, trial.inputs, selection, trial.layout, True)
    for name, got, want in zip("qkv", found, trial.gradients, strict=True):
        _compare(f"the gradient of {name}", got, want)


def _check_blocks(trial: _Trial) -> None:
    """For a backend that chooses its own keys. With all of them, it must be exact."""
    _compare("attention over all keys", trial.attend(trial.selection(1.0))[0], trial.exact)
    if not trial.attend(trial.selection(_KEEP))[0].isfinite().all():
        raise ArithmeticError("sparse attention is not finite")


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
            (_CHECKS[use] if backend.selects_single_keys else _check_blocks)(
                _Trial(backend, tensors)
            )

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

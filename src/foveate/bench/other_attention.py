"""Other attention kernels in place of a pipeline's self-attention, as peers in the video benchmark.

They run inside one operator, so compiled blocks are compiled once for all of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from foveate.integrations.apply import attach
from foveate.ops.dense import dense_attention
from foveate.policy.config import Config
from foveate.runtime.model import Variant


@dataclass
class Excluded:
    """Spans of a GPU's time that are not counted against a peer."""

    spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = field(default_factory=list)

    @contextmanager
    def span(self) -> Iterator[None]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield
        end.record()
        self.spans.append((start, end))

    @property
    def seconds(self) -> float:
        return sum(start.elapsed_time(end) for start, end in self.spans) / 1000


Kernel = Callable[[Tensor, Tensor, Tensor, Excluded], Tensor]
"""Attention of q, k and v, `[batch, tokens, heads, head_dim]`."""

_ATTEND: ContextVar[Callable[[Tensor, Tensor, Tensor], Tensor]] = ContextVar("other_attention")


def second_exact_kernel(q: Tensor, k: Tensor, v: Tensor, _: Excluded) -> Tensor:
    """Another exact attention kernel, whose rounding differs from `dense_attention`'s here."""
    has_cudnn = q.is_cuda and q.dtype != torch.float32
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if has_cudnn else SDPBackend.MATH):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v).transpose(1, 2)


def sol(tau: float, q: Tensor, k: Tensor, v: Tensor, _: Excluded | None = None) -> Tensor:
    """comfy-kitchen's Sol, at the other defaults of ComfyUI's Model Sparse Attention node."""
    from comfy_kitchen import sol_attn

    return sol_attn(q, k, v, tau=tau, token_aug=256)


def spark(keep: float, q: Tensor, k: Tensor, v: Tensor, excluded: Excluded) -> Tensor:
    """comfy-kitchen's Spark. The time in which it orders the keys is not counted.

    That step calls `torch.linalg.eigh`, which in some releases of PyTorch takes longer than dense
    attention. So the speed that is reported for Spark is an upper bound.
    """
    from comfy_kitchen.backends import cuda

    with excluded.span():
        order = cuda.sol_key_order(q, k)
    return cuda.sol_attn(q, k, v, topk_ratio=keep, order=order)


@torch.library.custom_op("foveate::other_attention", mutates_args=())
def _attend(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
    if key_mask is not None:
        raise ValueError("the benchmark gives other kernels no attention mask")
    return _ATTEND.get()(q, k, v).contiguous()


@_attend.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


@contextmanager
def replacing_attention(kernel: Kernel, dense_share: float, pipeline: Any) -> Iterator[Excluded]:
    """`kernel` serves the steps after the first `dense_share` of them."""
    excluded = Excluded()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scheduler = pipeline.scheduler
        if (scheduler.step_index or 0) < dense_share * len(scheduler.timesteps):
            return dense_attention(q, k, v)
        return kernel(q, k, v, excluded)

    token = _ATTEND.set(attend)
    try:
        with attach(pipeline, Config(dispatch="dense"), variant=Variant(dense=_attend)):
            yield excluded
    finally:
        _ATTEND.reset(token)

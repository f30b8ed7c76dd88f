"""Dense attention, by the fastest kernel that PyTorch has."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from foveate.ops.state import State

_ATEN = torch.ops.aten
_FAST = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
_OTHERS = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


def fastest_dense() -> AbstractContextManager[object]:
    """A context in which PyTorch tries cuDNN first, which on Hopper beats FlashAttention-2."""
    return sdpa_kernel([*_FAST, *_OTHERS], set_priority=True)


def logit_bias(key_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What to add to the logits for a mask of bools, or of weights."""
    return key_mask.float().log().to(dtype).clamp(min=torch.finfo(dtype).min)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
    if key_mask is not None and key_mask.is_floating_point():
        key_mask = logit_bias(key_mask, q.dtype)
    mask = None if key_mask is None else key_mask[:, None, None, :]
    q, k, v = _by_head(q, k, v)
    return scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """`[batch, tokens, heads, head_dim]` in and out. `key_mask` is bool `[batch, keys]`."""
    with fastest_dense():
        return _sdpa(q, k, v, key_mask)


def attention_of_few(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
    """`dense_attention` for so few queries that only dividing the keys fills a GPU.

    FlashAttention-2 does that.
    """
    with sdpa_kernel([*reversed(_FAST), *_OTHERS], set_priority=True):
        return _sdpa(q, k, v, key_mask)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def gives_states(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether PyTorch has a fast kernel for these that also yields the log-sum-exp."""
    if q.device.type == "cpu":
        return True
    q, k, v = (x.detach().requires_grad_() for x in _by_head(q, k, v))
    with torch.enable_grad(), fastest_dense():
        return q.is_cuda and can_use_cudnn_attention(SDPAParams(q, k, v, None, 0.0, False, False))


def dense_state(q: Tensor, k: Tensor, v: Tensor) -> State:
    """The state over all of k, where `gives_states`. Its gradients come from `dense_gradients`."""
    if q.is_cuda:
        out, lse, *_ = _ATEN._scaled_dot_product_cudnn_attention(*_by_head(q, k, v), None, True)
    else:
        out, lse = _ATEN._scaled_dot_product_flash_attention_for_cpu(*_by_head(q, k, v))
    return State(*_by_head(out, lse.reshape(out.shape[:3])))


def dense_gradients(
    d_out: Tensor, total: State, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What these keys add to the gradients of `total`, a state over them and any others."""
    call = _by_head(*(x.contiguous() for x in (d_out, q, k, v, total.out)))
    lse = total.lse.transpose(1, 2).contiguous()
    if q.is_cuda:
        unused = lse.new_empty((), dtype=torch.int64)  # dropout's seed and offset
        found = _ATEN._scaled_dot_product_cudnn_attention_backward(
            *call,
            lse[..., None],
            unused,
            unused,
            None,
            None,
            None,
            q.shape[1],
            k.shape[1],
            0.0,
            False,
        )
    else:
        found = _ATEN._scaled_dot_product_flash_attention_for_cpu_backward(*call, lse, 0.0, False)
    dq, dk, dv = _by_head(*found)
    return dq, dk, dv

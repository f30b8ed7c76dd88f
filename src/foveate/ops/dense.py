"""Dense attention, by the fastest kernel that PyTorch has."""

from contextlib import AbstractContextManager

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


def fastest_dense() -> AbstractContextManager[object]:
    """A context in which PyTorch tries cuDNN first, which on Hopper beats FlashAttention-2."""
    return sdpa_kernel(
        [
            SDPBackend.CUDNN_ATTENTION,
            SDPBackend.FLASH_ATTENTION,
            SDPBackend.EFFICIENT_ATTENTION,
            SDPBackend.MATH,
        ],
        set_priority=True,
    )


def dense_attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
    """`[batch, tokens, heads, head_dim]` in and out. `key_mask` is bool `[batch, keys]`."""
    mask = None if key_mask is None else key_mask[:, None, None, :]
    with fastest_dense():
        out = scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attn_mask=mask
        )
    return out.transpose(1, 2)

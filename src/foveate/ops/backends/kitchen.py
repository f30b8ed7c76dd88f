"""The backend that runs comfy-kitchen's `sol_attn`, which comes with ComfyUI and needs no Triton.

That kernel attends to whole blocks of 64 keys, which it chooses itself, and estimates the other
blocks from their means. So a selection only tells it how many keys to keep. Foveate gives it the
tokens in the cube order, where a block is compact in the video.
"""

import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.ops.backends.interface import AttentionBackend, KernelCosts
from foveate.ops.backends.pytorch import ReferenceBackend
from foveate.ops.bits import pack, unpack
from foveate.ops.dense import logit_bias
from foveate.ops.order import Layout
from foveate.ops.state import Triple

_BLOCK = 64
_OLDEST = "0.2.44"
_HIDDEN = -1e4  # a logit bias that the kernel can still scale


def _kitchen() -> Any:
    return importlib.import_module("comfy_kitchen")


class KitchenBackend(ReferenceBackend):
    """For generation in one process. It gives no log-sum-exp, and has no backward pass."""

    name, title = "kitchen", "backend for comfy-kitchen's kernel"
    has_backward, is_fast_on_gpu, selects_single_keys = False, True, False
    backward = AttentionBackend.backward

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        advice = f"(update ComfyUI, or pip install 'comfy-kitchen>={_OLDEST}')"
        try:
            kitchen = _kitchen()
        except Exception as error:  # a broken installation may raise anything
            return ImportError(f"comfy-kitchen cannot be imported: {error} {advice}")
        if not hasattr(kitchen, "sol_attn_is_available"):
            return ImportError(f"this comfy-kitchen has no sparse attention {advice}")
        if device.type != "cuda":  # where comfy-kitchen runs its own slow reference
            return None if head_dim == 128 else ValueError("it takes only a head size of 128")
        if dtype not in (torch.float16, torch.bfloat16):
            return TypeError(f"comfy-kitchen's kernel takes bfloat16 or float16, not {dtype}")
        if not kitchen.sol_attn_is_available(device, head_dim):
            return ValueError(f"comfy-kitchen has no kernel for this GPU and head size {head_dim}")
        return None

    def costs(self, head_dim: int) -> KernelCosts:
        return KernelCosts(per_key=1.5, int8_saving=0.0, backward_fixed=0.0, backward_per_key=0.0)

    def costs_without_wgmma(self, head_dim: int) -> KernelCosts:
        return self.costs(head_dim)._replace(per_key=0.94)

    def select(
        self,
        q: Tensor,
        k: Tensor,
        query_order: Tensor,
        key_order: Tensor,
        positions: Tensor,
        keep: Tensor,
        keys: int,
    ) -> Tensor:
        """As many of the first keys as the heads keep on average."""
        count = (keep[..., 0].mean() * keys).round().clamp(min=1)
        row = pack(torch.arange(len(key_order), device=k.device) < count)
        return row.expand(*keep.shape, -1)

    def select_weighted(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor
    ) -> Tensor:
        q, k, _ = inputs
        return self.select(q, k, *layout[:2], positions, keep, layout.video(k).shape[1])

    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        q, k, v = inputs
        keys, out = layout.video(k).shape[1], q.new_empty(q.shape)
        keep = int(unpack(selection[0, 0, 0]).sum()) / keys
        rows = layout.queries[: min(keys, q.shape[1])].long()
        out.index_copy_(1, rows, _attend_video(q.index_select(1, rows), k, v, layout, keep, tail))
        if len(layout.queries) > len(layout.keys):
            text = slice(layout.text_start, layout.text_start + k.shape[1] - keys)
            out[:, text] = self.attend_few((q[:, text], k, v), layout, padded=True)
        unknown = out.new_full(out.shape[:3], torch.nan, dtype=torch.float32)
        return out, unknown, unknown.clone()

    def repair(self, out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
        by_sample = out.transpose(1, 2), q.transpose(1, 2), weights.to(q.dtype), biases.to(q.dtype)
        for own, queries, own_weights, own_biases in zip(*by_sample, strict=True):
            own.add_(torch.baddbmm(own_biases, queries, own_weights))


def _attend_video(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, keep: float, tail: bool
) -> Tensor:
    """For queries in the token order. Any text goes first, in blocks that are always exact."""
    rows, options = layout.keys[: layout.video(k).shape[1]], dict[str, object]()
    video_blocks, exact_blocks, hidden = -(-len(rows) // _BLOCK), 0, None
    if (mask := layout.text_mask) is not None:
        text = torch.arange(mask.shape[1], dtype=rows.dtype, device=rows.device) + layout.text_start
        filler = -len(text) % _BLOCK
        mask = pad(pad(mask.float(), (0, filler)), (0, len(rows)), value=1.0)
        rows, hidden = torch.cat([text, rows[:1].expand(filler), rows]), mask == 0
        exact_blocks = (len(text) + filler) // _BLOCK
        bias = logit_bias(mask, torch.float32).clamp(min=_HIDDEN)
        options = {"key_bias": bias, "q_offset": exact_blocks * _BLOCK}
    k, v = k.index_select(1, rows), v.index_select(1, rows)
    if hidden is not None:  # such keys may hold anything
        for x in (k, v):
            x[:, : exact_blocks * _BLOCK].masked_fill_(
                hidden[:, : exact_blocks * _BLOCK, None, None], 0
            )
    if keep >= 1:
        exact_blocks, keep = exact_blocks + video_blocks, 0.0
    return _kitchen().sol_attn(
        q, k, v, sink_blocks=[0, exact_blocks], topk_ratio=keep, tail=tail, **options
    )

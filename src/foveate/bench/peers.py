"""Other people's block-sparse kernels.

They get their best case: tokens already in cube order, contiguous, cut to whole blocks, and blocks
chosen outside the timing.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from foveate.bench.contenders import Case, Contender, Inputs, masked
from foveate.kernels import GROUP


def _order(case: Case) -> Tensor:
    return case.layout.keys[: case.inputs[0].shape[1] // GROUP * GROUP].long()


def _arranged(case: Case) -> Inputs:
    q, k, v = (x[:, _order(case)].transpose(1, 2).contiguous().transpose(1, 2) for x in case.inputs)
    return q, k, v


def _heads_first(kernel: Callable[..., Any]) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    return lambda *inputs: kernel(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def _best_blocks(inputs: Inputs, size: int, keep: float) -> Tensor:
    """bool `[batch, heads, blocks, blocks]`, by the products of the blocks' means."""
    q, k = (
        x.transpose(1, 2).unflatten(2, (-1, size)).mean(3, dtype=torch.float32) for x in inputs[:2]
    )
    best = (q @ k.mT).topk(max(1, round(keep * k.shape[2]))).indices
    return q.new_zeros(*q.shape[:3], k.shape[2], dtype=torch.bool).scatter_(-1, best, True)


def _lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's count of true blocks, and their sorted indices first."""
    return blocks.sum(-1, dtype=torch.int32), blocks.byte().argsort(
        dim=-1, descending=True, stable=True
    ).int()


def _of_blocks(case: Case, inputs: Inputs, blocks: Tensor, kernel: Callable[..., Any]) -> Contender:
    size = inputs[0].shape[1] // blocks.shape[-1]
    mask = blocks[0, -1, case.positions // size].repeat_interleave(size, 1)
    expect = functools.partial(masked, mask=mask)
    share = int(blocks.count_nonzero()) / blocks.numel()
    return Contender(inputs, _heads_first(kernel), case.positions, expect, share)


def _flex(mask: BlockMask) -> Callable[..., Any]:
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        # Each shape compiles again; past the default limit it would run uncompiled, and slowly.
        with torch._dynamo.config.patch(recompile_limit=256):
            return compiled(q, k, v, block_mask=mask)

    return run


def flex_blocks(case: Case, keep: float) -> Contender:
    inputs = _arranged(case)
    blocks = _best_blocks(inputs, GROUP, keep)
    mask = BlockMask.from_kv_blocks(*_lists(torch.zeros_like(blocks)), *_lists(blocks), GROUP)
    return _of_blocks(case, inputs, blocks, _flex(mask))


def flex_window(case: Case, keep: float) -> Contender:
    """A 3D window around each query, shifted inward at the edges, that holds about `keep`."""
    order = _order(case)
    sides = torch.tensor(case.grid, device=order.device)[:, None]
    span = (sides * keep ** (1 / 3)).round().clamp(min=1).int()
    place = torch.stack(torch.unravel_index(order, case.grid)).int()
    low = torch.minimum((place - span // 2).clamp(min=0), sides - span).int()
    (t, h, w), (t0, h0, w0), (t1, h1, w1) = (
        [*map(torch.clone, x)] for x in (place, low, low + span)
    )

    def inside(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        in_time = (t0[query] <= t[key]) & (t[key] < t1[query])
        in_height = (h0[query] <= h[key]) & (h[key] < h1[query])
        return in_time & in_height & (w0[query] <= w[key]) & (w[key] < w1[query])

    least, most = place.view(3, 1, -1, GROUP).aminmax(dim=3)
    earliest, latest = low.view(3, -1, 1, GROUP).aminmax(dim=3)
    touched = ((most >= earliest) & (least < latest + span[..., None])).all(0)[None, None]
    full = ((least >= latest) & (most < earliest + span[..., None])).all(0)[None, None]
    mask = BlockMask.from_kv_blocks(*_lists(touched & ~full), *_lists(full), GROUP, inside)
    allowed = inside(0, 0, case.positions[:, None], torch.arange(len(order), device=order.device))
    expect = functools.partial(masked, mask=allowed)
    share = float(span.prod() / sides.prod())
    return Contender(_arranged(case), _heads_first(_flex(mask)), case.positions, expect, share)


def vsa(case: Case, keep: float, function: str) -> Contender:
    """VSA's 64×64 blocks, by `function` of the fastvideo-kernel package."""
    kernel = getattr(importlib.import_module("fastvideo_kernel.block_sparse_attn"), function)
    inputs = _arranged(case)
    blocks = _best_blocks(inputs, 64, keep)
    counts, indices = _lists(blocks)
    sizes = counts.new_full(blocks.shape[-1:], 64)
    return _of_blocks(case, inputs, blocks, lambda *x: kernel(*x, indices, counts, sizes)[0])

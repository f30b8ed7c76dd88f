"""Keys in an order by content, in which a cube holds keys that the queries see alike.

The tail stands in for a cube's keys by their mean, so it errs less in such an order. A key is
described by its logits under a few sampled queries. Each long run of the token order is then halved
again and again, at the median of the direction in which those logits vary most.

Attention does not depend on the order of its keys, so each head's keys and values are simply moved
to other rows, and the kernels run unchanged.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels import CUBE, POWER_STEPS, RUN
from foveate.ops.backends import kernel_module, resolve
from foveate.ops.order import Layout, spread_once
from foveate.ops.reference import wide

QUERIES = 32
"""How many describe a key."""


def content_order(q: Tensor, k: Tensor, layout: Layout, backend: str) -> Tensor:
    """int32 `[batch, heads, video keys]`: the row of k that each head has at each position."""
    video = layout.video(q)
    count = video.shape[1]
    rows = spread_once(q.device, QUERIES, count)
    sampled = video.index_select(1, rows) * q.shape[-1] ** -0.5
    sampled = pad(sampled, (0, 0, 0, 0, 0, QUERIES - count)) if count < QUERIES else sampled
    logits = k.transpose(1, 2) @ sampled.permute(0, 2, 3, 1)
    if resolve(backend, q.device, q.dtype, q.shape[-1]) != "reference":
        with torch.cuda.device_of(q):
            return kernel_module("content").order_by(logits.contiguous(), layout.keys, count)[0]
    order, size = layout.keys[:count].expand(*logits.shape[:2], -1), RUN
    while size > CUBE:
        order, size = _halved(wide(logits), order, size), size // 2
    return order


def _halved(logits: Tensor, order: Tensor, size: int) -> Tensor:
    """`order`, with each run of `size` sorted along its main direction."""
    count = order.shape[2]
    real = torch.arange(count + -count % size, device=order.device).view(-1, size, 1) < count
    x = logits.take_along_dim(order[..., None].long(), 2)
    x = pad(x, (0, 0, 0, -count % size)).unflatten(2, (-1, size))
    x = (x - x.sum(3, keepdim=True) / real.sum(1, keepdim=True)) * real
    spread = x.mT @ x
    direction = spread.take_along_dim(spread.diagonal(0, 3, 4).argmax(-1)[..., None, None], 4)
    for _ in range(POWER_STEPS):
        direction = spread @ (direction / direction.abs().amax(3, keepdim=True).clamp(min=1e-30))
    along = (x @ direction).nan_to_num().masked_fill(~real, torch.inf)[..., 0]
    runs = pad(order, (0, -count % size)).unflatten(2, (-1, size))
    return runs.take_along_dim(along.argsort(stable=True), 3).flatten(2)[..., :count]


def arranged(
    k: Tensor, v: Tensor, order: Tensor, layout: Layout, backend: str
) -> tuple[Tensor, Tensor]:
    """k and v, moved so that the layout's own order finds them in `order`. Text stays."""
    if resolve(backend, k.device, k.dtype, k.shape[-1]) != "reference":
        text_start = 0 if layout.text_mask is None else layout.text_start
        with torch.cuda.device_of(k):
            return kernel_module("content").arranged(k, v, order, layout.keys, text_start)
    rows, places = order.mT[..., None].long(), layout.keys[: order.shape[2]].long()
    k, v = (x.index_copy(1, places, x.take_along_dim(rows, 1)) for x in (k, v))
    return k, v

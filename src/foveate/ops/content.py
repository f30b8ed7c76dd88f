"""Keys in an order by content, in which a cube holds keys that the queries see alike.

The tail stands in for a cube's keys by their mean, so it errs less in such an order. A key is
described by its logits under a few sampled queries. Each long run of the token order is then halved
again and again, at the median of the direction in which those logits vary most.

Attention does not depend on the order of its keys, so each head's keys and values are simply moved
to other rows, and the kernels run unchanged.
"""

from torch import Tensor
from torch.nn.functional import pad

from foveate.ops.backends import AttentionBackend
from foveate.ops.order import Layout, spread_once

QUERIES = 32
"""How many describe a key."""


def content_order(q: Tensor, k: Tensor, layout: Layout, backend: AttentionBackend) -> Tensor:
    """int32 `[batch, heads, video keys]`: which of the video's keys a head has at each position.

    A head's runs are those of the order that its queries have. Keys are counted from the video's
    start, so that CFG branches can share the result when their texts differ in length.
    """
    video = layout.video(q)
    count = video.shape[1]
    rows = spread_once(q.device, QUERIES, count)
    sampled = video.index_select(1, rows) * q.shape[-1] ** -0.5
    sampled = pad(sampled, (0, 0, 0, 0, 0, QUERIES - count)) if count < QUERIES else sampled
    logits = k.transpose(1, 2) @ sampled.permute(0, 2, 3, 1)
    rows = backend.order_keys(q, logits, layout.queries, count)
    return rows - layout.video_start if layout.video_start else rows


def in_content_order(
    k: Tensor, v: Tensor, order: Tensor, layout: Layout, backend: AttentionBackend
) -> tuple[Tensor, Tensor]:
    """k and v, moved so that the layout's own order of keys finds them in the `content_order`."""
    rows = order + layout.video_start if layout.video_start else order
    return backend.arrange(k, v, rows, layout)

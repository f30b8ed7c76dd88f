"""The run-time check: a few groups' sparse outputs beside exact attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.dense import dense_attention
from foveate.ops.order import Layout, spread
from foveate.ops.selection import select
from foveate.ops.sparse import attend

_GROUPS = 8


@torch.library.custom_op("foveate::probe", mutates_args=("squares",))
def probe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    order: Tensor,
    ladder: Sequence[float],
    tail: bool,
    backend: str,
    turn: Tensor,
    squares: Tensor,
) -> None:
    """Add to `squares` `[1 + len(ladder), heads]` the exact output's squared norm, then the
    squared error at each share of keys in `ladder`.

    `turn`, on the CPU, chooses the groups, and a negative one skips the check. It is a tensor so
    that compiled blocks need no second graph for the steps that are checked.
    """
    if int(turn) < 0:
        return
    groups = spread(_GROUPS, k.shape[1] // GROUP, q.device, int(turn))
    sampled = q[:, order.view(-1, GROUP)[groups].flatten()]
    exact = dense_attention(sampled, k, v).float()

    # Each rung gets its own copy of the groups, so one call tries them all.
    copies = sampled.repeat(1, len(ladder), 1, 1)
    layout = Layout(torch.arange(copies.shape[1], dtype=torch.int32, device=q.device), order)
    keep = torch.cat([exact.new_full(groups.shape, share) for share in ladder])
    selection = select(copies, k, layout, keep, backend)
    out = attend(copies, k, v, selection, layout, tail, backend).out.unflatten(1, (len(ladder), -1))
    terms = torch.cat([exact[:, None], out - exact[:, None]], 1)
    squares += terms.square().sum((0, 2, 4)).to(squares.device)


@probe.register_fake
def _(*_: Any) -> None:
    return None

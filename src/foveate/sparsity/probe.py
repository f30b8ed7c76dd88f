"""The run-time check: a few groups' sparse outputs beside exact attention."""

import torch
from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.dense import dense_attention
from foveate.ops.order import Layout, key_mask, spread
from foveate.ops.sparse import attend
from foveate.sparsity.site import Sight

_GROUPS = 8
PROBED = _GROUPS * GROUP


def sampled_groups(layout: Layout, turn: int) -> tuple[Tensor, Tensor]:
    """A few of the video's groups, other ones at each `turn`, and their rows `[groups, GROUP]`."""
    groups = spread(_GROUPS, layout.keys.shape[0] // GROUP, layout.keys.device, turn)
    return groups, layout.queries.view(-1, GROUP)[groups]


def probe(sight: Sight, shares: tuple[float, ...], tail: bool, turn: int) -> Tensor:
    """`[1 + shares, heads]`: the exact output's squared norm, then each share's squared error."""
    q, k, v, layout, selector, heads = sight
    groups, rows = sampled_groups(layout, turn)
    sampled = q[:, rows.flatten().clamp(min=0)]
    exact = dense_attention(
        sampled, k, v, key_mask(layout.text_mask, layout.text_start, k.shape[1])
    ).float()

    # Each share gets its own copy of the groups, so one call tries them all.
    copies = sampled.repeat(1, len(shares), 1, 1)
    order = torch.arange(copies.shape[1], dtype=torch.int32, device=q.device)
    selection = selector.try_shares(q, k, layout, groups, shares).flatten(2, 3)
    state = attend(copies, k, v, selection, layout._replace(queries=order), tail, selector.backend)
    errors = state.out.unflatten(1, (len(shares), -1)) - exact[:, None]
    squares = torch.cat([exact[:, None], errors], 1).square().sum((0, 4))
    return heads.total((squares * (rows.flatten() >= 0)[:, None]).sum(1).float(), 1)

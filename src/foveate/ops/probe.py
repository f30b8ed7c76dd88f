"""Sparse attention of a few groups of queries, beside exact attention."""

import torch
from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.order import Layout, first_rows, in_groups, rows_by_head, spread_once
from foveate.ops.placement import View
from foveate.ops.reference import wide
from foveate.ops.sparse import attend, attend_in_int8

_GROUPS = 8


def rows_of(layout: Layout, groups: Tensor) -> Tensor:
    """`[..., groups, GROUP]`: the rows of these groups of queries."""
    return in_groups(layout.queries)[..., groups, :]


def sampled_groups(layout: Layout, turn: int, count: int = _GROUPS) -> tuple[Tensor, Tensor]:
    """A few of the video's groups, other ones at each `turn`, and their `rows_of`."""
    groups = spread_once(layout.keys.device, count, layout.keys.shape[0] // GROUP, turn)
    return groups, rows_of(layout, groups)


def try_selections(
    view: View, rows: Tensor, selections: Tensor, tail: bool, int8: bool = False
) -> Tensor:
    """`[1 + selections, batch, rows, heads, d]`: the exact output, then each selection's error.

    `selections` is `[batch, heads, selections, groups, words]`. Rows of padding are zero. With
    `int8`, what INT8 changes in each selection's output follows.
    """
    q, k, v, layout, selector, _ = view
    rows = rows.flatten(-2)
    sampled = rows_by_head(q, rows).transpose(1, 2)
    exact = wide(selector.backend.attend_few((sampled, k, v), layout, padded=True))

    # Each selection gets its own copy of the groups, so one call tries them all.
    copies = sampled.repeat(1, selections.shape[2], 1, 1)
    layout = layout._replace(queries=first_rows(q.device, copies.shape[1]))
    call = copies, k, v, selections.flatten(2, 3), layout, tail, selector.backend

    def by_selection(x: Tensor) -> Tensor:
        return x.unflatten(1, (selections.shape[2], -1)).movedim(1, 0)

    out = wide(attend(*call).out)
    errors = [by_selection(out) - exact]
    if int8:
        errors.append(by_selection(attend_in_int8(*call) - out))
    return torch.cat([exact[None], *errors]) * torch.atleast_2d(rows >= 0).T[..., None]


def squared_errors(view: View, rows: Tensor, selections: Tensor, tail: bool) -> Tensor:
    """`[1 + selections, heads]`: the squared norms of what `try_selections` gives."""
    squares = try_selections(view, rows, selections, tail).square().sum((1, 2, 4))
    return view.heads.widen(squares.float(), 1)


def probe(view: View, shares: tuple[float, ...], tail: bool, turn: int) -> Tensor:
    """`[1 + shares, heads]`: the exact output's squared norm, then each share's squared error."""
    groups, rows = sampled_groups(view.layout, turn)
    selections = view.selector.try_shares(view[:3], view.layout, groups, shares)
    return squared_errors(view, rows, selections, tail)

"""The profiler: how sparse each head is, and how well its keys are chosen, on sampled queries."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.bits import unpack
from foveate.ops.order import STRETCHES, Layout
from foveate.ops.placement import View
from foveate.ops.probe import probe, sampled_groups, squared_errors
from foveate.ops.reference import chunks, without_autocast
from foveate.ops.selector import GROUPS, Selector

SHARES = (0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.22, 0.33, 0.5, 0.75)
"""The shares of keys at which a profile is measured. Stored profiles depend on them."""

_CRITICAL_MASS = 0.9
_QUERIES_APART = 16
_NEGLIGIBLE = 1e-6  # a relative squared error


class Profile(NamedTuple):
    """Each field is `[rows, heads]`, with a row for each of `SHARES` unless it says otherwise.

    Masses and shares are of the video's keys alone.

    Attributes:
        sparsity: one row: the share of keys beyond the fewest that hold 90% of a query's mass.
        held: the attention mass of the selected keys.
        best: the most mass that as many keys could hold for the group.
        sharing: for each larger size of `GROUPS`, the block's squared error at the smallest size
            over that at this one. It is the same for all heads.
        squares: as `probe` gives them, over the block's squared norm.
        orders: for each of `STRETCHES`, the same squared error at one share of keys.
    """

    sparsity: Tensor
    held: Tensor
    best: Tensor
    sharing: Tensor
    squares: Tensor
    orders: Tensor

    @classmethod
    def of(cls, packed: Tensor) -> Self:
        return cls(*packed.split(_ROWS, -2))


_ROWS = (1, len(SHARES), len(SHARES), len(GROUPS) - 1, 1 + len(SHARES), len(STRETCHES))
ROWS = sum(_ROWS)


def measure(view: View, others: Sequence[Layout], keep: float, tail: bool, turn: int) -> Tensor:
    """A `Profile` of one video of the batch, packed as `[ROWS, heads]`.

    Sharing and orders are measured at `keep`. `others` has a layout for each of `STRETCHES`.
    """
    one = turn % view.q.shape[0], None
    q, k, v, layout, selector, heads = view
    if (mask := layout.text_mask) is not None:
        layout, *others = (each._replace(text_mask=mask[one]) for each in (layout, *others))
    view = View(q[one], k[one], v[one], layout, selector, heads)
    plain = view._replace(selector=selector._replace(group=GROUP))
    squares = _relative(probe(view, SHARES, tail, turn))
    orders = [probe(plain._replace(layout=other), (keep,), tail, turn) for other in others]
    masses = heads.widen(_masses(*view[:3], layout, plain.selector, turn), 1)
    sharing = _sharing(view, keep, tail, turn).expand(-1, masses.shape[1])
    return torch.cat([masses, sharing, squares, *(_relative(each)[1:] for each in orders)])


def _sharing(view: View, keep: float, tail: bool, turn: int) -> Tensor:
    """The errors of larger groups of queries that share a selection.

    Mass would mislead, since a selection can hold 95% of another's and have twice the error.
    """
    layout, selector = view.layout, view.selector
    groups, rows = sampled_groups(layout, turn)
    tried = [
        selector._replace(group=n).try_shares(view[:3], layout, groups, (keep,)) for n in GROUPS
    ]
    squares = _relative(squared_errors(view, rows, torch.cat(tried, 2), tail))
    errors = squares[1:].sum(1, keepdim=True) + _NEGLIGIBLE
    return errors[0] / errors[1:]


@without_autocast
def _masses(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, selector: Selector, turn: int
) -> Tensor:
    """The rows of a `Profile` before `sharing`."""
    groups, rows = sampled_groups(layout, turn)
    selections = selector.try_shares((q, k, v), layout, groups, SHARES)[0]
    tokens = layout.video(k).shape[1]
    real = (rows >= 0).to(q.dtype)
    parts = []
    for heads in chunks(q.shape[2], rows.numel() * tokens // 4, q.device):
        queries = q[0, rows.flatten().clamp(min=0), heads].transpose(0, 1) * q.shape[-1] ** -0.5
        keys = k[0, layout.keys[:tokens], heads].permute(1, 2, 0)
        weights = (queries @ keys).softmax(-1).unflatten(1, rows.shape)
        masses = (real[:, None] @ weights)[:, :, 0].float() / (rows >= 0).sum()
        chosen = unpack(selections[heads])[..., :tokens]
        held = (chosen * masses[:, None]).sum((2, 3))
        counts = chosen.sum(-1).mT
        best = masses.sort(descending=True).values.cumsum(-1).gather(-1, counts.clamp(min=1) - 1)
        some = weights[:, :, ::_QUERIES_APART].sort(descending=True).values.float().cumsum(-1)
        critical = ((some < _CRITICAL_MASS).sum(-1) + 1).clamp(max=tokens)
        counted = rows[:, ::_QUERIES_APART] >= 0
        sparsity = 1 - (critical * counted).sum((1, 2)) / counted.sum() / tokens
        parts.append(torch.cat([sparsity[:, None], held, best.sum(1)], 1))
    return torch.cat(parts).T


def _relative(squares: Tensor) -> Tensor:
    return squares / squares[0].sum().clamp(min=1e-30)

"""Attention states and their merge."""

from typing import NamedTuple

import torch
from torch import Tensor


class State(NamedTuple):
    """Attention over a subset of the keys.

    `out` is `[..., head_dim]` and `lse` is `[...]`, the natural log of the softmax denominator.
    The state of no keys has `out = 0` and `lse = -inf`.
    """

    out: Tensor
    lse: Tensor


def merge(*states: State) -> State:
    """The state of the union of disjoint sets of keys. Exact, in any order."""
    lses = torch.stack([state.lse for state in states])
    empty = lses.isneginf().all(0)
    # Softmax of nothing but -inf is NaN, and masking it afterwards would leave NaN gradients.
    lses = lses.masked_fill(empty, 0.0)
    outs = torch.stack([state.out for state in states])
    out = (lses.softmax(0).unsqueeze(-1) * outs).sum(0)
    return State(out.to(outs.dtype), lses.logsumexp(0).masked_fill(empty, -torch.inf))

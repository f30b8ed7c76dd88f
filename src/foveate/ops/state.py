"""Attention states and their merge."""

from typing import NamedTuple

import torch
from torch import Tensor

Triple = tuple[Tensor, Tensor, Tensor]
"""q, k and v; their gradients; or an output with its log-sum-exp and largest logits."""


class State(NamedTuple):
    """Attention over a subset of the keys.

    `out` is `[..., head_dim]` and `lse` is `[...]`, the natural log of the softmax denominator.
    The state of no keys has `out = 0` and `lse = -inf`.
    """

    out: Tensor
    lse: Tensor


def merge(first: State, *others: State) -> State:
    """The state of the union of disjoint sets of keys. Exact, in any order.

    The output has the type of the first, so a running total in float32 stays so.
    """
    out, lse = first
    for other in others:
        empty = lse.isneginf() & other.lse.isneginf()
        # -inf less -inf is NaN, and masking it afterwards would leave NaN gradients.
        own, added = lse.masked_fill(empty, 0.0), other.lse.masked_fill(empty, 0.0)
        weight = (added - own).sigmoid().unsqueeze(-1)
        out = out.to(weight.dtype).lerp(other.out.to(weight.dtype), weight)
        lse = own.logaddexp(added).masked_fill(empty, -torch.inf)
    return State(out.to(first.out.dtype), lse)

"""What one block's self-attention does in one forward pass, and the code that does it."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.attention import autocast_inputs
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid, layout_of
from foveate.ops.selection import keep_for_mass, select
from foveate.ops.sparse import attend
from foveate.sparsity.probe import probe


class Check(NamedTuple):
    """The arguments of `probe`."""

    ladder: tuple[float, ...]
    turn: Tensor
    squares: Tensor


class Plan(NamedTuple):
    """Whatever differs between blocks or steps is a tensor, so that they share compiled code.

    Attributes:
        keep: each head's share of keys `[heads]`, or None for dense attention.
        mass: raises `keep` to hold this share of the mass. The mean share is written to `kept`.
    """

    grid: Grid
    tail: bool
    backend: str
    keep: Tensor | None = None
    mass: float | None = None
    kept: Tensor | None = None
    check: Check | None = None

    def repeated(self) -> "Plan":
        """The plan for running the same pass again, which needs no second check."""
        if self.check is None:
            return self
        return self._replace(check=self.check._replace(turn=torch.full_like(self.check.turn, -1)))


def run(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Self-attention over `[batch, tokens, heads, head_dim]`."""
    q, k, v = autocast_inputs(q, k, v)
    if plan.keep is None and plan.check is None:
        return dense_attention(q, k, v)
    layout = layout_of(plan.grid, q.device)
    if (check := plan.check) is not None:
        inputs = q.detach(), k.detach(), v.detach()
        probe(
            *inputs, layout.keys, check.ladder, plan.tail, plan.backend, check.turn, check.squares
        )
    if plan.keep is None:
        return dense_attention(q, k, v)
    keep = plan.keep.to(q.device)
    if plan.mass is not None and plan.kept is not None:
        mass = keep.new_full((), plan.mass)
        keep = torch.maximum(
            keep, keep_for_mass(q.detach(), k.detach(), layout.keys, k.shape[1], mass)
        )
        plan.kept.copy_(keep.mean())
    selection = select(q, k, layout, keep[..., None], plan.backend)
    return attend(q, k, v, selection, layout, plan.tail, plan.backend).out

"""The operators through which a model's code, compiled or not, reaches a visit."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.ops.attention import autocast_inputs
from foveate.ops.dense import dense_attention
from foveate.ops.sparse import empty_outputs
from foveate.sparsity import tickets
from foveate.sparsity.visit import Visit


class Plan(NamedTuple):
    """Without a ticket, plain dense attention. With a `sink`, dense attention that is watched."""

    ticket: Tensor | None = None
    sink: Tensor | None = None


def plan_for(visit: Visit, device: torch.device) -> Plan:
    if visit.opaque:
        return Plan(tickets.issue(visit))
    return Plan() if visit.plain else Plan(tickets.issue(visit), torch.empty(1, device=device))


def run(plan: Plan, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
    """Self-attention over `[batch, tokens, heads, head_dim]`. A visit knows its own mask."""
    q, k, v = autocast_inputs(q, k, v)
    if plan.ticket is not None and plan.sink is None:
        return _forward(q, k, v, plan.ticket)[0]
    if plan.ticket is not None:
        _observe(q.detach(), k.detach(), v.detach(), plan.ticket, plan.sink)
    return dense_attention(q, k, v, key_mask)


@torch.library.custom_op("foveate::observe", mutates_args=("sink",), tags=tickets.TAGS)
def _observe(q: Tensor, k: Tensor, v: Tensor, ticket: Tensor, sink: Tensor) -> None:
    """It claims to write to `sink`, or else the compiler would drop it."""
    tickets.redeem(ticket).observe(q, k, v)


@_observe.register_fake
def _(*_: Any) -> None:
    return None


@torch.library.custom_op("foveate::visit", mutates_args=(), tags=tickets.TAGS)
def _forward(q: Tensor, k: Tensor, v: Tensor, ticket: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with torch.no_grad():
        return tickets.redeem(ticket).forward(q, k, v)


_forward.register_fake(empty_outputs)


@torch.library.custom_op("foveate::visit_backward", mutates_args=(), tags=tickets.TAGS)
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    peak: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ticket: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    return tickets.redeem(ticket).backward(d_out, out, lse, peak, q, k, v)


@_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = arguments[4:7]
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs)
    ctx.mark_non_differentiable(*output[1:])


def _gradients(ctx: Any, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(d_out, *ctx.saved_tensors), None


_forward.register_autograd(_gradients, setup_context=_save)

"""Attention over selected keys, the tail and text keys, as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from foveate.ops import reference
from foveate.ops.backends import BACKENDS, AttentionBackend
from foveate.ops.order import Layout
from foveate.ops.state import State
from foveate.ops.tracing import is_traced


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor,
    layout: Layout,
    tail: bool,
    backend: AttentionBackend,
) -> State:
    """Each group's state over its selected keys, the text keys and, with `tail`, all the others.

    The tail stands in for a cube's unselected keys by the mean key and mean value of the cube,
    counted once for each of them. Gradients flow through both means, and from the log-sum-exp.
    """
    run: Any = attend_forward
    if is_traced(q):
        run = forward_op
    elif wants_gradients(q, k, v):
        run = _Attend.apply
    out, lse, _ = run(q, k, v, selection, *layout, tail, backend.name)
    return State(out, lse)


def wants_gradients(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def attend_in_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor,
    layout: Layout,
    tail: bool,
    backend: AttentionBackend,
) -> Tensor:
    """The output of `attend`, with q and k rounded to INT8. It has no gradient."""
    run: Any = forward_op if is_traced(q) else attend_forward
    return run(q, k, v, selection, *layout, tail, backend.name, True)[0]


def attend_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    text_mask: Tensor | None,
    text_start: int,
    tail: bool,
    backend_name: str,
    int8: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The state, and each query's largest logit, by which the backward kernels bound their sums."""
    layout = Layout(query_order, key_order, text_mask, text_start)
    needed = len(q), q.shape[2], layout.groups, len(key_order) // 32
    if selection.shape != needed:  # the kernels would read out of bounds
        raise ValueError(f"the selection has the shape {tuple(selection.shape)}, not {needed}")
    return BACKENDS[backend_name].forward((q, k, v), selection, layout, tail, int8)


forward_op = torch.library.custom_op("foveate::attend", attend_forward, mutates_args=())


@forward_op.register_fake
def empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = reference.wide(q.new_empty(q.shape[:3]))
    return q.new_empty(q.shape), lse, torch.empty_like(lse)


def attend_backward(
    d_out: Tensor,
    d_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    peak: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    text_mask: Tensor | None,
    text_start: int,
    tail: bool,
    backend_name: str,
) -> tuple[Tensor, Tensor, Tensor]:
    assert query_order.ndim == 1, "the backward kernels take one order for all heads"
    layout = Layout(query_order, key_order, text_mask, text_start)
    backend = BACKENDS[backend_name]
    return backend.backward((d_out, d_lse), (out, lse, peak), (q, k, v), selection, layout, tail)


backward_op = torch.library.custom_op("foveate::attend_backward", attend_backward, mutates_args=())


@backward_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = arguments[5:8]
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:10]
    ctx.mark_non_differentiable(output[2])


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    # A graph of the backward pass gets the operator, which refuses to be differentiated again.
    run: Any = backward_op if is_traced(d_out) or torch.is_grad_enabled() else attend_backward
    gradients = run(d_out, d_lse, *ctx.saved_tensors, *ctx.settings)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - 3)


forward_op.register_autograd(_gradients, setup_context=_save)


class _Attend(torch.autograd.Function):
    """`forward_op` for eager calls."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        _save(ctx, inputs, outputs := attend_forward(*inputs))
        return outputs

    backward = staticmethod(_gradients)  # type: ignore[assignment]

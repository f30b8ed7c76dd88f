"""Attention over selected keys, the tail and text keys, as a differentiable operator."""

from typing import Any

import torch
from torch import Tensor

from foveate.ops import reference
from foveate.ops.backends import resolve
from foveate.ops.order import Layout
from foveate.ops.state import State


def attend(
    q: Tensor, k: Tensor, v: Tensor, selection: Tensor, layout: Layout, tail: bool, backend: str
) -> State:
    """Each group's state over its selected keys, the text keys and, with `tail`, all the others.

    The tail stands in for a cube's unselected keys by the mean key and mean value of the cube,
    counted once for each of them. Gradients flow through both means, and from the log-sum-exp.
    """
    out, lse, _ = attend_forward(q, k, v, selection, *layout, tail, backend)
    return State(out, lse)


@torch.library.custom_op("foveate::attend", mutates_args=())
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
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The state, and each query's largest logit, by which the backward kernels bound their sums."""
    layout = Layout(query_order, key_order, text_mask, text_start)
    backend = resolve(backend, q.device, q.dtype, q.shape[-1])
    if backend == "reference":
        return reference.forward(q, k, v, selection, layout, tail)
    from foveate.kernels import attend as kernels

    with torch.cuda.device_of(q):
        return kernels.forward(kernels.Call(q, k, v, selection, *layout, tail), backend)


@attend_forward.register_fake
def empty_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = reference.wide(q.new_empty(q.shape[:3]))
    return q.new_empty(q.shape), lse, torch.empty_like(lse)


@torch.library.custom_op("foveate::attend_backward", mutates_args=())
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
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = Layout(query_order, key_order, text_mask, text_start)
    backend = resolve(backend, q.device, q.dtype, q.shape[-1])
    if backend == "reference":
        state = State(out, lse)
        return reference.backward(d_out, d_lse, q, k, v, state, selection, layout, tail)
    from foveate.kernels import attend as kernels

    call = kernels.Call(q, k, v, selection, *layout, tail)
    with torch.cuda.device_of(q):
        return kernels.backward(call, kernels.Upstream(d_out, d_lse, out, lse, peak), backend)


@attend_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = arguments[5:8]
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:7])
    ctx.settings = inputs[7:]
    ctx.mark_non_differentiable(output[2])


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *attend_backward(d_out, d_lse, *ctx.saved_tensors, *ctx.settings), *[None] * 7


attend_forward.register_autograd(_gradients, setup_context=_save)

"""The operators through which a model's code, compiled or not, reaches the runtime.

Compiled code sees a layer only as a number in a tensor. So all layers share one graph, whatever is
planned for them at any step.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from foveate.ops.attention import autocast_inputs
from foveate.ops.sparse import empty_outputs
from foveate.ops.state import Triple
from foveate.policy.reasons import Reason
from foveate.runtime.context import Dense
from foveate.runtime.passes import Passes

_TAGS = (torch.Tag.cudagraph_unsafe,)
_NUMBERS = itertools.count()
_LAYERS: WeakValueDictionary[int, "Layer"] = WeakValueDictionary()


class Layer:
    """One of a model's self-attentions.

    Attributes:
        dense: the attention that the user chose for it.
        is_exact: it calls that at once, with no plan.
        exchanges: its tokens are divided among ranks.
        obstacle: why the model's own attention ran in its place in the present pass.
        allocating: gives the context in which its host lets it make tensors that outlive the call.
    """

    @torch.inference_mode(False)  # a later pass may save the number for its backward pass
    def __init__(
        self, passes: Passes, index: int, dense: Dense, is_exact: bool, exchanges: bool
    ) -> None:
        self.passes, self.index, self.dense = passes, index, dense
        self.is_exact, self.exchanges = is_exact, exchanges
        self.number = torch.tensor([next(_NUMBERS)], device="cpu")
        self.obstacle: Reason | None = None
        self.allocating: Callable[[], AbstractContextManager[object]] = nullcontext
        _LAYERS[int(self.number)] = self

    def pass_by(self, reason: Reason) -> None:
        """Note for the report that the model's own attention runs in this layer's place."""
        if self.exchanges:
            raise ValueError(f"group cannot divide this attention, since {reason.value[0]}")
        self.obstacle = reason

    def take_obstacle(self) -> Reason | None:
        """The `obstacle` of the pass that has just ended."""
        obstacle, self.obstacle = self.obstacle, None
        return obstacle

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """Self-attention over `[batch, tokens, heads, head_dim]`, by the present pass's plan."""
        q, k, v = autocast_inputs(q, k, v)
        if self.is_exact:
            return self.dense(q, k, v, key_mask)
        if not self.exchanges:
            return self._attend(q, k, v, key_mask)
        gathered, _ = _to_heads(torch.cat([q, k, v]), self.number)
        q_all, k_all, v_all = gathered.chunk(3)
        out = self._attend(q_all, k_all, v_all, key_mask)
        return _to_tokens(out, self.number, q.shape[1], q.shape[2])[0]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled():
            # Outside an operator, the user's dense attention can record its own gradients.
            context = self.passes.current()
            if context.is_plain_dense(self.index, k, key_mask):
                return context.attend(self.index, (q, k, v), key_mask, self.dense)[0]
        backward = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        return _attend(q, k, v, key_mask, self.number, backward)[0]


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    sizes: tuple[int, int]


def _fake_number() -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


# Each forward operator also returns the number of its pass, by which its backward one finds it.


@torch.library.custom_op("foveate::layer", mutates_args=(), tags=_TAGS)
def _attend(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, number: Tensor, backward: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layer = _LAYERS[int(number)]
    context = layer.passes.current()
    with torch.no_grad(), layer.allocating():
        outputs = context.attend(
            layer.index, (q, k, v), key_mask, None if backward else layer.dense
        )
        out, lse, peak = (x.contiguous() for x in outputs)
    return out, lse, peak, context.numbered()


@_attend.register_fake
def _(q: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, lse, peak = empty_outputs(q)
    return out, lse, peak, _fake_number()


@torch.library.custom_op("foveate::layer_backward", mutates_args=(), tags=_TAGS)
def _attend_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    peak: Tensor,
    pass_number: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    number: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    layer = _LAYERS[int(number)]
    context = layer.passes.numbered(int(pass_number))
    dq, dk, dv = context.backward(layer.index, d_out, (out, lse, peak), (q, k, v))
    return dq.contiguous(), dk.contiguous(), dv.contiguous()


@_attend_backward.register_fake
def _(*arguments: Tensor) -> Triple:
    q, k, v = arguments[5:8]
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save_attend(ctx: _Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:3], inputs[4])
    ctx.mark_non_differentiable(*output[1:])


def _attend_gradients(ctx: _Context, d_out: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(d_out, *ctx.saved_tensors), None, None, None


_attend.register_autograd(_attend_gradients, setup_context=_save_attend)


@torch.library.custom_op("foveate::to_heads", mutates_args=(), tags=_TAGS)
def _to_heads(x: Tensor, number: Tensor) -> tuple[Tensor, Tensor]:
    layer = _LAYERS[int(number)]
    context = layer.passes.current()
    return context.sequence.to_heads(layer.index, x, shared=False), context.numbered()


@_to_heads.register_fake
def _(x: Tensor, number: Tensor) -> tuple[Tensor, Tensor]:
    # The plan decides both sizes, and the graph must hold for any.
    tokens, heads = (torch.library.get_ctx().new_dynamic_size(min=1) for _ in range(2))
    return x.new_empty(x.shape[0], tokens, heads, x.shape[3]), _fake_number()


@torch.library.custom_op("foveate::to_tokens", mutates_args=(), tags=_TAGS)
def _to_tokens(x: Tensor, number: Tensor, tokens: int, heads: int) -> tuple[Tensor, Tensor]:
    layer = _LAYERS[int(number)]
    context = layer.passes.current()
    return context.sequence.to_tokens(layer.index, x, shared=True), context.numbered()


@_to_tokens.register_fake
def _(x: Tensor, number: Tensor, tokens: int, heads: int) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], tokens, heads, x.shape[3]), _fake_number()


@torch.library.custom_op("foveate::exchange_backward", mutates_args=(), tags=_TAGS)
def _exchange_backward(
    x: Tensor, number: Tensor, pass_number: Tensor, tokens: int, heads: int, to_heads: bool
) -> Tensor:
    layer = _LAYERS[int(number)]
    context = layer.passes.numbered(int(pass_number))
    return (context.sequence.to_heads if to_heads else context.sequence.to_tokens)(
        layer.index, x, shared=to_heads
    )


@_exchange_backward.register_fake
def _(x: Tensor, number: Tensor, pass_number: Tensor, tokens: int, heads: int, _: bool) -> Tensor:
    return x.new_empty(x.shape[0], tokens, heads, x.shape[3])


def _save_exchange(ctx: _Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[1], output[1])
    ctx.sizes = inputs[0].shape[1], inputs[0].shape[2]


def _to_heads_gradient(ctx: _Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _exchange_backward(upstream, *ctx.saved_tensors, *ctx.sizes, False), None


def _to_tokens_gradient(ctx: _Context, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _exchange_backward(upstream, *ctx.saved_tensors, *ctx.sizes, True), None, None, None


_to_heads.register_autograd(_to_heads_gradient, setup_context=_save_exchange)
_to_tokens.register_autograd(_to_tokens_gradient, setup_context=_save_exchange)

"""Sends the attention call inside a diffusers processor to Foveate, and changes nothing else.

The processor's class is compiled once more from its own source, with the name of the attention
function replaced by a method. Projections, norms and rotary embeddings thus stay diffusers' own,
and the result is ordinary code, which `torch.compile` traces whole.
"""

import __future__

import ast
import copy
import functools
import inspect
import math
import textwrap
from typing import Any, SupportsIndex

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from foveate.ops.dense import dense_attention, fastest_dense
from foveate.policy.reasons import Reason
from foveate.runtime.model import AttachedModel
from foveate.runtime.operators import Layer

_METHODS = {"dispatch_attention_fn": "_dispatch", "scaled_dot_product_attention": "_sdpa"}
_OWN = "stock", "layer", "pads_both_sides"
_LATE_ANNOTATIONS = __future__.annotations.compiler_flag


class Intercepted:
    """Mixed into a processor's class. `stock` is the processor that it stands in for."""

    stock: object
    layer: Layer
    pads_both_sides: bool
    _dispatches: bool

    def dense_kernel(self) -> str:
        """The name of the backend that `_dense` will use."""
        active = getattr(self, "_attention_backend", None)
        active = active or _AttentionBackendRegistry.get_active_backend()[0]
        return str(getattr(active, "value", active)) if self._dispatches else ""

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """By the backend that the user has chosen in diffusers, if this processor heeds that."""
        if not self._dispatches:
            return dense_attention(q, k, v, key_mask)
        mask = None if key_mask is None else key_mask[:, None, None, :]
        with fastest_dense():
            backend = getattr(self, "_attention_backend", None)
            return dispatch_attention_fn(q, k, v, mask, backend=backend)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: object = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        *_: object,
        **__: object,
    ) -> Tensor | None:
        """None if the kernels cannot express the call."""
        mask = attn_mask
        if self.pads_both_sides and isinstance(mask, Tensor):
            mask = mask[:, :, :1]
        key_mask = mask[:, 0, 0] if isinstance(mask, Tensor) and _of_keys(mask) else None
        if is_causal or (mask is not None and key_mask is None):
            self.layer.pass_by(Reason.MASK_NOT_OF_KEYS)
        elif not q.shape == k.shape == v.shape:
            self.layer.pass_by(Reason.NOT_SELF_ATTENTION)
        elif dropout_p or (scale is not None and not math.isclose(scale, q.shape[3] ** -0.5)):
            self.layer.pass_by(Reason.DROPOUT_OR_SCALE)
        else:
            return self.layer(q, k, v, key_mask)
        return None

    def _dispatch(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        out = self._attend(query, key, value, *args, **kwargs)
        return dispatch_attention_fn(query, key, value, *args, **kwargs) if out is None else out

    def _sdpa(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        if (out := self._attend(q, k, v, *args, **kwargs)) is None:
            return scaled_dot_product_attention(query, key, value, *args, **kwargs)
        return out.transpose(1, 2)

    def restored(self) -> object:
        """The stock processor, with whatever has been set on this one since."""
        vars(self.stock).update({name: x for name, x in vars(self).items() if name not in _OWN})
        return self.stock

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy of the model gets the stock processor."""
        return copy.copy, (self.restored(),)


def _of_keys(mask: Tensor) -> bool:
    return mask.dtype == torch.bool and mask.ndim == 4 and mask.shape[1:3] == (1, 1)


class _Redirect(ast.NodeTransformer):
    def __init__(self) -> None:
        self.methods: set[str] = set()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if method := _METHODS.get(ast.unparse(node.func).rpartition(".")[2]):
            node.func = ast.Attribute(ast.Name("self", ast.Load()), method, ast.Load())
            self.methods.add(method)
        return self.generic_visit(node)


@functools.cache
def intercepting(stock: type) -> type:
    """The class that stands in for a processor's. It raises if there can be none."""
    call, redirect = stock.__call__, _Redirect()
    if not inspect.isfunction(call) or call.__closure__:
        raise ValueError("its __call__ is not a plain method")
    try:
        tree = redirect.visit(ast.parse(textwrap.dedent(inspect.getsource(call))))
    except OSError:
        raise ValueError("its source cannot be read; define it in a file") from None
    if not redirect.methods:
        raise ValueError(f"its __call__ calls neither {' nor '.join(_METHODS)}")
    ast.increment_lineno(ast.fix_missing_locations(tree), call.__code__.co_firstlineno - 1)
    members = {"__module__": __name__, "_dispatches": "_dispatch" in redirect.methods}
    code = compile(tree, call.__code__.co_filename, "exec", _LATE_ANNOTATIONS, dont_inherit=True)
    exec(code, call.__globals__, members)
    return type(stock.__name__, (Intercepted, stock), members)


def intercepted(
    stock: object, model: AttachedModel, index: int, pads_both_sides: bool
) -> Intercepted:
    """A processor like `stock`, whose attention is the layer `index` of `model`."""
    kind: type = type(stock)
    processor: Intercepted = object.__new__(intercepting(kind))
    vars(processor).update(vars(stock))
    processor.stock, processor.pads_both_sides = stock, pads_both_sides
    processor.layer = model.add_layer(index, processor._dense)
    return processor

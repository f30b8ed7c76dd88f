"""Sends the attention call inside a diffusers processor to Foveate, and changes nothing else.

The processor's class is compiled once more from its own source, with the name of the attention
function replaced by a method. Projections, norms and rotary embeddings thus stay diffusers' own,
and the result is ordinary code, which `torch.compile` traces whole.
"""

import ast
import copy
import functools
import inspect
import sys
import textwrap
from typing import SupportsIndex

from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from foveate.ops.dense import dense_attention, fastest_dense
from foveate.runtime.operators import Layer
from foveate.runtime.runner import Runner

_METHODS = {"dispatch_attention_fn": "_dispatch", "F.scaled_dot_product_attention": "_sdpa"}
_OWN = "stock", "layer"


class Intercepted:
    """Mixed into a processor's class. `stock` is the processor that it stands in for."""

    stock: object
    layer: Layer

    def _dense(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
        """By the backend that the user has chosen in diffusers, if this processor heeds that."""
        if not hasattr(self, "_attention_backend"):
            return dense_attention(q, k, v, key_mask)
        mask = None if key_mask is None else key_mask[:, None, None, :]
        with fastest_dense():
            return dispatch_attention_fn(q, k, v, mask, backend=self._attention_backend)

    def _dispatch(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        if attn_mask is not None and attn_mask.shape[1:3] != (1, 1):
            raise ValueError("Foveate takes a mask over the keys alone")
        return self.layer(query, key, value, None if attn_mask is None else attn_mask[:, 0, 0])

    def _sdpa(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        return self._dispatch(q, k, v, attn_mask).transpose(1, 2)

    def restored(self) -> object:
        """The stock processor, with whatever has been set on this one since."""
        vars(self.stock).update({name: x for name, x in vars(self).items() if name not in _OWN})
        return self.stock

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy of the model gets the stock processor."""
        return copy.copy, (self.restored(),)


class _Redirect(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        if method := _METHODS.get(ast.unparse(node.func)):
            node.func = ast.Attribute(ast.Name("self", ast.Load()), method, ast.Load())
        return self.generic_visit(node)


@functools.cache
def _intercepting(stock: type) -> type:
    call = stock.__call__
    tree = _Redirect().visit(ast.parse(textwrap.dedent(inspect.getsource(call))))
    ast.increment_lineno(ast.fix_missing_locations(tree), call.__code__.co_firstlineno - 1)
    methods: dict[str, object] = {}
    code = compile(tree, call.__code__.co_filename, "exec", dont_inherit=True)
    exec(code, vars(sys.modules[stock.__module__]), methods)
    return type(stock.__name__, (Intercepted, stock), {**methods, "__module__": __name__})


def intercepted(stock: object, runner: Runner, index: int) -> Intercepted:
    """A processor like `stock`, whose attention is the layer `index` of `runner`."""
    kind: type = type(stock)
    processor: Intercepted = object.__new__(_intercepting(kind))
    vars(processor).update(vars(stock))
    processor.stock, processor.layer = stock, Layer(runner, index, processor._dense)
    return processor

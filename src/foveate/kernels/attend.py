"""Sparse attention on the GPU: the steps around the portable kernels or the CUDA ones."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.kernels import portable, select, sums
from foveate.kernels.int8 import Rounded, rounded_keys
from foveate.kernels.pool import Extras, Shared, pool
from foveate.kernels.replay import replayed
from foveate.kernels.rows import aligned, head_slices
from foveate.kernels.sums import Upstream
from foveate.kernels.work import Call, prepare

_SUM_BYTES = 2**30


@functools.cache
def family(backend: str) -> ModuleType:
    """The module with `forward`, `backward`, `additions_per_group` and `ROUNDS_VALUES`."""
    if backend == "triton":
        return portable
    return importlib.import_module(f"foveate.kernels.cuda.{backend}")


def _readable(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    selection: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    text_mask: Tensor | None,
    *rest: object,
) -> tuple[object, ...]:
    """A `Call`, with copies of what the kernels cannot read as it is."""
    mask = None if text_mask is None else text_mask.contiguous()
    tables = selection.contiguous(), query_order, key_order, mask
    return aligned(q), aligned(k), aligned(v), *tables, *rest


def forward(call: Call, backend: str, int8: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the largest logit of each query.

    With `int8` only the output is meaningful.
    """
    return _forward(*_readable(*call), backend, int8)


def _pooled(call: Call, wanted: Extras) -> Shared:
    return pool(call.k, call.v, *call[5:], wanted)


def _attend(
    call: Call, shared: Shared, keys: Rounded | None, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    out = call.q.new_empty(call.q.shape)
    lse, peak = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    family(backend).forward(prepare(call, shared, keys), out, lse, peak)
    return out, lse, peak


@replayed
def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, (backend, int8) = Call(*arguments[:-2]), arguments[-2:]
    rounds_values = int8 and family(backend).ROUNDS_VALUES
    shared = _pooled(call, Extras(key_ranges=int8, value_ranges=rounds_values))
    return _attend(call, shared, rounded_keys(call.k, shared) if int8 else None, backend)


def select_weighted(
    call: Call, positions: Tensor, keys: int, backend: str, int8: bool | None
) -> tuple[Tensor, ...]:
    """The weighted selection among the video's `keys`, with a sample of them at `positions`.

    In place of a selection, `call` has the keep ratios `[batch, heads, groups]`. Unless `int8` is
    None, attention's output follows, since it needs the same pooled and rounded keys.
    """
    return _select_weighted(*_readable(*call), positions, keys, backend, int8)


@replayed
def _select_weighted(*arguments: Any) -> tuple[Tensor, ...]:
    call, (positions, count, backend, int8) = Call(*arguments[:-4]), arguments[-4:]
    rounds_values = bool(int8) and family(backend).ROUNDS_VALUES
    shared = _pooled(call, Extras(False, True, rounds_values, key_weights=True))
    keys, keep = rounded_keys(call.k, shared), call.selection
    orders, weighting = call[4:6], (keys.scales, shared.key_weights)
    selection = select.among(call.q, keys.rows, *orders, positions, keep, count, backend, weighting)
    if int8 is None:
        return (selection,)
    call = call._replace(selection=selection)
    return selection, _attend(call, shared, keys if int8 else None, backend)[0]


def backward(call: Call, upstream: Upstream, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, a few heads at a time where the sums are large."""
    backend = "triton" if torch.are_deterministic_algorithms_enabled() else backend
    upstream = upstream._replace(d_out=aligned(upstream.d_out), out=aligned(upstream.out))
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    _, heads, groups, _ = call.selection.shape
    additions = groups * family(backend).additions_per_group(call)

    for part in head_slices(heads, sums.bytes_per_head(call, additions), _SUM_BYTES):
        by_head, selection = [dq, dk, dv, *upstream, call.q, call.k, call.v], call.selection
        if part != slice(0, heads):
            by_head, selection = [x[:, :, part] for x in by_head], selection[:, part]
        some = _readable(by_head[-3], by_head[-2], by_head[-1], selection, *call[4:])
        _backward(*by_head[:-3], *some, backend, additions)
    return dq, dk, dv


@replayed
def _backward(dq: Tensor, dk: Tensor, dv: Tensor, *arguments: Any) -> tuple[()]:
    upstream, call = Upstream(*arguments[:5]), Call(*arguments[5:-2])
    backend, additions = arguments[-2:]
    work = prepare(call, _pooled(call, Extras(longest=sums.sum_dtype(dv.dtype) == torch.float16)))
    totals = sums.start(work, upstream, additions)
    family(backend).backward(work, upstream.d_out, totals, dq)
    sums.finish(work, totals, dk, dv)
    return ()

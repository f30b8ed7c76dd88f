"""Sparse attention on the GPU: the steps around the portable kernels or the Hopper ones."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from foveate.kernels import portable, sums
from foveate.kernels.replay import replayed
from foveate.kernels.rows import aligned, head_slices
from foveate.kernels.sums import Upstream
from foveate.kernels.work import Call, prepare

_SUM_BYTES = 2**30


@functools.cache
def family(backend: str) -> ModuleType:
    """The module with `forward`, `backward` and `additions_per_group` for `backend`."""
    if backend == "triton":
        return portable
    from foveate.kernels.hopper import launch

    return launch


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

    With `int8` the last two are those of centred keys, and so are off by a constant in each row.
    """
    return _forward(*_readable(*call), backend, int8)


@replayed
def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call, (backend, int8) = Call(*arguments[:-2]), arguments[-2:]
    out = call.q.new_empty(call.q.shape)
    lse, peak = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    family(backend).forward(prepare(call, int8=int8), out, lse, peak)
    return out, lse, peak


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
    work = prepare(call, with_longest=sums.sum_dtype(dv.dtype) == torch.float16)
    totals = sums.start(work, upstream, additions)
    family(backend).backward(work, upstream.d_out, totals, dq)
    sums.finish(work, totals, dk, dv)
    return ()

"""Sparse attention on the GPU: the steps around the portable kernels or the Hopper ones."""

from types import ModuleType

import torch
from torch import Tensor

from foveate.kernels import CUBE, portable, sums
from foveate.kernels.rows import aligned, head_slices
from foveate.kernels.sums import Upstream
from foveate.kernels.work import Call, prepare

_SUM_BYTES = 2**30


def family(backend: str) -> ModuleType:
    """The module with `forward`, `backward` and `additions_per_group` for `backend`."""
    if backend == "triton":
        return portable
    from foveate.kernels.hopper import launch

    return launch


def _aligned(call: Call) -> Call:
    return call._replace(q=aligned(call.q), k=aligned(call.k), v=aligned(call.v))


def forward(call: Call, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the largest logit of each query."""
    out = call.q.new_empty(call.q.shape)
    lse, peak = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    family(backend).forward(prepare(_aligned(call)), out, lse, peak)
    return out, lse, peak


def backward(call: Call, upstream: Upstream, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, a few heads at a time where the sums are large."""
    kernels = portable if torch.are_deterministic_algorithms_enabled() else family(backend)
    call = _aligned(call)
    upstream = upstream._replace(d_out=aligned(upstream.d_out), out=aligned(upstream.out))
    dq, dk, dv = (x.new_empty(x.shape) for x in (call.q, call.k, call.v))
    batch, heads, groups, _ = call.selection.shape
    additions = groups * kernels.additions_per_group(call)

    for part in head_slices(heads, sums.bytes_per_head(call, additions), _SUM_BYTES):
        q, k, v = (x[:, :, part] for x in (call.q, call.k, call.v))
        some = Upstream(*(x[:, :, part] for x in upstream))
        longest_value = None
        if sums.sum_dtype(v.dtype) == torch.float16:
            longest_value = some.lse.new_empty(batch, call.key_order.shape[0] // CUBE, v.shape[2])
        some_call = call._replace(q=q, k=k, v=v, selection=call.selection[:, part])
        work = prepare(some_call, longest_value)
        totals = sums.start(work, some, longest_value, additions)
        kernels.backward(work, some.d_out, totals, dq[:, :, part])
        sums.finish(work, totals, dk[:, :, part], dv[:, :, part])
    return dq, dk, dv

"""Sparse attention in plain PyTorch, for any device, a few groups at a time.

Tensors here are `[batch, heads, groups, tokens, head_dim]`, in float32 or float64.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from foveate.kernels import CUBE, GROUP
from foveate.ops.bits import unpack
from foveate.ops.order import Layout, in_groups, rows_by_head
from foveate.ops.state import State, merge

_Rest = ParamSpec("_Rest")
_Result = TypeVar("_Result")


def without_autocast(
    function: Callable[Concatenate[Tensor, _Rest], _Result],
) -> Callable[Concatenate[Tensor, _Rest], _Result]:
    """Keep a caller's autocast from lowering the precision of `function`'s products."""

    @functools.wraps(function)
    def exact(first: Tensor, /, *args: _Rest.args, **kwargs: _Rest.kwargs) -> _Result:
        with torch.autocast(first.device.type, enabled=False):
            return function(first, *args, **kwargs)

    return exact


def wide(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def chunks(count: int, values_each: int, device: torch.device) -> list[slice]:
    """Slices of `range(count)` whose intermediate tensors stay small."""
    budget = 2**22 if device.type == "cpu" else 2**26
    step = max(1, budget // max(1, values_each))
    return [slice(start, start + step) for start in range(0, count, step)]


def runs_of(x: Tensor, order: Tensor, size: int) -> Tensor:
    """`[batch, tokens, heads, d]` to `[batch, heads, runs, size, d]`, with zeros for padding."""
    rows = rows_by_head(x, order).masked_fill((order < 0)[..., None], 0)
    return wide(rows).unflatten(2, (-1, size))


def _pool(x: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The mean `[batch, heads, cubes, d]` of each cube, and its count of tokens."""
    sizes = (order >= 0).view(-1, CUBE).sum(1)
    return runs_of(x, order, CUBE).sum(3) / sizes.clamp(min=1)[:, None], sizes


class _Keys(NamedTuple):
    """One set of keys of some groups. Each key counts `weight` times, and 0 leaves it out."""

    k: Tensor
    v: Tensor
    weight: Tensor

    def logits(self, q: Tensor) -> Tensor:
        scores = q @ self.k.mT * q.shape[-1] ** -0.5
        weight = self.weight.unsqueeze(-2).to(scores.dtype)
        return (scores + weight.log()).masked_fill_(weight == 0, -torch.inf)


class _Chunk(NamedTuple):
    order: Tensor  # rows of q
    picked: Tensor  # each selected key's row in k, flattened to [batch * tokens * heads, d]
    keys: dict[str, _Keys]


def _walk(k: Tensor, v: Tensor, selection: Tensor, layout: Layout, tail: bool) -> Iterator[_Chunk]:
    batch, tokens, heads, dim = k.shape
    flat_k, flat_v = wide(k).reshape(-1, dim), wide(v).reshape(-1, dim)
    first_row = torch.arange(batch, device=k.device).view(-1, 1, 1, 1) * tokens
    head = torch.arange(heads, device=k.device).view(-1, 1, 1)
    if tail:
        (mean_k, sizes), (mean_v, _) = _pool(k, layout.keys), _pool(v, layout.keys)
    fixed = {}
    if layout.text_mask is not None:
        mask = layout.text_mask
        text_k, text_v = (
            wide(x.narrow(1, layout.text_start, mask.shape[1]))
            .masked_fill(mask[:, :, None, None] == 0, 0)
            .transpose(1, 2)[:, :, None]
            for x in (k, v)
        )
        fixed["text"] = _Keys(text_k, text_v, mask[:, None, None])

    for groups in chunks(selection.shape[2], batch * heads * tokens * GROUP // 4, k.device):
        chosen = unpack(selection[:, :, groups])
        most = max(1, int(chosen.sum(-1).max()))
        weight, positions = chosen.to(torch.uint8).sort(descending=True, stable=True)
        rows = layout.keys[positions[..., :most]].clamp(min=0)
        picked = (first_row + rows) * heads + head
        keys = {"selected": _Keys(flat_k[picked], flat_v[picked], weight[..., :most]), **fixed}
        if tail:
            left = sizes - chosen.unflatten(-1, (-1, CUBE)).sum(-1)
            keys["tail"] = _Keys(mean_k[:, :, None], mean_v[:, :, None], left)
        yield _Chunk(in_groups(layout.queries)[..., groups, :].flatten(-2), picked, keys)


def _put(target: Tensor, order: Tensor, runs: Tensor) -> None:
    """The inverse of `runs_of`."""
    order = order.expand(target.shape[2], -1)
    heads, slots = (order >= 0).nonzero(as_tuple=True)
    target[:, order[heads, slots], heads] = runs.flatten(2, 3)[:, heads, slots].to(target.dtype)


def _exp_below(logits: Tensor, lse: Tensor) -> Tensor:
    return (logits - lse.masked_fill(lse.isneginf(), 0).unsqueeze(-1)).exp_()


def _rounded(x: Tensor, step: Tensor) -> Tensor:
    return (x / step).round().clamp(-127, 127) * step


def _key_steps(k: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """The centre and the step of `kernels.int8`, which broadcast over `_Keys.k`."""
    attended = k.new_zeros(k.shape[:2], dtype=torch.bool)
    attended[:, layout.keys[layout.keys >= 0]] = True
    if (mask := layout.text_mask) is not None:
        attended.narrow(1, layout.text_start, mask.shape[1]).copy_(mask)
    hidden = ~attended[:, :, None, None]
    low, high = wide(k).masked_fill(hidden, torch.inf), wide(k).masked_fill(hidden, -torch.inf)
    low, high = low.amin(1)[:, :, None, None], high.amax(1)[:, :, None, None]
    return (low + high) / 2, ((high - low).amax(-1, keepdim=True) / 254).clamp(min=1e-10)


@without_autocast
def forward(
    q: Tensor, k: Tensor, v: Tensor, selection: Tensor, layout: Layout, tail: bool, int8: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the largest logit of each query."""
    out = q.new_empty(q.shape)
    lse, peak = (wide(q.new_empty(q.shape[:3])) for _ in range(2))
    if int8:
        centre, step = _key_steps(k, layout)
        q = _rounded(wide(q), wide(q).abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127)
    for chunk in _walk(k, v, selection, layout, tail):
        queries = runs_of(q, chunk.order, GROUP)
        states, peaks = [], []
        for keys in chunk.keys.values():
            keys = keys._replace(k=_rounded(keys.k - centre, step)) if int8 else keys
            logits = keys.logits(queries)
            total = logits.logsumexp(-1)
            states.append(State(_exp_below(logits, total) @ keys.v, total))
            peaks.append(logits.amax(-1))
        state = merge(*states)
        _put(out, chunk.order, state.out)
        _put(lse, chunk.order, state.lse)
        _put(peak, chunk.order, torch.stack(peaks).amax(0))
    return out, lse, peak


@without_autocast
def backward(
    d_out: Tensor,
    d_lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: State,
    selection: Tensor,
    layout: Layout,
    tail: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    batch, _, heads, dim = k.shape
    delta = (wide(d_out) * state.out).sum(-1) - d_lse
    row_terms = torch.stack([state.lse, delta], -1)
    dq = q.new_empty(q.shape)
    d_kv = delta.new_zeros(*k.shape[:3], 2 * dim)
    d_means = delta.new_zeros(batch, heads, layout.keys.shape[0] // CUBE, 2 * dim)

    for chunk in _walk(k, v, selection, layout, tail):
        queries, upstream = runs_of(q, chunk.order, GROUP), runs_of(d_out, chunk.order, GROUP)
        lse, centre = runs_of(row_terms, chunk.order, GROUP).unbind(-1)
        d_queries = torch.zeros_like(queries)
        for name, keys in chunk.keys.items():
            p = _exp_below(keys.logits(queries), lse)
            d_logits = p * (upstream @ keys.v.mT - centre.unsqueeze(-1)) * dim**-0.5
            d_queries += d_logits @ keys.k
            d_keys = torch.cat([d_logits.mT @ queries, p.mT @ upstream], -1)
            if name == "selected":
                d_kv.view(-1, 2 * dim).index_add_(0, chunk.picked.flatten(), d_keys.flatten(0, 3))
            elif name == "tail":
                d_means += d_keys.sum(2)
            else:
                text = d_kv.narrow(1, layout.text_start, d_keys.shape[3])
                text += d_keys.sum(2).transpose(1, 2)
        _put(dq, chunk.order, d_queries)

    if tail:
        real = layout.keys >= 0
        sizes = real.view(-1, CUBE).sum(1).clamp(min=1)
        cube = real.nonzero()[:, 0] // CUBE
        d_kv[:, layout.keys[real]] += (d_means / sizes[:, None]).transpose(1, 2)[:, cube]
    dk, dv = (x.to(k.dtype, copy=True).contiguous() for x in d_kv.chunk(2, -1))
    return dq, dk, dv

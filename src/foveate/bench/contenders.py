"""What the operator benchmark times: dense attention, Foveate, and their common description."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from foveate.kernels import GROUP
from foveate.ops.attention import attention
from foveate.ops.backends import AUTO, REFERENCE, AttentionBackend, resolve
from foveate.ops.bits import pack, unpack
from foveate.ops.order import Grid, Layout, layout_of
from foveate.ops.reference import runs_of
from foveate.ops.selector import Selector
from foveate.ops.sparse import attend

Inputs = tuple[Tensor, Tensor, Tensor]


class Case(NamedTuple):
    """q, k and v in raster order, and the groups whose results are checked."""

    inputs: Inputs
    grid: Grid
    groups: Tensor

    @property
    def layout(self) -> Layout:
        return layout_of(self.grid, self.groups.device)

    @property
    def positions(self) -> Tensor:
        """The checked queries' places in the token order."""
        return (self.groups[:, None] * GROUP + torch.arange(GROUP).to(self.groups)).flatten()


@dataclass(frozen=True)
class Contender:
    """One attention implementation in the operator benchmark.

    Attributes:
        inputs: q, k and v, `[batch, tokens, heads, head_dim]`, arranged as it likes them.
        rows: where the checked queries are in them.
        expect: from the last head's checked queries, keys and values, what it should
            give, by plain PyTorch.
        share: the share of all pairs of query and key that it attends exactly.
        trains: it has a backward pass.
    """

    inputs: Inputs
    run: Callable[[Tensor, Tensor, Tensor], Tensor]
    rows: Tensor
    expect: Callable[[Tensor, Tensor, Tensor], Tensor]
    share: float
    trains: bool = True


def masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attention of one head, `[1, tokens, 1, head_dim]`, in plain PyTorch operations."""
    logits = q[0, :, 0] @ k[0, :, 0].T * q.shape[-1] ** -0.5
    if mask is not None:
        logits = logits.masked_fill(~mask, -torch.inf)
    return (logits.softmax(-1) @ v[0, :, 0])[None, :, None]


def dense(case: Case, backend: SDPBackend) -> Contender:
    def run(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v).transpose(1, 2)

    return Contender(case.inputs, run, case.layout.queries[case.positions], masked, 1.0)


def _sparse(
    case: Case, keep: float, tail: bool, backend: AttentionBackend, weighted: bool = False
) -> Contender:
    """Attention over a selection that is made once, outside the timing."""
    q, k, _ = case.inputs
    layout = case.layout
    ratio = q.new_full((1, 1), keep, dtype=torch.float32)
    selection = Selector(AUTO, weighted=weighted).select(case.inputs, layout, ratio)
    checked = Layout(torch.arange(len(case.positions)).to(layout.keys), layout.keys)
    theirs = selection[:, -1:, case.groups]
    kept = sum(int(unpack(part).count_nonzero()) for part in selection.flatten(0, 2).split(512))
    return Contender(
        case.inputs,
        lambda q, k, v: attend(q, k, v, selection, layout, tail, backend).out,
        layout.queries[case.positions],
        lambda q, k, v: attend(q, k, v, theirs, checked, tail, REFERENCE).out,
        kept / selection[..., 0].numel() / k.shape[1],
    )


def kernel(case: Case, keep: float, backend: AttentionBackend) -> Contender:
    """Foveate's attention over the kept keys alone, which is what the peers' kernels do."""
    q = case.inputs[0]
    return _sparse(case, keep, False, resolve(backend, q.device, q.dtype, q.shape[-1]))


def yardstick(case: Case, keep: float) -> Tensor:
    """The checked queries' output under a costlier selection, with the same tail.

    Each run of 16 queries is pooled, the softmax rows are summed over the group, and exactly the
    best keys are kept.
    """
    (q, k, v), order = case.inputs, case.layout.keys
    queries, tokens = q[:, order[case.positions]], k.shape[1]
    layout = Layout(torch.arange(queries.shape[1]).to(order), order)
    means = runs_of(queries, layout.queries, 16).mean(3) * q.shape[-1] ** -0.5
    weights = (means @ k[:, order[:tokens]].float().permute(0, 2, 3, 1)).softmax(-1)
    best = weights.unflatten(2, (-1, GROUP // 16)).sum(3).topk(max(1, round(keep * tokens))).indices
    chosen = best.new_zeros(*best.shape[:3], len(order), dtype=torch.bool).scatter_(-1, best, True)
    return attend(queries, k, v, pack(chosen), layout, True, AUTO).out


def operator(case: Case, keep: float, backend: AttentionBackend, int8: bool = False) -> Contender:
    """`foveate.attention`, with its reordering, selection and tail."""
    fixed = _sparse(case, keep, True, backend, weighted=int8)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attention(q, k, v, grid=case.grid, keep=keep, backend=backend.name, int8=int8)

    return Contender(case.inputs, run, fixed.rows, fixed.expect, fixed.share, trains=not int8)

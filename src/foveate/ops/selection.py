"""Which keys each group of queries attends exactly. Needs no training.

A group's queries are divided into a few clusters, by cutting each cluster in two across the
direction in which it varies most. A key's score is its largest softmax weight under the clusters'
means: the largest and not the sum, because the error comes from the queries served worst.

A sample of the keys gives each mean's normaliser and each group's threshold, so one
pass over all keys yields the selection and no score is stored. Up to `SAMPLE` keys the sample is
every key, and the count is exact.

The *weighted* selection is for generation, where the tail stands in for the keys that are left out.
It multiplies each score by how badly the tail would do that: by the distance of the key from its
cube's mean, times that of its value. It has twice as many clusters, which k-means finds, and its
kernels score in INT8.
"""

from typing import Any

import torch
from torch import Tensor

from foveate.kernels import GROUP, SAMPLE, WEIGHTED_SAMPLE
from foveate.ops.backends import BACKENDS, AttentionBackend
from foveate.ops.order import Layout, spread, spread_once
from foveate.ops.reference import chunks, runs_of, wide, without_autocast
from foveate.ops.scoring import key_scores, means_and_normalisers, scaled_logits
from foveate.ops.state import Triple
from foveate.ops.tracing import is_traced

_MASS_GROUPS, _MASS_QUERIES = 16, 256


def select(q: Tensor, k: Tensor, layout: Layout, keep: Tensor, backend: AttentionBackend) -> Tensor:
    """The selection (see `bits`) that keeps a share `keep` `[batch, heads, groups]` of the keys.

    `keep` may broadcast. q and k may be low-rank projections: only their product matters.
    """
    shape = (q.shape[0], q.shape[2], layout.groups)
    count = layout.video(k).shape[1]
    rest = layout.queries, layout.keys, keep.expand(shape), count, backend.name
    return select_op(q.detach(), k.detach(), *rest) if is_traced(q) else _select(q, k, *rest)


def _weighted(
    inputs: Triple, layout: Layout, keep: Tensor
) -> tuple[Triple, Layout, Tensor, Tensor]:
    q, k, _ = inputs
    positions = spread_once(q.device, WEIGHTED_SAMPLE, layout.video(k).shape[1])
    return inputs, layout, positions, keep.expand(len(q), q.shape[2], layout.groups)


def select_weighted(
    inputs: Triple, layout: Layout, keep: Tensor, backend: AttentionBackend
) -> Tensor:
    """As `select`, from q, k and v."""
    return backend.select_weighted(*_weighted(inputs, layout, keep))


def select_and_attend(
    inputs: Triple, layout: Layout, keep: Tensor, int8: bool, backend: AttentionBackend
) -> Tensor:
    """Attention over the weighted selection and the tail. It has no gradient."""
    run: Any = select_and_attend_op if is_traced(inputs[0]) else _select_and_attend
    return run(*inputs, *layout, keep, int8, backend.name)


def _select_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    text_mask: Tensor | None,
    text_start: int,
    keep: Tensor,
    int8: bool,
    backend_name: str,
) -> Tensor:
    layout = Layout(query_order, key_order, text_mask, text_start)
    return BACKENDS[backend_name].select_and_attend(*_weighted((q, k, v), layout, keep), int8)[1]


select_and_attend_op = torch.library.custom_op(
    "foveate::select_and_attend", _select_and_attend, mutates_args=()
)


@select_and_attend_op.register_fake
def _empty_output(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def with_text_queries(keep: Tensor, layout: Layout) -> Tensor:
    """`keep` `[..., 1]`, for each of the layout's groups. Those of text queries get every key."""
    if layout.text_mask is None:
        return keep
    position = torch.arange(0, layout.groups * GROUP, GROUP, device=keep.device)
    return torch.where(position < layout.keys.shape[0], keep, 1.0)


def sampled(keys: int, device: torch.device) -> Tensor:
    """The positions, in the key order, of the keys that set normalisers and thresholds."""
    return spread_once(device, SAMPLE, keys)


def _select(
    q: Tensor,
    k: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    keep: Tensor,
    keys: int,
    backend_name: str,
) -> Tensor:
    positions = sampled(keys, q.device)
    return BACKENDS[backend_name].select(q, k, query_order, key_order, positions, keep, keys)


select_op = torch.library.custom_op("foveate::select", _select, mutates_args=())


@select_op.register_fake
def _empty_selection(
    q: Tensor, k: Tensor, query_order: Tensor, key_order: Tensor, keep: Tensor, *_: Any
) -> Tensor:
    return key_order.new_empty(*keep.shape, key_order.shape[0] // 32)


@torch.library.custom_op("foveate::keep_for_mass", mutates_args=())
@without_autocast
def keep_for_mass(q: Tensor, k: Tensor, order: Tensor, keys: int, mass: Tensor) -> Tensor:
    """The share of keys `[batch, heads]` at which each head's selection holds `mass` on average.

    The mass is that of real queries over the video's keys, from a sample of groups: mean queries
    have flatter weights than the queries that they stand for.
    """
    groups = spread(_MASS_GROUPS, order.shape[0] // GROUP, q.device)
    rows = order.view(-1, GROUP)[groups]
    each = min(GROUP, _MASS_QUERIES // groups.shape[0])
    probes = rows[:, spread(each, GROUP, q.device)]
    real = (probes >= 0)[:, :, None]
    shares = []
    for heads in chunks(q.shape[2], q.shape[0] * keys * probes.numel(), q.device):
        ordered = wide(k[:, order[:keys], heads]).transpose(1, 2)
        sample = ordered[:, :, sampled(keys, q.device)]
        scores = key_scores(*means_and_normalisers(q[:, :, heads], rows.flatten(), sample), ordered)
        queries = runs_of(q[:, :, heads], probes.flatten(), each).flatten(2, 3)
        weights = scaled_logits(queries, ordered).softmax(-1).unflatten(2, (-1, each))
        by_rank = (weights * real).sum(3).gather(-1, scores.argsort(descending=True))
        held = by_rank.sum(2).cumsum(-1) / real.sum()
        shares.append(((held < mass).sum(-1) + 1).clamp(max=keys) / keys)
    return torch.cat(shares, 1).masked_fill(mass >= 1, 1.0).float()


@keep_for_mass.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], dtype=torch.float32)

"""Which keys each group of queries attends exactly. Needs no training.

A group's queries are divided into a few clusters, by cutting each cluster in two across the
direction in which it varies most. A key's score is its largest softmax weight under the clusters'
means: the largest and not the sum, because the error comes from the queries served worst.

A sample of the keys gives each mean's normaliser and each group's threshold, so one
pass over all keys yields the selection and no score is stored. Up to `SAMPLE` keys the sample is
every key, and the count is exact.
"""

from typing import Any

import torch
from torch import Tensor

from foveate.kernels import GROUP, SAMPLE
from foveate.ops.backends import BACKENDS, AttentionBackend
from foveate.ops.order import Layout, spread, spread_once
from foveate.ops.reference import chunks, runs_of, wide, without_autocast
from foveate.ops.scoring import key_scores, means_and_normalisers, scaled_logits
from foveate.ops.tracing import is_traced

_MASS_GROUPS, _MASS_QUERIES = 16, 256


def select(q: Tensor, k: Tensor, layout: Layout, keep: Tensor, backend: AttentionBackend) -> Tensor:
    """The selection (see `bits`) that keeps a share `keep` `[batch, heads, groups]` of the keys.

    `keep` may broadcast. q and k may be low-rank projections: only their product matters.
    """
    shape = (q.shape[0], q.shape[2], layout.queries.shape[0] // GROUP)
    count = layout.video(k).shape[1]
    rest = layout.queries, layout.keys, keep.expand(shape), count, backend.name
    return select_op(q.detach(), k.detach(), *rest) if is_traced(q) else _select(q, k, *rest)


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

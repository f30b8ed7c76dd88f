"""Which keys each group of queries attends exactly. Needs no training.

A group's queries are pooled into a few means, and a key's score is the sum of its softmax weights
under them. A sample of the keys gives each mean's normaliser and each group's threshold, so one
pass over all keys yields the selection and no score is stored. Up to `SAMPLE` keys the sample is
every key, and the count is exact.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from foveate.kernels import GROUP, SAMPLE, SCORE_MASK, TIE_MASK, TIE_STEP
from foveate.ops.backends import resolve
from foveate.ops.bits import pack
from foveate.ops.order import Layout, spread
from foveate.ops.reference import chunks, pool, runs_of, wide

QUERY_POOL = 32
"""Queries in each mean that scores the keys."""

_MASS_GROUPS, _MASS_QUERIES = 16, 256


def select(
    q: Tensor, k: Tensor, layout: Layout, keep: Tensor, backend: str, query_pool: int = QUERY_POOL
) -> Tensor:
    """The selection (see `bits`) that keeps a share `keep` `[batch, heads, groups]` of the keys.

    `keep` may broadcast. q and k may be low-rank projections: only their product matters.
    """
    shape = (q.shape[0], q.shape[2], layout.queries.shape[0] // GROUP)
    count = k.shape[1] - (0 if layout.text_mask is None else layout.text_mask.shape[1])
    orders = layout.queries, layout.keys
    return select_op(
        q.detach(), k.detach(), *orders, keep.expand(shape), count, query_pool, backend
    )


@functools.lru_cache(maxsize=64)
def _sample(keys: int, device: torch.device) -> Tensor:
    return spread(SAMPLE, keys, device).to(torch.int32)


@torch.library.custom_op("foveate::select", mutates_args=())
def select_op(
    q: Tensor,
    k: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    keep: Tensor,
    keys: int,
    query_pool: int,
    backend: str,
) -> Tensor:
    sample = _sample(keys, q.device)
    if resolve(backend, q.device, q.dtype, q.shape[-1]) != "reference":
        from foveate.kernels import select as kernels

        with torch.cuda.device_of(q):
            return kernels.select(q, k, query_order, key_order, keep, sample, keys, query_pool)

    selection = _empty_selection(q, k, query_order, key_order, keep)
    ordered = runs_of(k, key_order[:keys], keys)[:, :, 0]
    tie = torch.arange(keys, dtype=torch.int32, device=q.device) * TIE_STEP & TIE_MASK
    wanted = (keep * sample.shape[0]).round().clamp(1, sample.shape[0]).long()
    per_group = k[..., 0].numel() * GROUP // query_pool
    for groups in chunks(keep.shape[2], per_group, q.device):
        order = query_order.view(-1, GROUP)[groups].flatten()
        scores = _scores(q, order, ordered, sample, query_pool)
        ranks = scores.float().view(torch.int32) & SCORE_MASK | tie
        best = ranks[..., sample].sort(descending=True).values
        threshold = best.gather(-1, wanted[:, :, groups, None] - 1)
        chosen = (ranks >= threshold) | (keep[:, :, groups, None] >= 1)
        padding = key_order.shape[0] - keys
        selection[:, :, groups] = pack(torch.nn.functional.pad(chosen, (0, padding)))
    return selection


@select_op.register_fake
def _empty_selection(
    q: Tensor, k: Tensor, query_order: Tensor, key_order: Tensor, keep: Tensor, *_: Any
) -> Tensor:
    return key_order.new_empty(*keep.shape, key_order.shape[0] // 32)


def _logits(q: Tensor, k: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        return q * q.shape[-1] ** -0.5 @ k.mT


def _scores(q: Tensor, order: Tensor, k: Tensor, sample: Tensor, query_pool: int) -> Tensor:
    """`[batch, heads, groups, keys]`, for the groups in `order` and k `[batch, heads, keys, d]`."""
    means, sizes = pool(q, order, query_pool)
    logits = _logits(means, k)
    normaliser = logits[..., sample].logsumexp(-1) - wide(sizes).log()
    return (logits - normaliser[..., None]).exp_().unflatten(2, (-1, GROUP // query_pool)).sum(3)


@torch.library.custom_op("foveate::keep_for_mass", mutates_args=())
def keep_for_mass(q: Tensor, k: Tensor, order: Tensor, keys: int, mass: Tensor) -> Tensor:
    """The share of keys `[batch, heads]` at which each head's selection holds `mass` on average.

    The mass is that of real queries over the video's keys, from a sample of groups: pooled queries
    have flatter weights than the queries that they stand for.
    """
    groups = spread(_MASS_GROUPS, order.shape[0] // GROUP, q.device)
    sampled = order.view(-1, GROUP)[groups]
    each = min(GROUP, _MASS_QUERIES // groups.shape[0])
    probes = sampled[:, spread(each, GROUP, q.device)]
    real = (probes >= 0)[:, :, None]
    shares = []
    for heads in chunks(q.shape[2], q.shape[0] * keys * probes.numel(), q.device):
        ordered = wide(k[:, order[:keys], heads]).transpose(1, 2)
        sample = _sample(keys, q.device)
        scores = _scores(q[:, :, heads], sampled.flatten(), ordered, sample, QUERY_POOL)
        queries = runs_of(q[:, :, heads], probes.flatten(), each).flatten(2, 3)
        weights = _logits(queries, ordered).softmax(-1).unflatten(2, (-1, each))
        by_rank = (weights * real).sum(3).gather(-1, scores.argsort(descending=True))
        held = by_rank.sum(2).cumsum(-1) / real.sum()
        shares.append(((held < mass).sum(-1) + 1).clamp(max=keys) / keys)
    return torch.cat(shares, 1).masked_fill(mass >= 1, 1.0).float()


@keep_for_mass.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], dtype=torch.float32)

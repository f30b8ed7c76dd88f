"""Which keys each group of queries attends exactly. Needs no training.

A group's queries are divided into a few clusters, by cutting each cluster in two across the
direction in which it varies most. A key's score is its largest softmax weight under the clusters'
means: the largest and not the sum, because the error comes from the queries served worst.

A sample of the keys gives each mean's normaliser and each group's threshold, so one
pass over all keys yields the selection and no score is stored. Up to `SAMPLE` keys the sample is
every key, and the count is exact.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from foveate.kernels import CENTRES, GROUP, SAMPLE, SCORE_MASK, TIE_MASK, TIE_STEP
from foveate.ops.backends import resolve
from foveate.ops.bits import pack
from foveate.ops.order import Layout, spread
from foveate.ops.reference import chunks, runs_of, wide, without_autocast

_MASS_GROUPS, _MASS_QUERIES = 16, 256


def select(q: Tensor, k: Tensor, layout: Layout, keep: Tensor, backend: str) -> Tensor:
    """The selection (see `bits`) that keeps a share `keep` `[batch, heads, groups]` of the keys.

    `keep` may broadcast. q and k may be low-rank projections: only their product matters.
    """
    shape = (q.shape[0], q.shape[2], layout.queries.shape[0] // GROUP)
    count = layout.video(k).shape[1]
    orders = layout.queries, layout.keys
    return select_op(q.detach(), k.detach(), *orders, keep.expand(shape), count, backend)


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
    backend: str,
) -> Tensor:
    sample = _sample(keys, q.device)
    # Hopper's marking kernel, unlike its attention, also takes the predictors' 32 columns.
    backend = resolve(backend, q.device, q.dtype, 64 if q.shape[-1] == 32 else q.shape[-1])
    if backend != "reference":
        from foveate.kernels import select as kernels

        with torch.cuda.device_of(q):
            return kernels.select(q, k, query_order, key_order, keep, sample, keys, backend)
    return _reference(q, k, query_order, key_order, keep, sample, keys)


@without_autocast
def _reference(
    q: Tensor,
    k: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    keep: Tensor,
    sample: Tensor,
    keys: int,
) -> Tensor:
    selection = _empty_selection(q, k, query_order, key_order, keep)
    ordered = runs_of(k, key_order[:keys], keys)[:, :, 0]
    tie = torch.arange(keys, dtype=torch.int32, device=q.device) * TIE_STEP & TIE_MASK
    wanted = (keep * sample.shape[0]).round().clamp(1, sample.shape[0]).long()
    per_group = k[..., 0].numel() * CENTRES
    for groups in chunks(keep.shape[2], per_group, q.device):
        order = query_order.view(-1, GROUP)[groups].flatten()
        scores = _scores(q, order, ordered, sample)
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


def centres(q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The clusters' means `[batch, heads, groups, CENTRES, d]`, and their sizes."""
    x = runs_of(q, order, GROUP)
    label = torch.where(order >= 0, 0, -2).view(-1, GROUP).expand(x.shape[:-1])
    labels = torch.arange(CENTRES, device=q.device)[:, None]

    def clusters() -> tuple[Tensor, Tensor]:
        member = (label[..., None, :] == labels).to(x.dtype)
        return member, member @ x / member.sum(-1, keepdim=True).clamp(min=1)

    for _ in range(CENTRES.bit_length() - 1):
        member, means = clusters()
        rest = x - member.mT @ means
        # One step of power iteration, from each cluster's farthest query.
        farthest = (member * rest.square().sum(-1)[..., None, :]).argmax(-1, keepdim=True)
        along = member * (rest.take_along_dim(farthest, -2) @ rest.mT)
        along = member * (along @ rest @ rest.mT)
        label = 2 * label + (along.sum(-2) > 0)
    member, means = clusters()
    return means, member.sum(-1)


def _logits(q: Tensor, k: Tensor) -> Tensor:
    return q * q.shape[-1] ** -0.5 @ k.mT


def _scores(q: Tensor, order: Tensor, k: Tensor, sample: Tensor) -> Tensor:
    """`[batch, heads, groups, keys]`, for the groups in `order` and k `[batch, heads, keys, d]`."""
    means, sizes = centres(q, order)
    logits = _logits(means.flatten(2, 3), k).unflatten(2, (-1, CENTRES))
    normaliser = logits[..., sample].logsumexp(-1).masked_fill(sizes == 0, torch.inf)
    return (logits - normaliser[..., None]).amax(3).exp()


@torch.library.custom_op("foveate::keep_for_mass", mutates_args=())
@without_autocast
def keep_for_mass(q: Tensor, k: Tensor, order: Tensor, keys: int, mass: Tensor) -> Tensor:
    """The share of keys `[batch, heads]` at which each head's selection holds `mass` on average.

    The mass is that of real queries over the video's keys, from a sample of groups: mean queries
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
        scores = _scores(q[:, :, heads], sampled.flatten(), ordered, sample)
        queries = runs_of(q[:, :, heads], probes.flatten(), each).flatten(2, 3)
        weights = _logits(queries, ordered).softmax(-1).unflatten(2, (-1, each))
        by_rank = (weights * real).sum(3).gather(-1, scores.argsort(descending=True))
        held = by_rank.sum(2).cumsum(-1) / real.sum()
        shares.append(((held < mass).sum(-1) + 1).clamp(max=keys) / keys)
    return torch.cat(shares, 1).masked_fill(mass >= 1, 1.0).float()


@keep_for_mass.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], dtype=torch.float32)

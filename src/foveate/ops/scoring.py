"""Scores keys for groups of queries, in plain PyTorch. `selection` describes the method."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.kernels import (
    CENTRES,
    CLUSTERING_ROUNDS,
    CUBE,
    GROUP,
    SCORE_MASK,
    SEED_STEP,
    TIE_MASK,
    TIE_STEP,
    WEIGHT_RANGE,
    WEIGHTED_CENTRES,
)
from foveate.ops.bits import pack
from foveate.ops.order import Layout, in_groups
from foveate.ops.reference import chunks, runs_of, wide, without_autocast


class Criteria(NamedTuple):
    """All that the holder of some keys needs to know of the queries to mark their selection.

    Attributes:
        means: `[batch, groups * CENTRES, heads, d]`.
        normalisers: `[batch, heads, groups * CENTRES]`, each mean's log2-sum-exp.
        thresholds: `[batch, heads, groups]`, the least rank of a selected key.
    """

    means: Tensor
    normalisers: Tensor
    thresholds: Tensor


@without_autocast
def aim(
    q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
) -> Criteria:
    """For the groups in `order`, from the `rows` of k that are the keys at `positions`."""
    sample = wide(k[:, rows]).transpose(1, 2)
    wanted = (keep * rows.shape[0]).round().clamp(1, rows.shape[0]).long()
    found = []
    for groups in _some_groups(keep.shape[2], sample):
        queries = in_groups(order)[..., groups, :].flatten(-2)
        means, normalisers = means_and_normalisers(q, queries, sample)
        best = (
            _ranks(key_scores(means, normalisers, sample), positions).sort(descending=True).values
        )
        found.append((means, normalisers, best.gather(-1, wanted[:, :, groups, None] - 1)[..., 0]))
    means, normalisers, thresholds = (torch.cat(each, 2) for each in zip(*found, strict=True))
    means = means.flatten(2, 3).transpose(1, 2)
    return Criteria(means, normalisers.flatten(2), thresholds.masked_fill(keep >= 1, 0))


def mark(
    criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None
) -> Tensor:
    """The selection among the first `keys` of `order`, which lie at `positions` or from 0 on."""
    if positions is None:
        positions = torch.arange(keys, dtype=torch.int32, device=k.device)
    found = []
    for groups, scores in _scored(*criteria[:2], k[:, order[:keys]]):
        chosen = _ranks(scores, positions) >= criteria.thresholds[:, :, groups, None]
        found.append(pack(torch.nn.functional.pad(chosen, (0, order.shape[0] - keys))))
    return torch.cat(found, 2)


def _distances_from_means(x: Tensor, order: Tensor) -> Tensor:
    """`[batch, heads, order]`: how far each row lies from the mean of its cube."""
    cubes, sizes = runs_of(x, order, CUBE), (order >= 0).view(-1, CUBE, 1).sum(1, keepdim=True)
    return (cubes - cubes.sum(3, keepdim=True) / sizes.clamp(min=1)).norm(dim=-1).flatten(2)


@without_autocast
def select_weighted(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, positions: Tensor, keep: Tensor
) -> Tensor:
    """The weighted selection, with scores in floating point."""
    count, order = layout.video(k).shape[1], layout.keys
    keys = wide(k[:, order[:count]]).transpose(1, 2)
    of_keys, of_values = (_distances_from_means(x, order).clamp(min=1e-9) for x in (k, v))
    weights = (of_keys * of_values).clamp(max=2**WEIGHT_RANGE)[:, :, None, :count]
    wanted = (keep * len(positions)).round().clamp(1, len(positions)).long()[..., None]
    every, found = torch.arange(count, dtype=torch.int32, device=k.device), []
    for groups in _some_groups(keep.shape[2], keys):
        rows = in_groups(layout.queries)[..., groups, :].flatten(-2)
        means, sizes = nearest_centres(q, rows)
        scores = key_scores(means, _normalisers(means, sizes, keys[:, :, positions]), keys)
        ranks = _ranks(scores * weights, every)
        best = ranks[..., positions].sort(descending=True).values
        thresholds = best.gather(-1, wanted[:, :, groups] - 1) * (keep[:, :, groups, None] < 1)
        found.append(pack(torch.nn.functional.pad(ranks >= thresholds, (0, len(order) - count))))
    return torch.cat(found, 2)


def importance(means: Tensor, normalisers: Tensor, k: Tensor) -> Tensor:
    """`[batch, heads, keys]`: each key's squared scores, summed over the groups."""
    squares = [scores.square().sum(2) for _, scores in _scored(means, normalisers, k)]
    return torch.stack(squares).sum(0).float()


def _some_groups(groups: int, k: Tensor) -> list[slice]:
    return chunks(groups, k[..., 0].numel() * CENTRES, k.device)


def _scored(means: Tensor, normalisers: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
    keys = wide(k).transpose(1, 2)
    means = wide(means).transpose(1, 2).unflatten(2, (-1, CENTRES))
    normalisers = normalisers.unflatten(2, (-1, CENTRES))
    for groups in _some_groups(means.shape[2], keys):
        yield groups, key_scores(means[:, :, groups], normalisers[:, :, groups], keys)


def _ranks(scores: Tensor, positions: Tensor) -> Tensor:
    return scores.float().view(torch.int32) & SCORE_MASK | positions * TIE_STEP & TIE_MASK


def centres(q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """The clusters' means `[batch, heads, groups, CENTRES, d]`, and their sizes."""
    x = runs_of(q, order, GROUP)
    label = torch.where(in_groups(order) >= 0, 0, -2).expand(x.shape[:-1])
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


def nearest_centres(q: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """As `centres`, for the weighted selection."""
    x, real = runs_of(q, order, GROUP), in_groups(order) >= 0
    labels, apart = torch.arange(WEIGHTED_CENTRES, device=q.device), GROUP // WEIGHTED_CENTRES
    seeds = labels * apart + labels * SEED_STEP % apart
    means, sizes = x[..., seeds, :], real[..., seeds].expand(*x.shape[:3], -1)
    for _ in range(CLUSTERING_ROUNDS):
        squares = means.square().sum(-1).masked_fill(sizes == 0, torch.inf)
        nearest = (2 * x @ means.mT - squares[..., None, :]).argmax(-1)
        member = ((nearest[..., None, :] == labels[:, None]) & real[..., None, :]).to(x.dtype)
        sizes = member.sum(-1)
        means = member @ x / sizes[..., None].clamp(min=1)
    return means, sizes


def scaled_logits(q: Tensor, k: Tensor) -> Tensor:
    return q * q.shape[-1] ** -0.5 @ k.mT


def _log2_weights(means: Tensor, k: Tensor) -> Tensor:
    return (scaled_logits(means.flatten(2, 3), k) / math.log(2)).unflatten(2, means.shape[2:4])


def _normalisers(means: Tensor, sizes: Tensor, sample: Tensor) -> Tensor:
    normalisers = (_log2_weights(means, sample) * math.log(2)).logsumexp(-1) / math.log(2)
    return normalisers.masked_fill(sizes == 0, torch.inf)


def means_and_normalisers(q: Tensor, order: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """The groups' `centres`, and their normalisers over `sample` `[batch, heads, keys, d]`."""
    means, sizes = centres(q, order)
    return means, _normalisers(means, sizes, sample)


@without_autocast
def key_scores(means: Tensor, normalisers: Tensor, k: Tensor) -> Tensor:
    """`[batch, heads, groups, keys]`, for k `[batch, heads, keys, d]`."""
    return (_log2_weights(means, k) - normalisers[..., None]).amax(3).exp2()

"""Which keys each group of queries attends exactly. Needs no training.

A group's queries are divided into a few clusters, by cutting each cluster in two across the
direction in which it varies most. A key's score is its largest softmax weight under the clusters'
means: the largest and not the sum, because the error comes from the queries served worst.

A sample of the keys gives each mean's normaliser and each group's threshold, so one
pass over all keys yields the selection and no score is stored. Up to `SAMPLE` keys the sample is
every key, and the count is exact.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.kernels import CENTRES, GROUP, SAMPLE, SCORE_MASK, TIE_MASK, TIE_STEP
from foveate.ops.backends import kernel_module, resolve
from foveate.ops.bits import pack
from foveate.ops.order import Layout, spread, spread_once
from foveate.ops.reference import chunks, runs_of, wide, without_autocast
from foveate.ops.tracing import is_traced

_MASS_GROUPS, _MASS_QUERIES = 16, 256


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


def select(q: Tensor, k: Tensor, layout: Layout, keep: Tensor, backend: str) -> Tensor:
    """The selection (see `bits`) that keeps a share `keep` `[batch, heads, groups]` of the keys.

    `keep` may broadcast. q and k may be low-rank projections: only their product matters.
    """
    shape = (q.shape[0], q.shape[2], layout.queries.shape[0] // GROUP)
    count = layout.video(k).shape[1]
    rest = layout.queries, layout.keys, keep.expand(shape), count, backend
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
    backend: str,
) -> Tensor:
    positions = sampled(keys, q.device)
    if (backend := _marker(backend, q)) == "reference":
        q, k = q.detach(), k.detach()
        criteria = aim(q, query_order, k, key_order[positions], positions, keep, backend)
        return mark(criteria, k, key_order, keys, None, backend)
    with torch.cuda.device_of(q):
        inputs = q, k, query_order, key_order, positions
        return kernel_module("select").select(*inputs, keep, keys, backend)


select_op = torch.library.custom_op("foveate::select", _select, mutates_args=())


def _marker(backend: str, x: Tensor) -> str:
    # Hopper's marking kernel, unlike its attention, also takes the predictors' 32 columns.
    return resolve(backend, x.device, x.dtype, 64 if x.shape[-1] == 32 else x.shape[-1])


@without_autocast
def aim(
    q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor, backend: str
) -> Criteria:
    """For the groups in `order`, from the `rows` of k that are the keys at `positions`."""
    if _marker(backend, q) != "reference":
        with torch.cuda.device_of(q):
            return Criteria(*kernel_module("select").aim(q, order, k, rows, positions, keep))
    sample = wide(k[:, rows]).transpose(1, 2)
    wanted = (keep * rows.shape[0]).round().clamp(1, rows.shape[0]).long()
    found = []
    for groups in _some_groups(keep.shape[2], sample):
        means, normalisers = _means(q, order.view(-1, GROUP)[groups].flatten(), sample)
        best = _ranks(_scores(means, normalisers, sample), positions).sort(descending=True).values
        found.append((means, normalisers, best.gather(-1, wanted[:, :, groups, None] - 1)[..., 0]))
    means, normalisers, thresholds = (torch.cat(each, 2) for each in zip(*found, strict=True))
    means = means.flatten(2, 3).transpose(1, 2)
    return Criteria(means, normalisers.flatten(2), thresholds.masked_fill(keep >= 1, 0))


def mark(
    criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None, backend: str
) -> Tensor:
    """The selection among the first `keys` of `order`, which lie at `positions` or from 0 on."""
    if (backend := _marker(backend, k)) != "reference":
        with torch.cuda.device_of(k):
            return kernel_module("select").mark(criteria, k, order, keys, positions, backend)
    if positions is None:
        positions = torch.arange(keys, dtype=torch.int32, device=k.device)
    found = []
    for groups, scores in _scored(*criteria[:2], k[:, order[:keys]]):
        chosen = _ranks(scores, positions) >= criteria.thresholds[:, :, groups, None]
        found.append(pack(torch.nn.functional.pad(chosen, (0, order.shape[0] - keys))))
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
        yield groups, _scores(means[:, :, groups], normalisers[:, :, groups], keys)


def _ranks(scores: Tensor, positions: Tensor) -> Tensor:
    return scores.float().view(torch.int32) & SCORE_MASK | positions * TIE_STEP & TIE_MASK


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


def _log2_weights(means: Tensor, k: Tensor) -> Tensor:
    return (_logits(means.flatten(2, 3), k) / math.log(2)).unflatten(2, (-1, CENTRES))


def _means(q: Tensor, order: Tensor, sample: Tensor) -> tuple[Tensor, Tensor]:
    """The groups' `centres`, and their normalisers over `sample` `[batch, heads, keys, d]`."""
    means, sizes = centres(q, order)
    normalisers = (_log2_weights(means, sample) * math.log(2)).logsumexp(-1) / math.log(2)
    return means, normalisers.masked_fill(sizes == 0, torch.inf)


@without_autocast
def _scores(means: Tensor, normalisers: Tensor, k: Tensor) -> Tensor:
    """`[batch, heads, groups, keys]`, for k `[batch, heads, keys, d]`."""
    return (_log2_weights(means, k) - normalisers[..., None]).amax(3).exp2()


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
        scores = _scores(*_means(q[:, :, heads], rows.flatten(), sample), ordered)
        queries = runs_of(q[:, :, heads], probes.flatten(), each).flatten(2, 3)
        weights = _logits(queries, ordered).softmax(-1).unflatten(2, (-1, each))
        by_rank = (weights * real).sum(3).gather(-1, scores.argsort(descending=True))
        held = by_rank.sum(2).cumsum(-1) / real.sum()
        shares.append(((held < mass).sum(-1) + 1).clamp(max=keys) / keys)
    return torch.cat(shares, 1).masked_fill(mass >= 1, 1.0).float()


@keep_for_mass.register_fake
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[2], dtype=torch.float32)

"""Fused selection: scores are compared with a threshold where they are made, and leave as bits.

`ops.selection` states the method. Working memory is the selection plus the ranks of the sampled
keys, which are taken a few heads at a time.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.centres import CENTRES, centres
from foveate.kernels.rows import (
    LOG2E,
    aligned,
    card,
    gather_rows,
    head_slices,
    load_rows,
    padded,
    strided,
)

_SAMPLE = tl.constexpr(kernels.SAMPLE)
_SCORE_MASK = tl.constexpr(kernels.SCORE_MASK)
_TIE_MASK = tl.constexpr(kernels.TIE_MASK)
_TIE_STEP = tl.constexpr(kernels.TIE_STEP)
_RANK_BYTES = 256 * 2**20
_KEYS_PER_PROGRAM = 4096


class _Tiles(NamedTuple):
    groups: int
    keys: int
    warps: int
    stages: int


def _tiles(device: torch.device, width: int) -> _Tiles:
    """The largest tiles whose pooled queries, keys in flight and ranks fit in shared memory."""
    for tiles in (
        _Tiles(128, 64, 8, 3),
        _Tiles(64, 64, 4, 2),
        _Tiles(64, 32, 4, 2),
        _Tiles(32, 32, 4, 2),
    ):
        operands = (tiles.groups * kernels.CENTRES + tiles.keys * tiles.stages) * width * 2
        if operands + tiles.groups * tiles.keys * 4 <= card(device).shared_memory:
            return tiles
    return _Tiles(16, 32, 4, 1)


@triton.jit(do_not_specialize=["heads", "runs", "count"])
def _normalise(
    means: tl.tuple,
    sizes: tl.tensor,
    k: tl.tuple,
    sampled_rows: tl.tensor,
    normalisers: tl.tensor,
    heads: tl.tensor,
    runs: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each mean's log2-sum-exp over the sampled keys, or infinity if it has no queries."""
    blocks = tl.cdiv(runs, 64)
    lane = tl.program_id(0) // blocks
    sample, head = lane // heads, lane % heads
    run = tl.program_id(0) % blocks * 64 + tl.arange(0, 64)
    q = load_rows(means, sample, head, tl.where(run < runs, run, -1), DIM, WIDTH)
    peak = tl.full([64], -1e30, tl.float32)
    total = tl.zeros([64], tl.float32)
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        rows = tl.load(sampled_rows + slot, slot < count, other=0)
        logits = tl.dot(q, gather_rows(k, sample, head, rows, DIM, WIDTH).T) * (LOG2E * DIM**-0.5)
        logits = tl.where(slot[None, :] < count, logits, -float("inf"))
        raised = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - raised) + tl.sum(tl.exp2(logits - raised[:, None]), 1)
        peak = raised
    size = tl.load(sizes + lane.to(tl.int64) * runs + run, run < runs, other=0.0)
    normaliser = tl.where(size > 0, peak + tl.log2(total), float("inf"))
    tl.store(normalisers + lane.to(tl.int64) * runs + run, normaliser, run < runs)


@triton.jit(do_not_specialize=["heads", "groups", "count", "span"])
def _rank(
    means: tl.tuple,
    normalisers: tl.tensor,
    k: tl.tuple,
    key_rows: tl.tensor,
    positions: tl.tensor,
    thresholds: tl.tensor,
    out: tl.tuple,
    heads: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The ranks of the keys at `positions`, or else the bits of the keys that reach `thresholds`.

    One kernel does both so that a sampled key gets the same rank twice, and passes the threshold
    that it set. No group is then left without a key.
    """
    blocks, spans = tl.cdiv(groups, GROUPS), tl.cdiv(count, span)
    program = tl.program_id(0)
    lane, first = program // blocks // spans, program // blocks % spans * span
    sample, head = lane // heads, lane % heads
    group = program % blocks * GROUPS + tl.arange(0, GROUPS)
    real = group < groups
    item = lane.to(tl.int64) * groups + group
    # One product per mean, so that their maximum needs no exchange between threads.
    queries, offsets = (), ()
    for i in tl.static_range(CENTRES):
        run = tl.where(real, group * CENTRES + i, -1)
        queries += (load_rows(means, sample, head, run, DIM, WIDTH),)  # type: ignore
        offsets += (tl.load(normalisers + item * CENTRES + i, real, 0.0),)  # type: ignore
    target = out[0] + sample.to(tl.int64) * out[1] + head.to(tl.int64) * out[2]
    target += group.to(tl.int64)[:, None] * out[3]
    if thresholds is not None:
        threshold = tl.load(thresholds + item, real, other=0)

    ahead = tl.load(key_rows + tl.minimum(first + tl.arange(0, BLOCK), count - 1))
    for start in range(first, tl.minimum(first + span, count), BLOCK):
        slot = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        keys = gather_rows(k, sample, head, ahead, DIM, WIDTH).T
        ahead = tl.load(key_rows + tl.minimum(slot + BLOCK, count - 1))
        # Exactly the arithmetic of hopper/mark.cu, down to a score of NaN when all four are.
        for i in tl.static_range(CENTRES):
            products, offset = tl.dot(queries[i], keys), offsets[i][:, None]  # type: ignore
            logits = tl.fma(products, LOG2E * DIM**-0.5, -offset)
            best = logits if i == 0 else tl.maximum(best, logits)  # type: ignore  # noqa: F821
        position = slot if positions is None else tl.load(positions + slot, slot < count, other=0)
        tie = (position & _TIE_MASK) * _TIE_STEP & _TIE_MASK
        ranks = tl.exp2(best).to(tl.int32, bitcast=True) & _SCORE_MASK | tie[None, :]
        if thresholds is None:
            tl.store(target + slot[None, :], ranks, real[:, None])
        else:
            bit = 1 << (tl.arange(0, BLOCK) & 31)
            bits = tl.where(ranks >= threshold[:, None], bit[None, :], 0)
            words = tl.sum(tl.reshape(bits, [GROUPS, BLOCK // 32, 32]), 2)
            word = start // 32 + tl.arange(0, BLOCK // 32)
            left = count - word * 32
            words &= tl.where(left < 32, (1 << tl.maximum(left, 0)) - 1, -1)[None, :]
            tl.store(target + word[None, :], words, real[:, None])


@triton.jit(do_not_specialize=["heads", "groups", "count"])
def _threshold(
    ranks: tl.tensor,
    keep: tl.tuple,
    thresholds: tl.tensor,
    heads: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
) -> None:
    """The rank that a share `keep` of the sampled keys reach, found one bit at a time."""
    item = tl.program_id(0)
    lane, group = item // groups, item % groups
    share = tl.load(keep[0] + lane // heads * keep[1] + lane % heads * keep[2] + group * keep[3])
    wanted = tl.maximum((share * count + 0.5).to(tl.int32), 1)
    slot = tl.arange(0, _SAMPLE)
    values = tl.where(slot < count, tl.load(ranks + item.to(tl.int64) * _SAMPLE + slot), -1)
    threshold, bit = tl.zeros([], tl.int32), tl.full([], 1 << 30, tl.int32)
    while bit > 0:
        reached = tl.sum((values >= (threshold | bit)).to(tl.int32))
        threshold |= tl.where(reached >= wanted, bit, 0)
        bit = tl.where(reached == wanted, 0, bit >> 1)
    # The lowest rank that passes, so that the threshold is a sampled key's, as in the reference.
    threshold = tl.min(tl.where(values >= threshold, values, 0x7FFFFFFF))
    tl.store(thresholds + item, tl.where(share >= 1, 0, threshold))


def _launching(means: Tensor) -> tuple[_Tiles, tuple[int, ...], dict[str, int]]:
    dim = means.shape[-1]
    tiles = _tiles(means.device, padded(dim))
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return tiles, (dim, padded(dim), tiles.groups, tiles.keys), options


def aim(
    q: Tensor, query_order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `ops.selection.Criteria`, from the sampled `rows` of k."""
    batch, heads, groups = keep.shape
    k, count, runs = aligned(k), rows.shape[0], groups * kernels.CENTRES
    found = []
    for part in head_slices(heads, batch * groups * kernels.SAMPLE * 4, _RANK_BYTES):
        some = part.stop - part.start
        means, sizes = centres(aligned(q[:, :, part]), query_order)
        tiles, shape, options = _launching(means)
        some_means, some_k = strided(means), strided(k[:, :, part])
        normalisers = torch.empty_like(sizes)
        _normalise[(batch * some * triton.cdiv(runs, 64),)](
            some_means, sizes, some_k, rows, normalisers, some, runs, count,
            *shape[:2], tiles.keys, num_stages=tiles.stages,
        )  # fmt: skip
        ranks = rows.new_empty(batch, some, groups, kernels.SAMPLE)
        thresholds = rows.new_empty(batch, some, groups)
        span = _KEYS_PER_PROGRAM // 4
        _rank[(batch * some * triton.cdiv(groups, tiles.groups) * triton.cdiv(count, span),)](
            some_means, normalisers, some_k, rows, positions, None, strided(ranks),
            some, groups, count, span, *shape, **options,
        )  # fmt: skip
        _threshold[(batch * some * groups,)](
            ranks, strided(keep[:, part]), thresholds, some, groups, count, num_warps=1
        )
        found.append((means, normalisers, thresholds))
    if len(found) == 1:
        return found[0]
    of_means, of_normalisers, of_thresholds = zip(*found, strict=True)
    return torch.cat(of_means, 2), torch.cat(of_normalisers, 1), torch.cat(of_thresholds, 1)


def mark(
    criteria: tuple[Tensor, Tensor, Tensor],
    k: Tensor,
    key_order: Tensor,
    keys: int,
    positions: Tensor | None,
    backend: str,
) -> Tensor:
    """The selection among the first `keys` of `key_order`."""
    means, normalisers, thresholds = criteria
    batch, heads, groups = thresholds.shape
    selection = key_order.new_empty(batch, heads, groups, key_order.shape[0] // 32)
    selection[..., keys // 32 :] = 0
    if backend == "hopper" and positions is None:
        from foveate.kernels.hopper import launch

        launch.mark(means, normalisers, aligned(k), key_order, keys, thresholds, selection)
        return selection
    tiles, shape, options = _launching(means)
    span = _KEYS_PER_PROGRAM if keys > 8 * _KEYS_PER_PROGRAM else _KEYS_PER_PROGRAM // 4
    _rank[(batch * heads * triton.cdiv(groups, tiles.groups) * triton.cdiv(keys, span),)](
        strided(means), normalisers, strided(aligned(k)), key_order, positions, thresholds,
        strided(selection), heads, groups, keys, span, *shape, **options,
    )  # fmt: skip
    return selection

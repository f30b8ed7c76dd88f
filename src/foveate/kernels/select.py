"""Fused selection: scores are compared with a threshold where they are made, and leave as bits.

`ops.selection` states the method. Working memory is the selection plus the ranks of the sampled
keys, which are taken a few lanes at a time; a lane is one head of one sample.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.centres import CENTRES, centres
from foveate.kernels.replay import launch, replayed
from foveate.kernels.rows import (
    LOG2E,
    aligned,
    card,
    gather_rows,
    head_slices,
    load_rows,
    padded,
    strided,
    tiles_per_program,
    zeros,
)

_SAMPLE = tl.constexpr(kernels.SAMPLE)
_SCORE_MASK = tl.constexpr(kernels.SCORE_MASK)
_TIE_MASK = tl.constexpr(kernels.TIE_MASK)
_TIE_STEP = tl.constexpr(kernels.TIE_STEP)
_RANK_BYTES = 256 * 2**20


class _Tiles(NamedTuple):
    """`keys` are ranked at once, and `sampled` ones added to the normalisers."""

    groups: int
    keys: int
    warps: int
    stages: int
    sampled: int


def _tiles(device: torch.device, width: int) -> _Tiles:
    """The largest tiles whose pooled queries, keys in flight and ranks fit in shared memory."""
    for tiles in (
        _Tiles(128, 64, 8, 3, 128),
        _Tiles(64, 64, 4, 2, 64),
        _Tiles(64, 32, 4, 2, 32),
        _Tiles(32, 32, 4, 2, 32),
    ):
        operands = (tiles.groups * kernels.CENTRES + tiles.keys * tiles.stages) * width * 2
        if operands + tiles.groups * tiles.keys * 4 <= card(device).shared_memory:
            return tiles
    return _Tiles(16, 32, 4, 1, 32)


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
    # Rows are read a tile ahead, which lets Triton pipeline the gather.
    ahead = tl.load(sampled_rows + tl.minimum(tl.arange(0, BLOCK), count - 1))
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        keys = gather_rows(k, sample, head, ahead, DIM, WIDTH)
        ahead = tl.load(sampled_rows + tl.minimum(slot + BLOCK, count - 1))
        logits = tl.dot(q, keys.T) * (LOG2E * DIM**-0.5)
        logits = tl.where(slot[None, :] < count, logits, -float("inf"))
        raised = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - raised) + tl.sum(tl.exp2(logits - raised[:, None]), 1)
        peak = raised
    size = tl.load(sizes + lane.to(tl.int64) * runs + run, run < runs, other=0.0)
    normaliser = tl.where(size > 0, peak + tl.log2(total), float("inf"))
    tl.store(normalisers + lane.to(tl.int64) * runs + run, normaliser, run < runs)


@triton.jit(do_not_specialize=["first_lane", "heads", "groups", "count", "span"])
def _rank(
    means: tl.tuple,
    normalisers: tl.tensor,
    k: tl.tuple,
    key_rows: tl.tensor,
    positions: tl.tensor,
    thresholds: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    first_lane: tl.tensor,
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
    lane, first = first_lane + program // blocks // spans, program // blocks % spans * span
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
    target = out + (item - first_lane * groups)[:, None] * stride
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


@triton.jit(do_not_specialize=["first_lane", "heads", "groups", "count"])
def _threshold(
    ranks: tl.tensor,
    keep: tl.tuple,
    thresholds: tl.tensor,
    first_lane: tl.tensor,
    heads: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
) -> None:
    """The rank that a share `keep` of the sampled keys reach, found one bit at a time."""
    program = tl.program_id(0)
    item = first_lane * groups + program
    lane, group = item // groups, item % groups
    share = tl.load(keep[0] + lane // heads * keep[1] + lane % heads * keep[2] + group * keep[3])
    wanted = tl.maximum((share * count + 0.5).to(tl.int32), 1)
    slot = tl.arange(0, _SAMPLE)
    values = tl.where(slot < count, tl.load(ranks + program.to(tl.int64) * _SAMPLE + slot), -1)
    threshold, bit = tl.zeros([], tl.int32), tl.full([], 1 << 30, tl.int32)
    while bit > 0:
        reached = tl.sum((values >= (threshold | bit)).to(tl.int32))
        threshold |= tl.where(reached >= wanted, bit, 0)
        bit = tl.where(reached == wanted, 0, bit >> 1)
    # The lowest rank that passes, so that the threshold is a sampled key's, as in the reference.
    threshold = tl.min(tl.where(values >= threshold, values, 0x7FFFFFFF))
    tl.store(thresholds + item, tl.where(share >= 1, 0, threshold))


@triton.jit(do_not_specialize=["count"])
def _take(order: tl.tensor, positions: tl.tensor, rows: tl.tensor, count: tl.tensor) -> None:
    slot = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(rows + slot, tl.load(order + tl.load(positions + slot, slot < count, 0)), slot < count)


def _launching(means: Tensor) -> tuple[_Tiles, tuple[int, ...], dict[str, int]]:
    dim = means.shape[-1]
    tiles = _tiles(means.device, padded(dim))
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    return tiles, (dim, padded(dim), tiles.groups, tiles.keys), options


def _span(blocks: int, keys: int, tile: int, multiprocessors: int) -> int:
    return tile * tiles_per_program(blocks, triton.cdiv(keys, tile), multiprocessors)


def aim(
    q: Tensor, query_order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `ops.selection.Criteria`, from the sampled `rows` of k."""
    batch, heads, groups = keep.shape
    lanes, count, runs = batch * heads, rows.shape[0], groups * kernels.CENTRES
    k, (means, sizes) = aligned(k), centres(aligned(q), query_order)
    tiles, shape, options = _launching(means)
    normalisers, thresholds = torch.empty_like(sizes), rows.new_empty(batch, heads, groups)
    launch(
        _normalise, lanes * triton.cdiv(runs, 64), strided(means), sizes, strided(k), rows,
        normalisers, heads, runs, count, *shape[:2], tiles.sampled, num_stages=tiles.stages,
    )  # fmt: skip
    parts = head_slices(lanes, groups * kernels.SAMPLE * 4, _RANK_BYTES)
    ranks = rows.new_empty(triton.cdiv(lanes, len(parts)), groups, kernels.SAMPLE)
    for part in parts:
        some, counts = part.stop - part.start, (part.start, heads, groups, count)
        blocks = some * triton.cdiv(groups, tiles.groups)
        span = _span(blocks, count, tiles.keys, card(q.device).multiprocessors)
        launch(
            _rank, blocks * triton.cdiv(count, span), strided(means), normalisers, strided(k), rows,
            positions, None, ranks, kernels.SAMPLE, *counts, span, *shape, **options,
        )  # fmt: skip
        launch(_threshold, some * groups, ranks, strided(keep), thresholds, *counts, num_warps=1)
    return means, normalisers, thresholds


def mark(
    criteria: tuple[Tensor, Tensor, Tensor],
    k: Tensor,
    key_order: Tensor,
    keys: int,
    positions: Tensor | None,
    backend: str,
) -> Tensor:
    """The selection among the first `keys` of `key_order`."""
    k, (means, normalisers, thresholds) = aligned(k), criteria
    batch, heads, groups = thresholds.shape
    size = batch, heads, groups, key_order.shape[0] // 32
    on_hopper = backend == "hopper" and positions is None
    # That kernel writes whole groups of keys, and this one may stop short of the last words.
    written = on_hopper and key_order.shape[0] - keys < kernels.GROUP
    selection = key_order.new_empty(size) if written else zeros(key_order, *size)
    if on_hopper:
        from foveate.kernels.hopper import launch as hopper

        hopper.mark(means, normalisers, k, key_order, keys, thresholds, selection)
        return selection
    tiles, shape, options = _launching(means)
    blocks = batch * heads * triton.cdiv(groups, tiles.groups)
    span = _span(blocks, keys, tiles.keys, card(k.device).multiprocessors)
    launch(
        _rank, blocks * triton.cdiv(keys, span), strided(means), normalisers, strided(k), key_order,
        positions, thresholds, selection, size[3], 0, heads, groups, keys, span, *shape, **options,
    )  # fmt: skip
    return selection


def select(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    """`aim` at the keys that lie at `positions` of their order, and then `mark`."""
    return _select(aligned(q), aligned(k), *rest)[0]


@replayed
def _select(
    q: Tensor,
    k: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    positions: Tensor,
    keep: Tensor,
    keys: int,
    backend: str,
) -> tuple[Tensor]:
    rows, count = torch.empty_like(positions), positions.shape[0]
    launch(_take, triton.cdiv(count, 256), key_order, positions, rows, count)
    return (mark(aim(q, query_order, k, rows, positions, keep), k, key_order, keys, None, backend),)

"""Fused selection: scores are compared with a threshold where they are made, and leave as bits.

`ops.selection` states the method. Working memory is the selection plus the ranks of the sampled
keys, which are taken a few lanes at a time; a lane is one head of one sample.

The weighted selection has its keys and its means in INT8. Its normalisers are integers too, so a
key's best product is found among integers, and only that one becomes a float.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.centres import centres, nearest_centres
from foveate.kernels.replay import launch, replayed
from foveate.kernels.rows import (
    LOG2E,
    aligned,
    gather_rows,
    gpu_limits,
    head_slices,
    load_rows,
    padded,
    strided,
    tiles_per_program,
    zeros,
)

_SCORE_MASK = tl.constexpr(kernels.SCORE_MASK)
_TIE_MASK = tl.constexpr(kernels.TIE_MASK)
_TIE_STEP = tl.constexpr(kernels.TIE_STEP)
_RANK_BYTES = 256 * 2**20

Weighting = tuple[Tensor, Tensor | None]
"""For keys in INT8: their `Rounded.scales`, and their `Shared.key_weights`."""


class _Tiles(NamedTuple):
    """`keys` are ranked at once, and `sampled` ones added to the normalisers."""

    groups: int
    keys: int
    warps: int
    stages: int
    sampled: int


def _tiles(device: torch.device, row_bytes: int, centres: int) -> _Tiles:
    """The largest tiles whose pooled queries, keys in flight and ranks fit in shared memory."""
    for tiles in (
        _Tiles(128, 64, 8, 3, 128),
        _Tiles(64, 64, 4, 2, 64),
        _Tiles(64, 32, 4, 2, 32),
        _Tiles(32, 32, 4, 2, 32),
    ):
        operands = (tiles.groups * centres + tiles.keys * tiles.stages) * row_bytes
        if operands + tiles.groups * tiles.keys * 4 <= gpu_limits(device).shared_memory:
            return tiles
    return _Tiles(16, 32, 4, 1, 32)


@triton.jit(do_not_specialize=["heads", "runs", "count"])
def _normalise(
    means: tl.tuple,
    sizes: tl.tensor,
    k: tl.tuple,
    sampled_rows: tl.tensor,
    units: tl.tensor,
    normalisers: tl.tensor,
    heads: tl.tensor,
    runs: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each mean's log2-sum-exp over the sampled keys, or infinity if it has no queries.

    With `units` it is the logarithm of the mean, as an integer count of them.
    """
    blocks = tl.cdiv(runs, 64)
    lane = tl.program_id(0) // blocks
    sample, head = lane // heads, lane % heads
    run = tl.program_id(0) % blocks * 64 + tl.arange(0, 64)
    q = load_rows(means, sample, head, tl.where(run < runs, run, -1), DIM, WIDTH)
    at = lane.to(tl.int64) * runs + run
    if units is None:
        unit = tl.full([64], LOG2E * DIM**-0.5, tl.float32)
    else:
        unit = tl.load(units + at // CENTRES, run < runs, other=1.0)
    peak = tl.full([64], -1e30, tl.float32)
    total = tl.zeros([64], tl.float32)
    # Rows are read a tile ahead, which lets Triton pipeline the gather.
    ahead = tl.load(sampled_rows + tl.minimum(tl.arange(0, BLOCK), count - 1))
    for start in range(0, count, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        keys = gather_rows(k, sample, head, ahead, DIM, WIDTH)
        ahead = tl.load(sampled_rows + tl.minimum(slot + BLOCK, count - 1))
        logits = tl.dot(q, keys.T).to(tl.float32) * unit[:, None]
        logits = tl.where(slot[None, :] < count, logits, -float("inf"))
        raised = tl.maximum(peak, tl.max(logits, 1))
        total = total * tl.exp2(peak - raised) + tl.sum(tl.exp2(logits - raised[:, None]), 1)
        peak = raised
    has_queries = tl.load(sizes + at, run < runs, other=0.0) > 0
    if units is None:
        normaliser = tl.where(has_queries, peak + tl.log2(total), float("inf"))
    else:
        in_units = tl.clamp((peak + tl.log2(total / count)) / unit, -(2.0**23), 2.0**23)
        normaliser = tl.where(has_queries, in_units.to(tl.int32), 2**30)
    tl.store(normalisers + at, normaliser, run < runs)


@triton.jit(do_not_specialize=["first_lane", "heads", "groups", "count", "span"])
def _rank(
    means: tl.tuple,
    normalisers: tl.tensor,
    units: tl.tensor,
    weights: tl.tuple,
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
    CENTRES: tl.constexpr,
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
        offsets += (tl.load(normalisers + item * CENTRES + i, real, 0),)  # type: ignore
    target = out + (item - first_lane * groups)[:, None] * stride
    if thresholds is not None:
        threshold = tl.load(thresholds + item, real, other=0)
    if units is not None:
        unit = tl.load(units + item, real, other=0.0)[:, None]

    ahead = tl.load(key_rows + tl.minimum(first + tl.arange(0, BLOCK), count - 1))
    for start in range(first, tl.minimum(first + span, count), BLOCK):
        slot = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        keys = gather_rows(k, sample, head, ahead, DIM, WIDTH).T
        ahead = tl.load(key_rows + tl.minimum(slot + BLOCK, count - 1))
        # Exactly the arithmetic of cuda/hopper_mark.cu, down to a score of NaN when all four are.
        for i in tl.static_range(CENTRES):
            products, offset = tl.dot(queries[i], keys), offsets[i][:, None]  # type: ignore
            if units is None:
                logits = tl.fma(products, LOG2E * DIM**-0.5, -offset)
            else:
                logits = products - offset
            best = logits if i == 0 else tl.maximum(best, logits)  # type: ignore  # noqa: F821
        position = slot if positions is None else tl.load(positions + slot, slot < count, other=0)
        if units is None:
            scores = best
        else:
            weight = tl.load(weights[0] + lane.to(tl.int64) * weights[1] + position)
            scores = tl.fma(best.to(tl.float32), unit, weight[None, :])
        tie = (position & _TIE_MASK) * _TIE_STEP & _TIE_MASK
        ranks = tl.exp2(scores).to(tl.int32, bitcast=True) & _SCORE_MASK | tie[None, :]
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
    SAMPLE: tl.constexpr,
) -> None:
    """The rank that a share `keep` of the sampled keys reach, found one bit at a time."""
    program = tl.program_id(0)
    item = first_lane * groups + program
    lane, group = item // groups, item % groups
    share = tl.load(keep[0] + lane // heads * keep[1] + lane % heads * keep[2] + group * keep[3])
    wanted = tl.maximum((share * count + 0.5).to(tl.int32), 1)
    slot = tl.arange(0, SAMPLE)
    values = tl.where(slot < count, tl.load(ranks + program.to(tl.int64) * SAMPLE + slot), -1)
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


class _Scorer(NamedTuple):
    """The means that score the keys. The last two are for keys in INT8."""

    means: Tensor
    normalisers: Tensor
    groups: int
    units: Tensor | None = None
    weights: Tensor | None = None

    @property
    def centres(self) -> int:
        return self.means.shape[1] // self.groups

    @property
    def tiles(self) -> _Tiles:
        row_bytes = padded(self.means.shape[3]) * self.means.element_size()
        return _tiles(self.means.device, row_bytes, self.centres)

    def rank(
        self,
        k: Tensor,
        rows: Tensor,
        count: int,
        positions: Tensor | None,
        thresholds: Tensor | None,
        out: Tensor,
        lanes: slice,
    ) -> None:
        """Launch `_rank` for the first `count` of the `rows` of k."""
        (_, _, heads, dim), tiles = k.shape, self.tiles
        blocks = (lanes.stop - lanes.start) * triton.cdiv(self.groups, tiles.groups)
        key_tiles = triton.cdiv(count, tiles.keys)
        multiprocessors = gpu_limits(k.device).multiprocessors
        span = tiles.keys * tiles_per_program(blocks, key_tiles, multiprocessors)
        weights = None if self.weights is None else (self.weights, self.weights.shape[2])
        launch(
            _rank, blocks * triton.cdiv(count, span), strided(self.means), self.normalisers,
            self.units, weights, strided(k), rows, positions, thresholds, out, out.shape[-1],
            lanes.start, heads, self.groups, count, span, dim, padded(dim), self.centres,
            tiles.groups, tiles.keys, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip


def _aim(
    q: Tensor,
    query_order: Tensor,
    k: Tensor,
    rows: Tensor,
    positions: Tensor,
    keep: Tensor,
    weighting: Weighting | None = None,
) -> tuple[_Scorer, Tensor]:
    """The scorer, and each group's threshold."""
    if weighting is None:
        (means, sizes), units, weights = centres(q, query_order), None, None
        normalisers, sample = torch.empty_like(sizes), kernels.SAMPLE
    else:
        key_scales, weights = weighting
        means, sizes, units = nearest_centres(q, query_order, key_scales)
        normalisers, sample = torch.empty_like(sizes, dtype=torch.int32), kernels.WEIGHTED_SAMPLE
    (batch, heads, groups), dim = keep.shape, k.shape[3]
    lanes, count, runs = batch * heads, rows.shape[0], means.shape[1]
    scorer = _Scorer(means, normalisers, groups, units, weights)
    thresholds = rows.new_empty(batch, heads, groups)
    launch(
        _normalise, lanes * triton.cdiv(runs, 64), strided(means), sizes, strided(k), rows, units,
        normalisers, heads, runs, count, dim, padded(dim), scorer.centres, scorer.tiles.sampled,
        num_stages=scorer.tiles.stages,
    )  # fmt: skip
    parts = head_slices(lanes, groups * sample * 4, _RANK_BYTES)
    ranks = rows.new_empty(triton.cdiv(lanes, len(parts)), groups, sample)
    for part in parts:
        scorer.rank(k, rows, count, positions, None, ranks, part)
        launch(
            _threshold, (part.stop - part.start) * groups, ranks, strided(keep), thresholds,
            part.start, heads, groups, count, sample, num_warps=1,
        )  # fmt: skip
    return scorer, thresholds


def aim(
    q: Tensor, query_order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `ops.selection.Criteria`, from the sampled `rows` of k."""
    scorer, thresholds = _aim(aligned(q), query_order, aligned(k), rows, positions, keep)
    return scorer.means, scorer.normalisers, thresholds


def _mark(
    scorer: _Scorer,
    thresholds: Tensor,
    k: Tensor,
    key_order: Tensor,
    keys: int,
    positions: Tensor | None,
    backend: str,
) -> Tensor:
    batch, heads, groups = thresholds.shape
    size = batch, heads, groups, key_order.shape[0] // 32
    on_hopper = backend == "hopper" and positions is None
    # That kernel writes whole groups of keys, and this one may stop short of the last words.
    written = on_hopper and key_order.shape[0] - keys < kernels.GROUP
    selection = key_order.new_empty(size) if written else zeros(key_order, *size)
    if on_hopper:
        from foveate.kernels.cuda import hopper

        criteria = scorer.means, scorer.normalisers, thresholds
        hopper.mark(criteria, k, key_order, keys, selection, scorer.units, scorer.weights)
    else:
        scorer.rank(k, key_order, keys, positions, thresholds, selection, slice(0, batch * heads))
    return selection


def mark(criteria: tuple[Tensor, Tensor, Tensor], k: Tensor, *rest: Any) -> Tensor:
    """The selection by the `criteria` that `aim` gave. The `rest` is as in `_mark`."""
    means, normalisers, thresholds = criteria
    return _mark(_Scorer(means, normalisers, thresholds.shape[2]), thresholds, aligned(k), *rest)


def among(
    q: Tensor,
    k: Tensor,
    query_order: Tensor,
    key_order: Tensor,
    positions: Tensor,
    keep: Tensor,
    keys: int,
    backend: str,
    weighting: Weighting | None = None,
) -> Tensor:
    """The selection among the first `keys` of their order, by a sample of them at `positions`."""
    rows, count = torch.empty_like(positions), positions.shape[0]
    launch(_take, triton.cdiv(count, 256), key_order, positions, rows, count)
    scorer, thresholds = _aim(q, query_order, k, rows, positions, keep, weighting)
    return _mark(scorer, thresholds, k, key_order, keys, None, backend)


@replayed
def _select(*arguments: Any) -> tuple[Tensor]:
    return (among(*arguments),)


def select(q: Tensor, k: Tensor, *rest: Any) -> Tensor:
    """`among`, as a call of its own."""
    return _select(aligned(q), aligned(k), *rest)[0]

"""Sparse attention in Triton, for any GPU from Ampere on.

A program takes items from the schedule until none is left. For each, it writes the rows of the
selected keys to a list of its own, and then gathers them a tile at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.int8 import key_step, to_int8
from foveate.kernels.replay import launch
from foveate.kernels.rows import (
    GROUP,
    LOG2E,
    count_bits,
    gather_rows,
    gpu_limits,
    head_stride,
    load_rows,
    padded,
    row_starts,
    store_rows,
    strided,
)
from foveate.kernels.sums import Sums
from foveate.kernels.work import Call, Work

ROUNDS_VALUES = False
_LIST = tl.constexpr(256)
_SIZES = ["heads", "groups", "words", "shared_keys", "pooled", "items"]


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By padded head size, for GPUs with at least 227, 163 and 99 KiB of shared memory.
_FORWARD = {
    64: (_Tiles(128, 128, 8, 3), _Tiles(128, 64, 4, 3), _Tiles(128, 64, 4, 3)),
    128: (_Tiles(128, 128, 8, 3), _Tiles(128, 64, 8, 3), _Tiles(128, 32, 4, 3)),
    256: (_Tiles(128, 64, 8, 2), _Tiles(64, 32, 4, 3), _Tiles(64, 32, 4, 2)),
}
_BACKWARD = {
    64: (_Tiles(128, 64, 8, 3), _Tiles(128, 64, 8, 3), _Tiles(128, 32, 8, 2)),
    128: (_Tiles(128, 64, 8, 3), _Tiles(128, 32, 8, 2), _Tiles(64, 32, 4, 2)),
    256: (_Tiles(64, 32, 8, 2), _Tiles(32, 32, 8, 2), _Tiles(32, 16, 4, 2)),
}


def _tiles(table: dict[int, tuple[_Tiles, _Tiles, _Tiles]], q: Tensor) -> _Tiles:
    found = gpu_limits(q.device)
    roomy, middling, small = table[max(64, padded(q.shape[-1]))]
    if found.major == 9:
        return roomy
    return middling if found.shared_memory >= 163 * 1024 else small


@triton.jit
def _list_keys(
    bits: tl.tensor, words: tl.tensor, order: tl.tensor, listed: tl.tensor,
    weights: tl.tensor, shared_keys: tl.tensor, pooled: tl.tensor, biases: tl.tensor,
) -> None:  # fmt: skip
    """Write an item's selected rows to `listed`, and its shared keys' log2 weights to `biases`."""
    tl.debug_barrier()  # the previous item has read its lists
    bit = tl.arange(0, 32)[None, :]
    filled = 0
    # Triton 3.6 gave wrong rows on an H200 with 256 words at once and `chosen` as the load's mask.
    for start in range(0, words, 64):
        index = start + tl.arange(0, 64)
        word = tl.load(bits + index, index < words, other=0)
        counts = count_bits(word)
        before = filled + tl.cumsum(counts) - counts
        slot = before[:, None] + count_bits(word[:, None] & ~(-1 << bit))
        chosen = (word[:, None] >> bit & 1) != 0
        rows = tl.load(order + index[:, None] * 32 + bit, index[:, None] < words, other=0)
        tl.store(listed + slot, rows, chosen)
        filled += tl.sum(counts)
    for start in range(0, shared_keys, _LIST):
        key = start + tl.arange(0, _LIST)
        taken = count_bits(tl.load(bits + 2 * key, key < pooled, other=0))
        taken += count_bits(tl.load(bits + 2 * key + 1, key < pooled, other=0))
        left = tl.load(weights + key, key < shared_keys, other=0.0) - taken
        bias = tl.log2(tl.where(left > 0, left, 1.0))
        tl.store(biases + key, tl.where(left > 0, bias, -float("inf")))
    tl.debug_barrier()


@triton.jit
def _absorb(
    state: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """The online softmax's state after one more tile of keys. `scale` gives logits in log2."""
    acc, peak, total = state
    logits = tl.dot(q, k.T).to(tl.float32) * scale + bias[None, :]
    raised = tl.maximum(peak, tl.max(logits, 1))
    p, shrink = tl.exp2(logits - raised[:, None]), tl.exp2(peak - raised)
    acc = tl.dot(p.to(v.dtype), v, acc * shrink[:, None])
    return acc, raised, total * shrink + tl.sum(p, 1)


@triton.jit(do_not_specialize=_SIZES)
def _forward(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, shared_k: tl.tuple, shared_v: tl.tuple,
    weights: tl.tensor, selection: tl.tensor, counts: tl.tensor,
    query_order: tl.tensor, key_order: tl.tensor,
    heads: tl.tensor, groups: tl.tensor, words: tl.tensor,
    shared_keys: tl.tensor, pooled: tl.tensor,
    schedule: tl.tensor, items: tl.tensor, tickets: tl.tensor,
    lists: tl.tensor, bias_lists: tl.tensor,
    out: tl.tuple, lse: tl.tuple, peaks: tl.tuple, key_scales: tl.tensor, order_stride: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    ticket = tl.program_id(0)
    listed = lists + ticket.to(tl.int64) * words * 32
    biases = bias_lists + ticket * tl.cdiv(shared_keys, _LIST) * _LIST
    slots = tl.arange(0, KEYS)
    while ticket < items:
        item = tl.load(schedule + ticket)
        group, head, sample = item % groups, item // groups % heads, item // groups // heads
        bits, count = selection + item * words, tl.load(counts + item)
        own = weights + sample * shared_keys
        _list_keys(bits, words, key_order, listed, own, shared_keys, pooled, biases)
        for first in range(0, GROUP, QUERIES):
            start = head * order_stride + group * GROUP + first
            rows = tl.load(query_order + start + tl.arange(0, QUERIES))
            own_rows = load_rows(q, sample, head, rows, DIM, WIDTH)
            if key_scales is None:
                queries, scale = own_rows, LOG2E * DIM**-0.5
            else:
                wide = own_rows.to(tl.float32)
                step = tl.maximum(tl.max(tl.abs(wide), 1), 1e-8)[:, None] / 127
                queries = to_int8(wide / step)
                scale = step * key_step(key_scales, item // groups, WIDTH) * (LOG2E * DIM**-0.5)
            # A finite start keeps a tile of nothing but padding from giving NaN.
            state = (
                tl.zeros([QUERIES, WIDTH], tl.float32),
                tl.full([QUERIES], -1e30, tl.float32),
                tl.zeros([QUERIES], tl.float32),
            )
            # Rows are read a tile ahead, which lets Triton pipeline the gather.
            ahead = tl.load(listed + slots, slots < count, other=0)
            for start in range(0, count, KEYS):
                keys = gather_rows(k, sample, head, ahead, DIM, WIDTH)
                values = gather_rows(v, sample, head, ahead, DIM, WIDTH)
                slot = start + slots
                ahead = tl.load(listed + slot + KEYS, slot + KEYS < count, other=0)
                bias = tl.where(slot < count, 0.0, -float("inf"))
                state = _absorb(state, queries, keys, values, bias, scale)
            for start in tl.range(0, shared_keys, KEYS, num_stages=2):
                key = tl.multiple_of(start, KEYS) + slots
                real = tl.minimum(key, shared_keys - 1)
                keys = gather_rows(shared_k, sample, head, real, DIM, WIDTH)
                values = gather_rows(shared_v, sample, head, real, DIM, WIDTH)
                bias = tl.load(biases + key)
                state = _absorb(state, queries, keys, values, bias, scale)
            acc, peak, total = state
            divisor = tl.where(total == 0, 1.0, total)
            store_rows(out, sample, head, rows, acc / divisor[:, None], DIM)
            peak = tl.where(total == 0, -float("inf"), peak)
            tl.store(row_starts(peaks, sample, head, rows), peak / LOG2E, rows >= 0)
            tl.store(
                row_starts(lse, sample, head, rows), (peak + tl.log2(divisor)) / LOG2E, rows >= 0
            )
        ticket = tl.num_programs(0) + tl.atomic_add(tickets, 1, sem="relaxed")


@triton.jit
def _propagate(
    dq: tl.tensor, group: tl.tuple, k: tl.tensor, v: tl.tensor, bias: tl.tensor,
    sums: tl.tensor, rows: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Add one tile's dK and dV to `rows` of `sums`, and return dQ with its share."""
    q, d_out, offset, delta, ratio = group
    p = tl.exp2(tl.dot(q, k.T) * (LOG2E * DIM**-0.5) + bias[None, :] - offset[:, None])
    d_logits = (p * (tl.dot(d_out, v.T) * ratio - delta[:, None])).to(k.dtype)
    dq = tl.dot(d_logits, k, dq)
    # dK and dV are made transposed, so that every product has the queries' many rows.
    columns = tl.arange(0, k.shape[1])[:, None]
    target = sums + rows.to(tl.int64)[None, :] * (2 * DIM) + columns
    real = (bias[None, :] != -float("inf")) & (columns < DIM)
    kind = sums.dtype.element_ty
    tl.atomic_add(target + DIM, tl.dot(d_out.T, p.to(k.dtype)).to(kind), real, sem="relaxed")
    tl.atomic_add(target, tl.dot(q.T, d_logits).to(kind), real, sem="relaxed")
    return dq


@triton.jit(do_not_specialize=[*_SIZES, "tokens", "key_copies", "shared_copies"])
def _backward(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, shared_k: tl.tuple, shared_v: tl.tuple,
    weights: tl.tensor, selection: tl.tensor, counts: tl.tensor,
    query_order: tl.tensor, key_order: tl.tensor,
    heads: tl.tensor, groups: tl.tensor, words: tl.tensor,
    shared_keys: tl.tensor, pooled: tl.tensor,
    schedule: tl.tensor, items: tl.tensor, tickets: tl.tensor,
    lists: tl.tensor, bias_lists: tl.tensor,
    d_out: tl.tuple, dq: tl.tuple, terms: tl.tensor, exponents: tl.tensor,
    key_sums: tl.tensor, shared_sums: tl.tensor,
    tokens: tl.tensor, key_copies: tl.tensor, shared_copies: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    ticket = tl.program_id(0)
    listed = lists + ticket.to(tl.int64) * words * 32
    biases = bias_lists + ticket * tl.cdiv(shared_keys, _LIST) * _LIST
    slots = tl.arange(0, KEYS)
    while ticket < items:
        item = tl.load(schedule + ticket)
        lane, group = item // groups, item % groups
        head, sample = lane % heads, lane // heads
        bits, count = selection + item * words, tl.load(counts + item)
        own = weights + sample * shared_keys
        _list_keys(bits, words, key_order, listed, own, shared_keys, pooled, biases)
        to_keys = key_sums + item * key_copies // groups * tokens * (2 * DIM)
        to_shared = shared_sums + item * shared_copies // groups * shared_keys * (2 * DIM)
        # The weights carry dV's scale, and the logits' gradient carries dK's.
        dk_exponent, dv_exponent = tl.load(exponents + 2 * lane), tl.load(exponents + 2 * lane + 1)
        ratio = tl.exp2(dk_exponent - dv_exponent)
        for first in range(0, GROUP, QUERIES):
            position = group * GROUP + first + tl.arange(0, QUERIES)
            rows = tl.load(query_order + position)
            queries = (
                load_rows(q, sample, head, rows, DIM, WIDTH),
                load_rows(d_out, sample, head, rows, DIM, WIDTH),
                tl.load(terms + 2 * lane * groups * GROUP + position) - dv_exponent,
                tl.load(terms + (2 * lane + 1) * groups * GROUP + position) * ratio,
                ratio,
            )
            acc = tl.zeros([QUERIES, WIDTH], tl.float32)
            ahead = tl.load(listed + slots, slots < count, other=0)
            for start in range(0, count, KEYS):
                keys = gather_rows(k, sample, head, ahead, DIM, WIDTH)
                values = gather_rows(v, sample, head, ahead, DIM, WIDTH)
                slot = start + slots
                bias = tl.where(slot < count, 0.0, -float("inf"))
                acc = _propagate(acc, queries, keys, values, bias, to_keys, ahead, DIM)
                ahead = tl.load(listed + slot + KEYS, slot + KEYS < count, other=0)
            for start in tl.range(0, shared_keys, KEYS, num_stages=2):
                key = tl.multiple_of(start, KEYS) + slots
                real = tl.minimum(key, shared_keys - 1)
                keys = gather_rows(shared_k, sample, head, real, DIM, WIDTH)
                values = gather_rows(shared_v, sample, head, real, DIM, WIDTH)
                bias = tl.load(biases + key)
                acc = _propagate(acc, queries, keys, values, bias, to_shared, real, DIM)
            store_rows(dq, sample, head, rows, acc * (tl.exp2(-dk_exponent) * DIM**-0.5), DIM)
            tl.debug_barrier()  # the next queries add to the same rows, in a fixed order
        ticket = tl.num_programs(0) + tl.atomic_add(tickets, 1, sem="relaxed")


def _launch(kernel: Any, tiles: _Tiles, work: Work, *own: object) -> None:
    call, shared = work.call, work.shared
    _, heads, groups, words = call.selection.shape
    dim, items = call.q.shape[-1], work.schedule.shape[0]
    programs = min(items, 2 * gpu_limits(call.q.device).multiprocessors)
    lists = work.counts.new_empty(programs, words * 32)
    biases = shared.weights.new_empty(
        programs, triton.cdiv(shared.k.shape[1], _LIST.value), _LIST.value
    )
    launch(
        kernel, programs, *map(strided, (call.q, call.k, call.v, shared.k, shared.v)),
        shared.weights, call.selection, work.counts, call.query_order, call.key_order,
        heads, groups, words, shared.k.shape[1], shared.pooled, work.schedule, items, work.tickets,
        lists, biases, *own, dim, padded(dim), tiles.queries, tiles.keys,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    tiles = _tiles(_FORWARD, work.call.q)
    if work.key_scales is not None and tiles == _FORWARD[128][2]:
        tiles = _Tiles(128, 64, 8, 2)  # which leaves room for two programs only in INT8
    outputs = map(strided, (out, lse, peak))
    _launch(_forward, tiles, work, *outputs, work.key_scales, head_stride(work.call.query_order))


def additions_per_group(call: Call) -> int:
    return kernels.GROUP // _tiles(_BACKWARD, call.q).queries


def backward(work: Work, d_out: Tensor, sums: Sums, dq: Tensor) -> None:
    turns = [work]
    if torch.are_deterministic_algorithms_enabled():
        # One group of each head at a time: no two programs then add to one row.
        items = torch.arange(work.counts.numel(), device=dq.device)
        schedules = items.view(-1, work.counts.shape[2]).T.contiguous()
        turns = [work._replace(schedule=x, tickets=work.counts.new_zeros(1)) for x in schedules]
    for turn in turns:
        _launch(
            _backward, _tiles(_BACKWARD, dq), turn, strided(d_out), strided(dq), *sums,
            sums.keys.shape[3], sums.keys.shape[2], sums.shared.shape[2],
        )  # fmt: skip

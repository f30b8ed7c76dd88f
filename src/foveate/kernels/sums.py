"""The buffers into which the backward kernels add dK and dV, and the steps before and after them.

Adding dK and dV is what bounds the backward pass, so for bfloat16 inputs the sums are float16,
which halves the traffic and still has three more bits than the result. Two rules make that safe:

- Each head's sums are scaled by a power of two, taken from a bound that no sum can pass.
- Rounding error grows with the root of the number of additions, so the groups are divided among
  copies of the buffer, which are then added in float32.

float16 inputs, and `torch.use_deterministic_algorithms`, get float32 sums.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch
from foveate.kernels.rows import (
    CUBE,
    LOG2E,
    load_rows,
    padded,
    row_starts,
    store_rows,
    strided,
    zeros,
)
from foveate.kernels.work import Call, Work

# Additions that one float16 sum may take. A key that every group selects takes them all, and then
# errs 1.8 times as much as PyTorch's. Shared keys always take them all, and are cheap to copy.
_KEY_ADDITIONS = 640
_SHARED_ADDITIONS = 128
_ROWS, _BLOCKS = tl.constexpr(32), tl.constexpr(1024)


class Upstream(NamedTuple):
    """The gradients of the state, and what the forward pass returned."""

    d_out: Tensor
    d_lse: Tensor
    out: Tensor
    lse: Tensor
    peak: Tensor


class Sums(NamedTuple):
    """What a backward kernel reads beside the inputs, and where it adds.

    Attributes:
        terms: `[batch, heads, 2, query order]`: the log2-sum-exp (+inf for padding and for empty
            states), and `d_out · out − d_lse`.
        exponents: `[batch, heads, 2]`: log2 of the scales of dK and dV. dK lacks the softmax scale.
        keys, shared: `[batch, heads, copies, rows, 2 d]`, with dK and dV side by side. Group `g` of
            `G` adds to copy `g * copies // G`.
    """

    terms: Tensor
    exponents: Tensor
    keys: Tensor
    shared: Tensor


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    halved = dtype == torch.bfloat16 and not torch.are_deterministic_algorithms_enabled()
    return torch.float16 if halved else torch.float32


def _copies(dtype: torch.dtype, additions: int, most: int) -> int:
    return triton.cdiv(additions, most) if sum_dtype(dtype) == torch.float16 else 1


def bytes_per_head(call: Call, additions: int) -> int:
    """About what `start` will allocate for each head."""
    batch, tokens, _, dim = call.k.shape
    copies = _copies(call.k.dtype, additions, _KEY_ADDITIONS)
    return batch * copies * tokens * 2 * dim * sum_dtype(call.k.dtype).itemsize


@triton.jit(do_not_specialize=["heads", "length"])
def _row_terms(
    q: tl.tuple,
    d_out: tl.tuple,
    d_lse: tl.tuple,
    out: tl.tuple,
    lse: tl.tuple,
    peak: tl.tuple,
    order: tl.tensor,
    terms: tl.tensor,
    bounds: tl.tensor,
    heads: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    program, blocks = tl.program_id(0), length // _ROWS
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane = (sample * heads + head).to(tl.int64)
    position = block * _ROWS + tl.arange(0, _ROWS)
    rows = tl.load(order + position)
    upstream = load_rows(d_out, sample, head, rows, DIM, WIDTH).to(tl.float32)
    delta = tl.sum(upstream * load_rows(out, sample, head, rows, DIM, WIDTH).to(tl.float32), 1)
    total = tl.load(row_starts(lse, sample, head, rows), rows >= 0, other=-float("inf"))
    live = total != -float("inf")
    delta -= tl.load(row_starts(d_lse, sample, head, rows), live, other=0.0)
    total = tl.where(live, total, float("inf"))
    tl.store(terms + 2 * lane * length + position, total * LOG2E)
    tl.store(terms + (2 * lane + 1) * length + position, delta)
    if bounds is not None:
        # With p the query's largest weight, it adds at most p max|dO| to an entry of dV, and at
        # most p (|dO| max|V| + |delta|) max|Q| to an entry of dK.
        p = tl.exp(tl.load(row_starts(peak, sample, head, rows), live, other=0.0) - total)
        reach = p * tl.max(tl.abs(load_rows(q, sample, head, rows, DIM, WIDTH).to(tl.float32)), 1)
        largest = tl.max(tl.abs(upstream), 1)
        unit = upstream * (1.0 / tl.maximum(largest, 1e-37))[:, None]  # squares may underflow
        bound = bounds + (lane * 3) * blocks + block
        tl.store(bound, tl.sum(reach * largest * tl.sqrt(tl.sum(unit * unit, 1))))
        tl.store(bound + blocks, tl.sum(reach * tl.abs(delta)))
        tl.store(bound + 2 * blocks, tl.sum(p * largest))


@triton.jit(do_not_specialize=["heads", "blocks", "value_blocks"])
def _exponents(
    bounds: tl.tensor, longest: tl.tensor, exponents: tl.tensor,
    heads: tl.tensor, blocks: tl.tensor, value_blocks: tl.tensor,
) -> None:  # fmt: skip
    lane, slots = tl.program_id(0).to(tl.int64), tl.arange(0, _BLOCKS)
    by_value, by_delta, dv_bound, length = 0.0, 0.0, 0.0, 0.0
    for start in range(0, blocks, _BLOCKS):
        bound, real = bounds + lane * 3 * blocks + start + slots, start + slots < blocks
        by_value += tl.sum(tl.load(bound, real, other=0.0))
        by_delta += tl.sum(tl.load(bound + blocks, real, other=0.0))
        dv_bound += tl.sum(tl.load(bound + 2 * blocks, real, other=0.0))
    for start in range(0, value_blocks, _BLOCKS):
        at = (lane // heads * value_blocks + start + slots) * heads + lane % heads
        lengths = tl.load(longest + at, start + slots < value_blocks, other=0.0)
        length = tl.maximum(length, tl.max(lengths))
    side = tl.arange(0, 2)
    both = tl.where(side == 0, by_delta + by_value * length, dv_bound)
    # Rounding can at worst double a sum, and float16 ends just below 2^16.
    exponent = tl.floor(14 - tl.log2(tl.maximum(both, 1e-37)))
    tl.store(exponents + 2 * lane + side, tl.clamp(exponent, -100.0, 100.0))


def start(work: Work, upstream: Upstream, additions: int) -> Sums:
    """Zeroed sums, each row of which may be added to `additions` times.

    Sums in float16 need `Shared.longest`.
    """
    call, longest = work.call, work.shared.longest
    batch, tokens, heads, dim = call.k.shape
    length = call.query_order.shape[0]
    blocks = length // _ROWS.value
    terms = upstream.lse.new_empty(batch, heads, 2, length)
    bounds = None if longest is None else terms.new_empty(batch, heads, 3, blocks)
    launch(
        _row_terms, batch * blocks * heads, strided(call.q), *map(strided, upstream),
        call.query_order, terms, bounds, heads, length, dim, padded(dim), num_warps=8,
    )  # fmt: skip
    if longest is None:
        exponents = zeros(terms, batch, heads, 2)
    else:
        exponents, sizes = terms.new_empty(batch, heads, 2), (heads, blocks, longest.shape[1])
        launch(_exponents, batch * heads, bounds, longest, exponents, *sizes)

    def empty_sums(rows: int, most: int) -> Tensor:
        shape = (batch, heads, _copies(call.k.dtype, additions, most), rows, 2 * dim)
        return zeros(terms, *shape, dtype=sum_dtype(call.k.dtype))

    shared = empty_sums(work.shared.k.shape[1], _SHARED_ADDITIONS)
    return Sums(terms, exponents, empty_sums(tokens, _KEY_ADDITIONS), shared)


@triton.jit
def _added(
    sums: tl.tensor, lane: tl.tensor, copies: tl.tensor, length: tl.tensor, rows: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`rows` of a lane's sums, over all copies. Negative rows give zeros."""
    columns = tl.arange(0, WIDTH)[None, :]
    real = (rows[:, None] >= 0) & (columns < DIM)
    total = tl.zeros([rows.shape[0], WIDTH], tl.float32)
    for copy in range(copies):
        row = (lane * copies + copy) * length + rows[:, None]
        total += tl.load(sums + 2 * row * DIM + columns, real, 0.0).to(tl.float32)
    return total


_COUNTS = ["heads", "blocks", "cubes", "copies", "tokens", "shared_copies", "shared_keys", "pooled"]


@triton.jit(do_not_specialize=[*_COUNTS, "text_start"])
def _finish(
    sums: tl.tensor, shared: tl.tensor, exponents: tl.tensor, order: tl.tensor,
    dk: tl.tuple, dv: tl.tuple,
    heads: tl.tensor, blocks: tl.tensor, cubes: tl.tensor, copies: tl.tensor, tokens: tl.tensor,
    shared_copies: tl.tensor, shared_keys: tl.tensor, pooled: tl.tensor, text_start: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    lane, slots = (sample * heads + head).to(tl.int64), tl.arange(0, CUBE)
    for side in tl.static_range(2):
        of_shared = shared + side * DIM
        if block < cubes:
            rows = tl.load(order + block * CUBE + slots)
            mean = tl.where(block < pooled, block, -1) + tl.arange(0, 1)
            d_mean = _added(of_shared, lane, shared_copies, shared_keys, mean, DIM, WIDTH)
            total = _added(sums + side * DIM, lane, copies, tokens, rows, DIM, WIDTH)
            total += d_mean / tl.maximum(tl.sum((rows >= 0).to(tl.float32)), 1.0)
        else:
            key = pooled + (block - cubes) * CUBE + slots
            key = tl.where(key < shared_keys, key, -1)
            rows = tl.where(key >= 0, text_start + key - pooled, -1)
            total = _added(of_shared, lane, shared_copies, shared_keys, key, DIM, WIDTH)
        total *= tl.exp2(-tl.load(exponents + 2 * lane + side))
        if side == 0:
            store_rows(dk, sample, head, rows, total * DIM**-0.5, DIM)
        else:
            store_rows(dv, sample, head, rows, total, DIM)


def finish(work: Work, sums: Sums, dk: Tensor, dv: Tensor) -> None:
    """Write dK and dV: add the copies and each key's share of its cube's mean, and unscale."""
    call, pooled = work.call, work.shared.pooled
    batch, tokens, heads, dim = call.k.shape
    cubes = call.key_order.shape[0] // kernels.CUBE
    blocks = cubes + triton.cdiv(sums.shared.shape[3] - pooled, kernels.CUBE)
    launch(
        _finish, batch * blocks * heads, sums.keys, sums.shared, sums.exponents, call.key_order,
        strided(dk), strided(dv), heads, blocks, cubes, sums.keys.shape[2], tokens,
        *sums.shared.shape[2:4], pooled, call.text_start, dim, padded(dim), num_warps=8,
    )  # fmt: skip

"""Ordering keys by content, and moving them there. `ops.content` states the method."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate import kernels
from foveate.kernels.replay import launch, replayed
from foveate.kernels.rows import aligned, head_stride, load_rows, padded, store_rows, strided

_POWER_STEPS = tl.constexpr(kernels.POWER_STEPS)
_ROWS = tl.constexpr(128)
_MOVED = tl.constexpr(32)
_LEVELS = tl.constexpr(1024)  # to which a key's place along the direction is rounded


@triton.jit
def _described(
    logits: tl.tensor, order: tl.tensor, slots: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The logits of the keys in `slots` of `order`, and zeros from `count` on."""
    rows = tl.load(order + slots, slots < count, other=0)
    pointers = logits + rows[:, None] * WIDTH + tl.arange(0, WIDTH)
    return tl.load(pointers, slots[:, None] < count, other=0.0)


@triton.jit(do_not_specialize=["sample_stride", "order_stride", "heads", "tokens", "keys"])
def _halve(
    logits: tl.tensor, order: tl.tensor, halved: tl.tensor, along: tl.tensor,
    sample_stride: tl.tensor, order_stride: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor, keys: tl.tensor,
    WIDTH: tl.constexpr, SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Part one run of one lane. `along` is working memory."""
    runs = tl.cdiv(keys, SIZE)
    lane, first = (tl.program_id(0) // runs).to(tl.int64), tl.program_id(0) % runs * SIZE
    count, columns = tl.minimum(keys - first, SIZE), tl.arange(0, WIDTH)
    logits += lane * tokens * WIDTH
    order += lane // heads * sample_stride + lane % heads * order_stride + first
    halved, along = halved + lane * keys + first, along + lane * keys + first

    products, sums = tl.zeros([WIDTH, WIDTH], tl.float32), tl.zeros([_ROWS, WIDTH], tl.float32)
    for start in range(0, SIZE, _ROWS):
        x = _described(logits, order, start + tl.arange(0, _ROWS), count, WIDTH)
        products, sums = tl.dot(x.T, x, products), sums + x.to(tl.float32)
    total = tl.sum(sums, 0)
    spread = products - total[:, None] * total[None, :] / count
    on_diagonal = (columns[:, None] == columns[None, :]) & (spread > 0)
    widest = tl.argmax(tl.sum(tl.where(on_diagonal, spread, 0.0), 0), 0)
    direction = (columns == widest).to(tl.float32)
    for _ in range(_POWER_STEPS + 1):
        direction = tl.sum(spread * direction[None, :], 1)
        direction /= tl.maximum(tl.max(tl.abs(direction)), 1e-30)
    for start in range(0, SIZE, _ROWS):
        some = start + tl.arange(0, _ROWS)
        x = _described(logits, order, some, count, WIDTH)
        tl.store(along + some, tl.sum(x.to(tl.float32) * direction[None, :], 1), some < count)
    tl.debug_barrier()

    # No two ranks are equal, whatever the keys hold, so exactly half of them lie below the median.
    slots = tl.arange(0, SIZE)
    place = tl.load(along + tl.minimum(slots, count - 1))
    place -= tl.min(place)
    level = (place * (_LEVELS / tl.maximum(tl.max(place), 1e-30))).to(tl.int32)
    level = tl.where(slots < count, tl.minimum(tl.maximum(level, 0), _LEVELS - 2), _LEVELS - 1)
    ranks = level * SIZE + slots
    median, bit = tl.zeros([], tl.int32), tl.full([], _LEVELS * SIZE // 2, tl.int32)
    while bit > 0:
        below = tl.sum((ranks < (median | bit)).to(tl.int32))
        median |= tl.where(below <= SIZE // 2, bit, 0)
        bit = tl.where(below == SIZE // 2, 0, bit >> 1)
    low = (ranks < median).to(tl.int32)
    before = tl.cumsum(low) - low
    target = tl.where(low > 0, before, SIZE // 2 + slots - before)
    tl.store(halved + target, tl.load(order + slots, slots < count), slots < count)


@replayed
def order_by(logits: Tensor, order: Tensor, keys: int) -> tuple[Tensor]:
    """The first `keys` of `order`, for each lane of `logits` `[batch, heads, tokens, queries]`."""
    batch, heads, tokens, width = logits.shape
    along = logits.new_empty(batch, heads, keys, dtype=torch.float32)
    size, sample_stride = kernels.RUN, 0
    while size > kernels.CUBE:
        halved = order.new_empty(batch, heads, keys)
        launch(
            _halve, batch * heads * triton.cdiv(keys, size), logits, order, halved, along,
            sample_stride, head_stride(order), heads, tokens, keys, width, size,
            num_warps=8 if size > 1024 else max(1, size // 512),
        )  # fmt: skip
        order, size, sample_stride = halved, size // 2, heads * keys
    return (order,)


@triton.jit(do_not_specialize=["heads", "tokens", "keys", "text_start"])
def _move(
    k: tl.tuple, v: tl.tuple, new_k: tl.tuple, new_v: tl.tuple, order: tl.tensor, places: tl.tensor,
    heads: tl.tensor, tokens: tl.tensor, keys: tl.tensor, text_start: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    program, blocks = tl.program_id(0), tl.cdiv(tokens, _MOVED)
    head, block, sample = program % heads, program // heads % blocks, program // heads // blocks
    slots = block * _MOVED + tl.arange(0, _MOVED)
    text = tl.where(slots < tokens, text_start + slots - keys, -1)
    own = order + (sample * heads + head).to(tl.int64) * keys
    source = tl.load(own + slots, slots < keys, other=text)
    target = tl.load(places + slots, slots < keys, other=text)
    store_rows(new_k, sample, head, target, load_rows(k, sample, head, source, DIM, WIDTH), DIM)
    store_rows(new_v, sample, head, target, load_rows(v, sample, head, source, DIM, WIDTH), DIM)


def arranged(
    k: Tensor, v: Tensor, order: Tensor, places: Tensor, text_start: int
) -> tuple[Tensor, Tensor]:
    """k and v with the rows in `order` at `places`. The others lie from `text_start` on."""
    return _arranged(aligned(k), aligned(v), order.contiguous(), places, text_start)


@replayed
def _arranged(
    k: Tensor, v: Tensor, order: Tensor, places: Tensor, text_start: int
) -> tuple[Tensor, Tensor]:
    (batch, tokens, heads, dim), new_k, new_v = k.shape, k.new_empty(k.shape), v.new_empty(v.shape)
    launch(
        _move, batch * triton.cdiv(tokens, _MOVED.value) * heads,
        *map(strided, (k, v, new_k, new_v)), order, places,
        heads, tokens, order.shape[2], text_start, dim, padded(dim),
    )  # fmt: skip
    return new_k, new_v

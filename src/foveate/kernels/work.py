"""One call's inputs, and what both families of attention kernels derive from them first."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveate.kernels.int8 import Rounded
from foveate.kernels.pool import Shared
from foveate.kernels.replay import launch
from foveate.kernels.rows import count_bits

_LANES, _GROUPS = tl.constexpr(16), tl.constexpr(256)


class Call(NamedTuple):
    """The arguments of `ops.sparse.attend`, which describes them."""

    q: Tensor
    k: Tensor
    v: Tensor
    selection: Tensor
    query_order: Tensor
    key_order: Tensor
    text_mask: Tensor | None
    text_start: int
    tail: bool


class Work(NamedTuple):
    """An item is one group of one head, and a lane is one head of one sample.

    Attributes:
        counts: of each item's keys.
        schedule: the order in which the items are taken.
        tickets: a zero, with which a kernel counts the items that it has taken.
        key_scales: if k and the shared keys are int8, their `Rounded.scales`.
    """

    call: Call
    shared: Shared
    counts: Tensor
    schedule: Tensor
    tickets: Tensor
    key_scales: Tensor | None


@triton.jit(do_not_specialize=["words"])
def _count(selection: tl.tensor, counts: tl.tensor, words: tl.tensor) -> None:
    item = tl.program_id(0).to(tl.int64)
    total = tl.zeros([1024], tl.int32)
    for start in range(0, words, 1024):
        word = start + tl.arange(0, 1024)
        total += count_bits(tl.load(selection + item * words + word, word < words, other=0))
    tl.store(counts + item, tl.sum(total))


@triton.jit
def _survey(counts: tl.tensor, lanes: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """For each of `lanes`, an item's mean count, and how many items have over twice that."""
    rows = counts + lanes[:, None] * groups
    total, long = tl.zeros(lanes.shape, tl.int64), tl.zeros(lanes.shape, tl.int32)
    for start in range(0, groups, _GROUPS):
        group = start + tl.arange(0, _GROUPS)[None, :]
        total += tl.sum(tl.load(rows + group, group < groups, other=0).to(tl.int64), 1)
    usual = (total // groups).to(tl.int32)
    for start in range(0, groups, _GROUPS):
        group = start + tl.arange(0, _GROUPS)[None, :]
        count = tl.load(rows + group, group < groups, other=0)
        long += tl.sum((count > 2 * usual[:, None]).to(tl.int32), 1)
    return usual, long


@triton.jit(do_not_specialize=["lanes", "groups"])
def _schedule(
    counts: tl.tensor, schedule: tl.tensor, tickets: tl.tensor, lanes: tl.tensor, groups: tl.tensor
) -> None:
    """Long items go first, so that none is left to finish alone.

    Those that stand far out, as text queries do, lead. Otherwise a lane's items stay together, so
    that its keys stay in L2.
    """
    lane = tl.program_id(0)
    tl.store(tickets, 0, lane == 0)
    own = tl.sum(_survey(counts, lane + tl.arange(0, 1), groups)[0])
    next_long, next_usual = 0, 0
    for first in range(0, lanes, _LANES):
        other = first + tl.arange(0, _LANES)
        usual, long = _survey(counts, tl.minimum(other, lanes - 1), groups)
        ahead = (usual > own) | ((usual == own) & (other < lane))
        next_long += tl.sum(tl.where(ahead & (other < lanes), long, 0))
        next_usual += tl.sum(tl.where(other < lanes, tl.where(ahead, groups, long), 0))
    for start in range(0, groups, _GROUPS):
        index = tl.arange(0, _GROUPS)
        item, real = lane * groups + start + index, start + index < groups
        stands_out = (tl.load(counts + item, real, other=0) > 2 * own).to(tl.int32)
        before = tl.cumsum(stands_out) - stands_out
        place = tl.where(stands_out > 0, next_long + before, next_usual + index - before)
        tl.store(schedule + place, item, real)
        next_long += tl.sum(stands_out)
        next_usual += _GROUPS - tl.sum(stands_out)


def prepare(call: Call, shared: Shared, keys: Rounded | None = None) -> Work:
    """With rounded `keys`, attention is in INT8."""
    if keys is not None:
        call, shared = call._replace(k=keys.rows), shared._replace(k=keys.shared)
    batch, heads, groups, words = call.selection.shape
    counts, tickets = call.selection.new_empty(batch, heads, groups), call.selection.new_empty(1)
    schedule = counts.new_empty(counts.numel(), dtype=torch.int64)
    launch(_count, counts.numel(), call.selection, counts, words)
    launch(_schedule, batch * heads, counts, schedule, tickets, batch * heads, groups)
    return Work(call, shared, counts, schedule, tickets, None if keys is None else keys.scales)

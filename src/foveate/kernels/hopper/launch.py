"""The Hopper kernels' arguments, in the order of the structs that receive them."""

import functools

from torch import Tensor

from foveate.kernels.hopper.build import LIST, launch
from foveate.kernels.rows import card
from foveate.kernels.sums import Sums
from foveate.kernels.work import Call, Work


def _strided(*tensors: Tensor) -> list[int]:
    return [
        field
        for x in tensors
        for field in (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3]))
    ]


def _lists(work: Work) -> Tensor:
    return work.counts.new_empty(card(work.counts.device).multiprocessors, LIST)


def _work(work: Work, lists: Tensor) -> list[int]:
    call, shared = work.call, work.shared
    _, heads, groups, words = call.selection.shape
    tables = (call.selection, work.counts, call.query_order, call.key_order, work.schedule)
    return [
        *_strided(call.q, call.k, call.v, shared.k, shared.v),
        *(x.data_ptr() for x in (shared.weights, *tables, lists)),
        *(heads, groups, words, shared.k.shape[1], shared.pooled, work.counts.numel()),
    ]


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    lists, tickets = _lists(work), work.counts.new_zeros(1)
    outputs = [*_strided(out, lse, peak), tickets.data_ptr()]
    launch("forward", out, min(work.counts.numel(), len(lists)), _work(work, lists), outputs)


def mark(
    means: Tensor,
    normalisers: Tensor,
    k: Tensor,
    order: Tensor,
    keys: int,
    thresholds: Tensor,
    selection: Tensor,
) -> None:
    """Set the bits of the first `keys` of `order` whose ranks reach `thresholds`."""
    batch, heads, groups = thresholds.shape
    blocks, tiles = batch * heads * -(-groups // 64), -(-keys // 128)
    span = _span(blocks, tiles, card(k.device).multiprocessors)
    pointers = (x.data_ptr() for x in (normalisers, thresholds, order))
    job = [*_strided(means, k), *pointers, *_strided(selection), heads, groups, keys, span]
    launch("mark", k, blocks * -(-tiles // span), job)


@functools.cache
def _span(blocks: int, tiles: int, multiprocessors: int) -> int:
    """The tiles to a block that end the last wave soonest. A block's start costs about two."""

    def time(span: int) -> int:
        return -(-blocks * -(-tiles // span) // multiprocessors) * (span + 2)

    return min(range(1, min(tiles, 128) + 1), key=time)


def additions_per_group(call: Call) -> int:
    return 1


def backward(work: Work, d_out: Tensor, sums: Sums, dq: Tensor) -> None:
    lists = _lists(work)
    locks = lists.new_zeros(len(lists))
    sizes = (len(lists), sums.keys.shape[3], sums.keys.shape[2], sums.shared.shape[2])
    gradients = [*_strided(d_out, dq), *(x.data_ptr() for x in (*sums, locks)), *sizes]
    launch("backward", dq, work.counts.numel(), _work(work, lists), gradients)

"""The Hopper kernels' arguments, in the order of the structs that receive them."""

from torch import Tensor

from foveate.kernels.hopper.build import LIST, launch
from foveate.kernels.rows import card, tiles_per_program, zeros
from foveate.kernels.sums import Sums
from foveate.kernels.work import Call, Work


def _strided(*tensors: Tensor) -> list[Tensor | int]:
    fields: list[Tensor | int] = []
    for x in tensors:
        fields += [x, *(stride * x.element_size() for stride in x.stride()[:3])]
    return fields


def _lists(work: Work) -> Tensor:
    return work.counts.new_empty(card(work.counts.device).multiprocessors, LIST)


def _work(work: Work, lists: Tensor) -> list[Tensor | int]:
    call, shared = work.call, work.shared
    _, heads, groups, words = call.selection.shape
    tables = (call.selection, work.counts, call.query_order, call.key_order, work.schedule)
    return [
        *_strided(call.q, call.k, call.v, shared.k, shared.v),
        *(shared.weights, *tables, lists),
        *(heads, groups, words, shared.k.shape[1], shared.pooled, work.counts.numel()),
    ]


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    lists, int8 = _lists(work), work.steps is not None
    outputs = [*_strided(out, lse, peak), work.tickets, 0 if work.steps is None else work.steps]
    blocks = min(work.counts.numel(), len(lists))
    launch("forward", out, blocks, _work(work, lists), outputs, int8=int8)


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
    span = tiles_per_program(blocks, tiles, card(k.device).multiprocessors)
    pointers = normalisers, thresholds, order
    job = [*_strided(means, k), *pointers, *_strided(selection), heads, groups, keys, span]
    launch("mark", k, blocks * -(-tiles // span), job)


def additions_per_group(call: Call) -> int:
    return 1


def backward(work: Work, d_out: Tensor, sums: Sums, dq: Tensor) -> None:
    lists = _lists(work)
    locks = zeros(lists, len(lists))
    sizes = (len(lists), sums.keys.shape[3], sums.keys.shape[2], sums.shared.shape[2])
    gradients = [*_strided(d_out, dq), *sums, locks, *sizes]
    launch("backward", dq, work.counts.numel(), _work(work, lists), gradients)

"""The Hopper kernels' arguments, in the order of the structs that receive them."""

from torch import Tensor

from foveate.kernels.hopper.build import launch
from foveate.kernels.rows import card
from foveate.kernels.sums import Sums
from foveate.kernels.work import Call, Work


def _strided(*tensors: Tensor) -> list[int]:
    return [
        field
        for x in tensors
        for field in (x.data_ptr(), *(stride * x.element_size() for stride in x.stride()[:3]))
    ]


def _work(work: Work) -> list[int]:
    call, shared = work.call, work.shared
    _, heads, groups, words = call.selection.shape
    tables = (call.selection, work.counts, call.query_order, call.key_order, work.schedule)
    return [
        *_strided(call.q, call.k, call.v, shared.k, shared.v),
        *(x.data_ptr() for x in (shared.weights, *tables)),
        *(heads, groups, words // 2, shared.k.shape[1], shared.pooled, work.counts.numel()),
    ]


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    tickets = work.counts.new_zeros(1)
    blocks = min(work.counts.numel(), card(out.device).multiprocessors)
    launch("forward", out, blocks, _work(work), [*_strided(out, lse, peak), tickets.data_ptr()])


def additions_per_group(call: Call) -> int:
    return 1


def backward(work: Work, d_out: Tensor, sums: Sums, dq: Tensor) -> None:
    sizes = (sums.keys.shape[3], sums.keys.shape[2], sums.shared.shape[2])
    gradients = [*_strided(d_out, dq), *(x.data_ptr() for x in sums), *sizes]
    launch("backward", dq, work.counts.numel(), _work(work), gradients)

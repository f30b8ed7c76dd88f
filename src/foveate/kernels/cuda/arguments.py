"""The arguments that all the CUDA kernels share, in the order of the structs in keys.cuh."""

from torch import Tensor

from foveate.kernels.rows import head_stride
from foveate.kernels.work import Work

Fields = list[Tensor | int]


def strided_fields(*tensors: Tensor) -> Fields:
    fields: Fields = []
    for x in tensors:
        fields += [x, *(stride * x.element_size() for stride in x.stride()[:3])]
    return fields


def work_fields(work: Work, lists: Tensor) -> Fields:
    call, shared = work.call, work.shared
    _, heads, groups, words = call.selection.shape
    tables = (call.selection, work.counts, call.query_order, call.key_order, work.schedule)
    return [
        *strided_fields(call.q, call.k, call.v, shared.k, shared.v),
        *(shared.weights, *tables, lists),
        *(heads, groups, words, shared.k.shape[1], shared.pooled, work.counts.numel()),
        head_stride(call.query_order),
    ]

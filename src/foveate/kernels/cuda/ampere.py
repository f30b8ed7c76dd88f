"""Launches the INT8 forward kernel that uses mma.sync. The portable kernels do all the rest."""

from torch import Tensor

from foveate.kernels import portable
from foveate.kernels.cuda.arguments import strided_fields, work_fields
from foveate.kernels.cuda.build import LIST, Kernel, launch
from foveate.kernels.int8 import rounded_values
from foveate.kernels.rows import gpu_limits
from foveate.kernels.work import Work

ROUNDS_VALUES = True
additions_per_group, backward = portable.additions_per_group, portable.backward

_BLOCKS_PER_MULTIPROCESSOR = 2


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    if work.key_scales is None:
        return portable.forward(work, out, lse, peak)
    values = rounded_values(work.call.v, work.shared)
    blocks = _BLOCKS_PER_MULTIPROCESSOR * gpu_limits(out.device).multiprocessors
    lists = work.counts.new_empty(min(blocks, work.counts.numel()), LIST)
    call, shared = work.call._replace(v=values.rows), work.shared._replace(v=values.shared)
    inputs = work_fields(work._replace(call=call, shared=shared), lists)
    outputs = [*strided_fields(out), work.tickets, work.key_scales, values.scales]
    kernel = Kernel("mma_forward", out.shape[3], out.dtype, int8=True)
    return launch(kernel, out.device, len(lists), inputs, outputs)

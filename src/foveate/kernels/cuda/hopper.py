"""Launches the kernels for the H100 and H200."""

from torch import Tensor

from foveate.kernels.cuda.arguments import strided_fields, work_fields
from foveate.kernels.cuda.build import LIST, Kernel, launch
from foveate.kernels.rows import gpu_limits, tiles_per_program, zeros
from foveate.kernels.sums import Sums
from foveate.kernels.work import Call, Work

ROUNDS_VALUES = False


def _lists(work: Work) -> Tensor:
    return work.counts.new_empty(gpu_limits(work.counts.device).multiprocessors, LIST)


def forward(work: Work, out: Tensor, lse: Tensor, peak: Tensor) -> None:
    lists, scales = _lists(work), work.key_scales
    outputs = [*strided_fields(out, lse, peak), work.tickets, 0 if scales is None else scales]
    kernel = Kernel("hopper_forward", out.shape[3], out.dtype, int8=scales is not None)
    blocks = min(work.counts.numel(), len(lists))
    launch(kernel, out.device, blocks, work_fields(work, lists), outputs)


def mark(
    criteria: tuple[Tensor, Tensor, Tensor],
    k: Tensor,
    order: Tensor,
    keys: int,
    selection: Tensor,
    units: Tensor | None,
    weights: Tensor | None,
) -> None:
    """Set the bits of the first `keys` of `order` whose ranks reach the thresholds."""
    means, normalisers, thresholds = criteria
    batch, heads, groups = thresholds.shape
    blocks, tiles = batch * heads * -(-groups // 64), -(-keys // 128)
    span = tiles_per_program(blocks, tiles, gpu_limits(k.device).multiprocessors)
    optional = [0 if x is None else x for x in (units, weights)]
    job = [*strided_fields(means, k), normalisers, *optional, thresholds, order]
    job += [*strided_fields(selection), heads, groups, keys, span]
    kernel = Kernel("hopper_mark", k.shape[3], k.dtype, units is not None, means.shape[1] // groups)
    launch(kernel, k.device, blocks * -(-tiles // span), job)


def additions_per_group(call: Call) -> int:
    return 1


def backward(work: Work, d_out: Tensor, sums: Sums, dq: Tensor) -> None:
    lists = _lists(work)
    locks = zeros(lists, len(lists))
    sizes = (len(lists), sums.keys.shape[3], sums.keys.shape[2], sums.shared.shape[2])
    gradients = [*strided_fields(d_out, dq), *sums, locks, *sizes]
    kernel = Kernel("hopper_backward", dq.shape[3], dq.dtype)
    launch(kernel, dq.device, work.counts.numel(), work_fields(work, lists), gradients)

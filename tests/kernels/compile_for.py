"""Compile every Triton kernel for a GPU that need not be present, and print what each needs.

Usage: compile_for.py CAPABILITY HEAD_SIZE...  The launchers run unchanged on CPU tensors, with
each launch turned into a compilation.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from foveate.kernels import attend, content, int8, pool, portable, repair, select, vae
from foveate.kernels.rows import GpuLimits
from foveate.ops.order import layout_of

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


def main(capability, dims):
    class Driver:
        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernel = launch(self, *args, grid=grid, warmup=True, **kwargs)
        needs[kernel.name, dim] = max(kernel.metadata.shared, needs.get((kernel.name, dim), 0))

    needs, launch = {}, triton.JITFunction.run
    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    limits = GpuLimits(132, SHARED_KIB[capability] * 1024, capability // 10)
    portable.gpu_limits = select.gpu_limits = lambda device: limits
    layout = layout_of((4, 8, 8), torch.device("cpu"))
    for dim in dims:
        x = torch.zeros(1, 256, 2, dim, dtype=torch.bfloat16)
        keep, sample = torch.ones(1, 2, 2), torch.arange(256, dtype=torch.int32)
        criteria = select.aim(x, layout.queries, x, sample, sample, keep)
        select.mark(criteria, x, layout.keys, 256, sample, "triton")
        selection = select.select(x, x, *layout[:2], sample, keep, 256, "triton")
        (order,) = content.order_by(x.new_zeros(1, 2, 256, 32), layout.keys, 256)
        content.arranged(x, x, order, layout.keys, 0)
        if dim <= repair.LARGEST_FITTED:
            repair.fit(x, x)
        repair.repair(x, x, torch.zeros(1, 2, dim, dim), torch.zeros(1, 2, 1, dim))
        call = attend.Call(x, x, x, selection, *layout[:2], x[:, :3, 0, 0].bool(), 253, True)
        attend.forward(call, "triton", int8=True)
        attend.select_weighted(call._replace(selection=keep), sample, 253, "triton", None)
        int8.rounded_values(x, pool.pool(x, x, *call[5:], pool.Extras(value_ranges=True)))
        vae.activate(x, *[torch.zeros(dim), x, torch.zeros(dim)], x)
        state = attend.forward(call, "triton")
        attend.backward(call, attend.Upstream(*state[:2], *state), "triton")
    print(json.dumps({"limit": limits.shared_memory, "needs": [[*k, v] for k, v in needs.items()]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), [int(dim) for dim in sys.argv[2:]])

"""Times this GPU's kernels for the planner."""

import functools
from collections.abc import Callable
from statistics import linear_regression

import torch
from torch import Tensor, nn

from foveate.devices import best_device, compute_dtype, device_name, milliseconds
from foveate.kernels import GROUP
from foveate.ops.attention import attention
from foveate.ops.backends import AUTO
from foveate.ops.dense import dense_attention
from foveate.ops.order import layout_of
from foveate.ops.selection import select
from foveate.ops.sparse import attend
from foveate.policy.cluster import Gpu, Kernels, reference_gpu

_SHARES = 0.05, 0.2  # where planning matters


def _milliseconds(attending: Callable[..., Tensor], inputs: Tensor, backward: bool) -> float:
    upstream, *leaves = (x.detach().requires_grad_(backward) for x in inputs)

    @torch.enable_grad()
    def call() -> None:
        out = attending(*leaves)
        if backward:
            torch.autograd.grad(out, leaves, upstream)

    call()
    return milliseconds(call, inputs.device, seconds=0.05)


def _kernels(head_dim: int, device: torch.device) -> Kernels:
    heads, tokens = (8, 65536) if device.type == "cuda" else (1, 512)
    inputs = torch.randn(4, 1, tokens, heads, head_dim, dtype=compute_dtype(device), device=device)
    pairs, grid, rows = heads * tokens**2 / 1e9, (tokens // GROUP, 8, 16), []
    for backward in (False, True):
        sparse = (functools.partial(attention, grid=grid, keep=share) for share in _SHARES)
        dense_ms = _milliseconds(dense_attention, inputs, backward)
        times = [_milliseconds(each, inputs, backward) for each in sparse]
        slope, start = linear_regression(_SHARES, times)
        rows.append([ms / pairs for ms in (dense_ms, start, slope)])
    dense, fixed, kept = (
        (max(0, one), max(0, both - one)) for one, both in zip(*rows, strict=True)
    )
    return Kernels(head_dim=head_dim, dense=dense, fixed=fixed, kept=kept)


@torch.no_grad()
def measure_card(head_dims: list[int]) -> Gpu:
    device = best_device()
    dtype, on_gpu = compute_dtype(device), device.type == "cuda"

    def seconds(call: Callable[[], object]) -> float:
        call()
        return milliseconds(call, device, 0.1) / 1000

    tokens, width = (32768, 2048) if on_gpu else (512, 128)
    x = torch.randn(tokens, width, device=device, dtype=dtype)
    layers = (
        nn.LayerNorm(width),
        nn.Linear(width, 4 * width),
        nn.GELU(),
        nn.Linear(4 * width, width),
    )
    matmul = 16 * tokens * width**2 / seconds(functools.partial(nn.Sequential(*layers).to(x), x))
    copy = 2 * x.nbytes / seconds(functools.partial(x.clone))
    q, layout = x[None, :GROUP, None, :GROUP], layout_of((1, 1, GROUP), device)
    chosen = select(q, q, layout, q.new_full((), 0.5, dtype=torch.float32), AUTO)
    call = seconds(functools.partial(attend, q, q, q, chosen, layout, True, AUTO))
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30 if on_gpu else None
    return Gpu(
        name=device_name(device),
        memory_gib=memory or reference_gpu().memory_gib,
        matmul_tflops=matmul / 1e12,
        copy_gb=copy / 1e9,
        call_ms=1000 * call,
        kernels=tuple(_kernels(head_dim, device) for head_dim in head_dims),
    )

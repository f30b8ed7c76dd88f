"""Times attention as a consumer GPU runs it, on any GPU: with mma.sync and 99 KiB of shared memory.

It shows the kernels' efficiency beside others under the same limits. It cannot show a GeForce's own
speed, since there INT8 has four times the rate of bfloat16 and not twice.
"""

import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from foveate.bench import contenders, operator
from foveate.bench.contenders import Inputs
from foveate.bench.other_attention import sol
from foveate.devices import milliseconds
from foveate.ops.attention import attention
from foveate.ops.backends import TRITON
from foveate.ops.dense import dense_attention
from foveate.ops.order import Grid

OURS, SOL, DENSE_INT8 = "Foveate, INT8", "Sol", "comfy-kitchen's dense INT8"
COMPARED_ERROR = 0.05
_KEEPS, _TAUS = (0.05, 0.1, 0.2, 0.4), (1.3, 0.8, 0.3)
_SLOPE_FROM, _SLOPE_TO = 0.1, 0.4


class Row(NamedTuple):
    """`setting` is a keep ratio, or Sol's tau."""

    name: str
    setting: float
    error: float
    forward_ms: float
    backward_ms: float | None = None


def _forward_passes(
    inputs: Inputs, grid: Grid
) -> Iterator[tuple[str, float, Callable[[], Tensor]]]:
    ours = functools.partial(attention, *inputs, grid=grid)
    for keep in _KEEPS:
        yield OURS, keep, functools.partial(ours, keep=keep, backend="ampere", int8=True)
    for keep in (_SLOPE_FROM, _SLOPE_TO):
        yield (
            f"{OURS}, Triton",
            keep,
            functools.partial(ours, keep=keep, backend="triton", int8=True),
        )
    if importlib.util.find_spec("comfy_kitchen"):
        from comfy_kitchen import int8_attention

        for keep in (_SLOPE_FROM, _SLOPE_TO):
            yield "Foveate, kitchen", keep, functools.partial(ours, keep=keep, backend="kitchen")
        for tau in _TAUS:
            yield SOL, tau, functools.partial(sol, tau, *inputs)
        by_head = [x.transpose(1, 2) for x in inputs]
        yield DENSE_INT8, 1.0, lambda: int8_attention(*by_head).transpose(1, 2)


def _trainable(inputs: Inputs, grid: Grid, exact: Tensor) -> Iterator[Row]:
    """Rows for the kernels with a backward pass, whose gradients are checked before timing."""
    case = operator.checked_case(inputs, grid)
    found = [("FlashAttention-2", 1.0, contenders.dense(case, SDPBackend.FLASH_ATTENTION))]
    for keep in (_SLOPE_FROM, _SLOPE_TO):
        found.append(("Foveate, 16 bits, Triton", keep, contenders.operator(case, keep, TRITON)))
    for name, keep, contender in found:
        row = operator.measure(contender, exact[:, contender.rows])
        yield Row(name, keep, row["error"], row["forward_ms"], row["backward_ms"])


def measure(inputs: Inputs, grid: Grid) -> list[Row]:
    """The process must be held to the limits already, and its kernels are checked for that."""
    exact, rows = dense_attention(*inputs).float(), []
    with torch.no_grad():
        for name, setting, call in _forward_passes(inputs, grid):
            error = operator.relative_error(call(), exact)
            rows.append(Row(name, setting, error, milliseconds(call, exact.device, 0.15)))
    rows += _trainable(inputs, grid, exact)
    if used := [name for name, code in machine_code(inputs[0]) if "GMMA" in code]:
        raise operator.WrongResultError(f"the kernel {used[0]} uses wgmma, which a GeForce lacks")
    return rows


def machine_code(q: Tensor) -> Iterator[tuple[str, str]]:
    """The name and the SASS of each of Foveate's kernels that this process has compiled."""
    from triton import JITFunction
    from triton.tools.disasm import get_sass

    from foveate.kernels.cuda.build import LOADED, cubin_of

    for kernel in LOADED:
        yield kernel.name, get_sass(cubin_of(kernel, q.device))
    modules = (x for name, x in [*sys.modules.items()] if name.startswith("foveate.kernels."))
    functions: dict[int, Any] = {
        id(x): x for module in modules for x in vars(module).values() if isinstance(x, JITFunction)
    }
    for function in functions.values():
        for compiled, *_ in function.device_caches.values():
            yield from ((each.name, each.asm["sass"]) for each in compiled.values())


def _time_at(rows: Sequence[Row], name: str, error: float) -> float | None:
    """The time at an error, interpolated between the two nearest settings.

    It is None if all settings have a larger error, or all a smaller one.
    """
    points = sorted((math.log(x.error), math.log(x.forward_ms)) for x in rows if x.name == name)
    if not points or not points[0][0] <= math.log(error) <= points[-1][0]:
        return None
    errors, times = np.array(points).T
    return math.exp(np.interp(math.log(error), errors, times))


def speed_over_sol(rows: Sequence[Row]) -> float | None:
    """Foveate's speed relative to Sol's, where both have the error `COMPARED_ERROR`."""
    ours, theirs = (_time_at(rows, name, COMPARED_ERROR) for name in (OURS, SOL))
    return theirs / ours if ours and theirs else None


def time_for_a_key(rows: Sequence[Row]) -> float | None:
    """Foveate's time per key, relative to that of comfy-kitchen's dense INT8 kernel."""
    times = {(row.name, row.setting): row.forward_ms for row in rows}
    slope = (times[OURS, _SLOPE_TO] - times[OURS, _SLOPE_FROM]) / (_SLOPE_TO - _SLOPE_FROM)
    return slope / times[DENSE_INT8, 1.0] if (DENSE_INT8, 1.0) in times else None

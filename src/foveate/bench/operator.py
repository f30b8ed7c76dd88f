"""The operator benchmark: each contender is checked, then timed forward and backward."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from foveate.bench import contenders, peers, timing
from foveate.bench.contenders import Case, Contender, Inputs
from foveate.devices import milliseconds
from foveate.kernels import GROUP
from foveate.ops.backends import AUTO, HOPPER, TRITON, resolve
from foveate.ops.order import Grid, spread

OPERATOR = "Foveate"
KERNEL = "Foveate kernel"
EIGHT_BITS = "Foveate, 8 bits"
YARDSTICK = "Queries pooled by 16"
_OURS = OPERATOR, KERNEL, EIGHT_BITS
_PRODUCTS = {"forward": 4, "backward": 10}  # operations for a pair of tokens and a channel
_CHECKED_GROUPS = 16
_MOST_ERROR = 0.03  # well above bfloat16's rounding, and well below a wrong key or scale


class WrongResultError(ArithmeticError):
    pass


def relative_error(x: Tensor, exact: Tensor) -> float:
    return float((x.detach().float() - exact.detach()).norm() / exact.detach().norm())


def _lineup(
    case: Case, keeps: Sequence[float], with_peers: bool
) -> Iterator[tuple[str, float, Callable[[], Contender]]]:
    q, make = case.inputs[0], functools.partial
    on_gpu = q.device.type == "cuda"
    if on_gpu:
        yield "cuDNN", 1.0, make(contenders.dense, case, SDPBackend.CUDNN_ATTENTION)
    if with_peers or not on_gpu or torch.cuda.get_device_capability() < (9, 0):
        name = "FlashAttention-2" if on_gpu else "PyTorch dense"
        yield name, 1.0, make(contenders.dense, case, SDPBackend.FLASH_ATTENTION)
    best = resolve(AUTO, q.device, q.dtype, q.shape[-1])
    for keep in keeps:
        yield OPERATOR, keep, make(contenders.operator, case, keep, AUTO)
        yield KERNEL, keep, make(contenders.kernel, case, keep, best)
        if on_gpu:
            yield EIGHT_BITS, keep, make(contenders.operator, case, keep, AUTO, int8=True)
        if not (on_gpu and with_peers):
            continue
        if best is HOPPER:
            yield "Foveate, Triton", keep, make(contenders.operator, case, keep, TRITON)
        yield "FlexAttention blocks", keep, make(peers.flex_blocks, case, keep)
        yield "FlexAttention window", keep, make(peers.flex_window, case, keep)
        if importlib.util.find_spec("fastvideo_kernel"):
            yield "VSA CUDA", keep, make(peers.vsa, case, keep, "block_sparse_attn_sm90")
            yield "VSA Triton", keep, make(peers.vsa, case, keep, "block_sparse_attn_triton")


def _check(contender: Contender) -> tuple[Tensor, float | None]:
    """Check a contender's output and gradients, and return that output and its peak memory."""
    leaves = [x.detach().requires_grad_(contender.trains) for x in contender.inputs]
    rows = contender.rows
    upstream = torch.zeros_like(leaves[0])
    upstream[:, rows] = torch.randn_like(upstream[:, rows])
    with timing.PeakMemory(rows.device) as memory:
        out = contender.run(*leaves)
        gradients = torch.autograd.grad(out, leaves, upstream) if contender.trains else ()
    out = out.detach()[:, rows]
    q, k, v = leaves

    def expected(dtype: torch.dtype) -> list[Tensor]:
        last = [x.detach()[:, :, -1:].to(dtype).requires_grad_() for x in (q[:, rows], k, v)]
        want = contender.expect(*last)
        gradients = torch.autograd.grad(want, last, upstream[:, rows, -1:].to(dtype))
        return [x.detach().float() for x in (want, *gradients)]

    results = out, *(dq[:, rows] for dq in gradients[:1]), *gradients[1:]
    for index, (got, want) in enumerate(zip(results, expected(torch.float32), strict=False)):
        error = relative_error(got[:, :, -1:], want)
        # Sharp attention can push plain PyTorch past the bound too, in the same precision.
        if not (
            error <= _MOST_ERROR or error <= 2 * relative_error(expected(q.dtype)[index], want)
        ):
            name = ("output", "dQ", "dK", "dV")[index]
            raise WrongResultError(f"its {name} is off by {error:.3g}, so it was not timed")
    return out, memory.gib


def _passes(contender: Contender) -> dict[str, Callable[[], None]]:
    """Functions for a forward pass, and for the backward pass of the latest forward one."""
    leaves = [x.detach().requires_grad_(contender.trains) for x in contender.inputs]
    latest, upstream = list[Tensor](), torch.randn_like(leaves[0])

    def forward() -> None:
        latest[:] = [contender.run(*leaves)]

    def backward() -> None:
        torch.autograd.grad(latest[0], leaves, upstream, retain_graph=True)

    return {"forward": forward, "backward": backward} if contender.trains else {"forward": forward}


def measure(contender: Contender, exact: Tensor, with_host: bool = False) -> dict[str, Any]:
    _, tokens, heads, dim = contender.inputs[0].shape
    checked, memory = _check(contender)
    passes, pairs = _passes(contender), contender.share * tokens**2 * heads
    row: dict[str, Any] = {"share": contender.share, "error": relative_error(checked, exact)}
    for name, call in passes.items():
        row[f"{name}_ms"] = ms = milliseconds(call, exact.device)
        row[f"{name}_tflops"] = _PRODUCTS[name] * pairs * dim / ms / 1e9
    if contender.trains:
        row["peak_gib"] = memory
    if with_host:
        with torch.no_grad():
            row["host_ms"] = timing.host_milliseconds(passes["forward"])
    return row


def checked_case(inputs: Inputs, grid: Grid) -> Case:
    return Case(inputs, grid, spread(_CHECKED_GROUPS, math.prod(grid) // GROUP, inputs[0].device))


def add_stages(rows: list[dict[str, Any]], inputs: Inputs, grid: Grid) -> None:
    """Profile Foveate's contenders among the `rows` that `run_case` gave."""
    ours = {(row["name"], row["keep"]): row for row in rows if row["name"] in _OURS}
    for name, keep, make in _lineup(
        checked_case(inputs, grid), [*{keep for _, keep in ours}], False
    ):
        if row := ours.get((name, keep)):
            row["stages"] = {
                direction: timing.stages(call, max(1, min(10, round(40 / row[f"{direction}_ms"]))))
                for direction, call in _passes(make()).items()
            }


def run_case(
    inputs: Inputs,
    grid: Grid,
    keeps: Sequence[float],
    with_peers: bool,
    with_yardstick: bool,
    announce: Callable[[str], None],
) -> list[dict[str, Any]]:
    """A row for each contender. A baseline or peer that cannot run gets a row that says why."""
    (q, k, v), case = inputs, checked_case(inputs, grid)
    heads = (x.split(1, 2) for x in (q[:, case.layout.queries[case.positions]], k, v))
    exact = torch.cat(
        [
            contenders.masked(a.float(), b.float(), c.float())
            for a, b, c in zip(*heads, strict=True)
        ],
        2,
    )
    rows: list[dict[str, Any]] = []
    for name, keep, make in _lineup(case, keeps, with_peers):
        announce(f"{name}, keep {keep:g}")
        try:
            # A compiled backward pass would otherwise overwrite its saved tensors, and run once.
            with torch._functorch.config.patch(donated_buffer=False):
                found = measure(make(), exact, with_host=name in _OURS and q.is_cuda)
        except Exception as error:
            if name.startswith(OPERATOR):
                raise
            found = {"failed": f"{type(error).__name__}: {str(error).strip()[:200]}"}
        rows.append({"name": name, "keep": keep, **found})
    for keep in keeps if with_yardstick else ():
        off = relative_error(contenders.yardstick(case, keep), exact)
        rows.append({"name": YARDSTICK, "keep": keep, "share": keep, "error": off})

    timed = [row for row in rows if "forward_ms" in row]
    baselines = [row for row in timed if row["share"] == 1 and not row["name"].startswith(OPERATOR)]
    if not baselines:
        raise ValueError(f"no dense attention could run: {rows[0]['failed']}")
    for row in timed:
        for ratio, parts in (("forward", ["forward_ms"]), ("both", ["forward_ms", "backward_ms"])):
            fastest = min(sum(baseline[part] for part in parts) for baseline in baselines)
            if parts[-1] in row:
                row[f"{ratio}_ratio"] = fastest / sum(row[part] for part in parts)
    return rows

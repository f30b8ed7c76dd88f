"""Checks and times attention on this GPU, for `foveate doctor` and for ComfyUI's node."""

import functools
import importlib.metadata
import platform
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.devices import architecture_of, capacity, device_name, milliseconds
from foveate.kernels import GROUP
from foveate.ops.backends import AUTO, BACKENDS, REFERENCE, AttentionBackend, Use, failure_on_gpu
from foveate.ops.dense import dense_attention
from foveate.ops.order import layout_of
from foveate.ops.selection import select_and_attend
from foveate.policy import costs
from foveate.policy.layer_history import PROBE_KEEP
from foveate.policy.shapes import CallShape, Device
from foveate.policy.timings import BackendTimes, Timings
from foveate.version import __version__

DenseKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention of q, k and v, `[batch, tokens, heads, head_dim]`."""

_HEADS, _HEAD_DIM, _KEEPS = 12, 128, (0.1, 0.4)
_TOKENS_ON_GPU, _TOKENS_ON_CPU = 32_768, 256
_SECONDS = 0.15  # for each timing
_PACKAGES = "triton", "triton-windows", "cuda-bindings", "comfy-kitchen", "diffusers"
_WAN_1_3B = 30, 12, 128, 46e6  # blocks, heads, their size, and the weights of a block
_LONGEST = 2**20


class Diagnosis(NamedTuple):
    """`lines` are for the user to read. Without a GPU there are no `timings`."""

    lines: list[str]
    timings: Timings | None

    def __str__(self) -> str:
        return "\n".join(self.lines)


def _versions() -> str:
    found = {
        "Foveate": __version__,
        "Python": platform.python_version(),
        "torch": torch.__version__,
    }
    for name in _PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _fit(times: list[float]) -> tuple[float, float]:
    """The time with no keys, and what all keys add, from the `times` at `_KEEPS`."""
    slope = max((times[1] - times[0]) / (_KEEPS[1] - _KEEPS[0]), times[1] / 10)
    return max(times[0] - slope * _KEEPS[0], times[0] / 10), slope


class _Examination:
    """Random q, k and v, and the time of PyTorch's dense attention on them."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.tokens = _TOKENS_ON_GPU if device.type == "cuda" else _TOKENS_ON_CPU
        generator, shape = (
            torch.Generator(device).manual_seed(0),
            (1, self.tokens, _HEADS, _HEAD_DIM),
        )
        q, k, v = torch.randn(3, *shape, generator=generator, dtype=dtype, device=device)
        self.inputs, self.layout = (q, k, v), layout_of((self.tokens // GROUP, 8, 16), device)
        self.dense_ms = self.milliseconds(dense_attention)

    def milliseconds(self, attend: DenseKernel) -> float:
        call = functools.partial(attend, *self.inputs)
        call()
        return milliseconds(call, self.device, _SECONDS)

    def problem_of(self, backend: AttentionBackend) -> str | None:
        tensors = self.device, self.dtype, _HEAD_DIM
        if obstacle := backend.obstacle(*tensors):
            return str(obstacle)
        return failure_on_gpu(backend, *tensors, Use.GENERATION)

    def sparse_ms(self, backend: AttentionBackend, int8: bool) -> list[float]:
        """At each of `_KEEPS`, selection included."""

        def attend(keep: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return select_and_attend((q, k, v), self.layout, keep, int8, backend)

        ratios = torch.tensor(_KEEPS, dtype=torch.float32, device=self.device)
        return [self.milliseconds(functools.partial(attend, keep)) for keep in ratios]

    def times_of(self, backend: AttentionBackend) -> tuple[BackendTimes, str]:
        """Its figures for the cost model, and a line that tells its times."""
        plain = self.sparse_ms(backend, int8=False)
        int8 = self.sparse_ms(backend, int8=True) if backend.selects_single_keys else plain
        (fixed, per_key), int8_per_key = _fit(plain), _fit(int8)[1]
        overhead = fixed / self.dense_ms / sum(costs.overheads(self.tokens))
        times = BackendTimes(per_key / self.dense_ms, max(0, 1 - int8_per_key / per_key), overhead)
        shown = (
            f"{min(pair):.2f} ms with {keep:.0%} of the keys"
            for keep, *pair in zip(_KEEPS, plain, int8, strict=True)
        )
        return times, ", and ".join(shown)


def _advice(device: Device, dense_kernel: str) -> str:
    """From what length a layer of Wan 1.3B gains, with a usual share of its keys."""
    for tokens in range(costs.SHORTEST, _LONGEST, 1024):
        found = costs.estimate(CallShape(*_WAN_1_3B, 1, tokens, 0, 2), device, 1, dense_kernel)
        found = found.including(device.backend.selects_single_keys, repairs=True)
        time = found.sparse(PROBE_KEEP) - max(0, found.saved_by_int8(PROBE_KEEP))
        if found.obstacle is None and time < costs.WORTHWHILE * found.dense:
            return (
                f"Sparse attention pays from about {tokens:,} tokens, with {PROBE_KEEP:.0%} of the "
                f"keys and the {device.backend.name} backend. Wan's 81 frames of 480p have 32,760."
            )
    return "Sparse attention does not pay on this GPU at any length, so Foveate only forecasts."


@torch.no_grad()
def examine(
    device: torch.device,
    dense_kernels: Mapping[str, DenseKernel],
    advance: Callable[[], object] = lambda: None,
) -> Diagnosis:
    """`dense_kernels` are the user's, by the names that the cost model knows them by.

    `advance` is called once for each of `candidates()`.
    """
    on_gpu, (_, memory) = device.type == "cuda", capacity(device)
    lines = [f"GPU: {device_name(device) if on_gpu else 'none'}", f"Versions: {_versions()}"]
    if memory is not None:
        major, minor = torch.cuda.get_device_capability(device)
        lines[0] += f", {memory / 2**30:.0f} GiB, compute capability {major}.{minor}"
    has_bfloat16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    examination = _Examination(device, torch.bfloat16 if has_bfloat16 else torch.float16)
    lines += [
        f"Times are for {examination.tokens:,} tokens and {_HEADS} heads of {_HEAD_DIM}.",
        f"Dense attention, PyTorch's fastest: {examination.dense_ms:.2f} ms",
    ]
    dense_times = {}
    for name, kernel in dense_kernels.items():
        dense_times[name] = (ms := examination.milliseconds(kernel)) / examination.dense_ms
        lines.append(f"Dense attention, yours ({name or 'the default'}): {ms:.2f} ms")
    backends = {}
    for backend in candidates():
        if problem := examination.problem_of(backend):
            lines.append(f"Backend {backend.name} cannot run: {problem}")
        else:
            backends[backend.name], shown = examination.times_of(backend)
            lines.append(f"Backend {backend.name} works: {shown}")
        advance()
    if not (on_gpu and backends):
        return Diagnosis(
            [*lines, "No sparse kernel runs on a GPU here; Foveate only forecasts."], None
        )
    flops = 4 * examination.tokens**2 * _HEADS * _HEAD_DIM / (examination.dense_ms / 1000)
    timings = Timings(device_name(device), flops, backends, dense_times)
    chosen = Device(BACKENDS[next(iter(backends))], flops, memory, architecture_of(device), timings)
    return Diagnosis([*lines, _advice(chosen, next(iter(dense_kernels), ""))], timings)


def candidates() -> list[AttentionBackend]:
    """The backends that can be fast, in the order in which `auto` tries them."""
    return [each for each in BACKENDS.values() if each not in (AUTO, REFERENCE)]

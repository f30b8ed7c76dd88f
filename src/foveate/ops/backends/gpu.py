"""The backends that run Foveate's own GPU kernels."""

import functools
import importlib
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.torch_version import TorchVersion

from foveate.devices import resident
from foveate.kernels import GROUP
from foveate.ops.backends.interface import AttentionBackend, KernelCosts
from foveate.ops.bits import pack
from foveate.ops.order import Layout, first_rows
from foveate.ops.scoring import Criteria
from foveate.ops.state import Triple

LARGEST_HEAD = 256
_OLDEST_TRITON = "3.6"
_WAVES, _LEAST_PART = 3, 1024  # of blocks over the GPU, and of keys, in `attend_few`


@functools.cache
def _kernels(name: str) -> Any:
    """A module of `foveate.kernels`. Those need Triton, and so are imported at their first use."""
    return importlib.import_module(f"foveate.kernels.{name}")


@functools.cache
def require(
    backend: AttentionBackend, device: torch.device, dtype: torch.dtype, head_dim: int
) -> None:
    """Raise if `backend` cannot run on such tensors."""
    if obstacle := backend.obstacle(device, dtype, head_dim):
        raise type(obstacle)(f"backend={backend.name!r} cannot run: {obstacle.args[0]}")


def scoring_head_dim(x: Tensor) -> int:
    """Hopper's selection kernel, unlike its attention, also takes the predictors' 32 columns."""
    return 64 if x.shape[-1] == 32 else x.shape[-1]


class TritonBackend(AttentionBackend):
    """The portable kernels."""

    name, title = "triton", "portable kernels"

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        if device.type == "cuda" and torch.version.hip:
            return ValueError("the kernels do not run on ROCm")
        package = "triton-windows" if sys.platform == "win32" else "triton"
        advice = f"(pip install '{package}>={_OLDEST_TRITON}')"
        try:
            triton = importlib.import_module("triton")
        except Exception as error:  # a broken installation may raise anything, as for a missing DLL
            missing = isinstance(error, ModuleNotFoundError) and error.name == "triton"
            why = "is not installed" if missing else f"fails to import: {error}"
            return ImportError(f"Triton {why} {advice}")
        if TorchVersion(version := getattr(triton, "__version__", "0")) < _OLDEST_TRITON:
            return ImportError(f"Triton {version} is too old {advice}")
        if triton.knobs.runtime.interpret:
            if dtype == torch.bfloat16:
                return TypeError("Triton's interpreter multiplies bfloat16 wrongly; use float16")
        elif device.type != "cuda":
            return ValueError(f"the kernels need CUDA tensors, and these are on {device}")
        elif torch.cuda.get_device_capability(device) < (8, 0):
            return ValueError("the kernels need a GPU of compute capability 8.0 or later")
        if dtype not in (torch.float16, torch.bfloat16):
            return TypeError(f"the kernels take bfloat16 or float16, not {dtype}")
        if head_dim > LARGEST_HEAD:
            return ValueError(f"the kernels take head sizes up to {LARGEST_HEAD}, not {head_dim}")
        return None

    def costs(self, head_dim: int) -> KernelCosts:
        backward_per_key = 1.28 if head_dim <= 128 else 2.16
        return KernelCosts(
            per_key=1.6, int8_saving=0.14, backward_fixed=0.06, backward_per_key=backward_per_key
        )

    def costs_without_wgmma(self, head_dim: int) -> KernelCosts:
        backward_per_key = 1.42 if head_dim <= 128 else 2.4
        return KernelCosts(
            per_key=1.3, int8_saving=0.15, backward_fixed=0.04, backward_per_key=backward_per_key
        )

    def _device_of(self, x: Tensor, head_dim: int | None = None) -> torch.cuda.device_of:
        """A context in which to launch kernels on `x`. It raises if they cannot take it."""
        require(self, x.device, x.dtype, head_dim or x.shape[-1])
        return torch.cuda.device_of(x)

    def aim(
        self, q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
    ) -> Criteria:
        with self._device_of(q, scoring_head_dim(q)):
            return Criteria(*_kernels("select").aim(q, order, k, rows, positions, keep))

    def mark(
        self, criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None
    ) -> Tensor:
        with self._device_of(k, scoring_head_dim(k)):
            return _kernels("select").mark(criteria, k, order, keys, positions, self.name)

    def select(self, q: Tensor, k: Tensor, *rest: Any) -> Tensor:
        with self._device_of(q, scoring_head_dim(q)):
            return _kernels("select").select(q, k, *rest, self.name)

    def _weighted(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor, int8: bool | None
    ) -> Any:
        with self._device_of(inputs[0]):
            kernels, keys = _kernels("attend"), layout.video(inputs[1]).shape[1]
            call = kernels.Call(*inputs, keep, *layout, True)
            return kernels.select_weighted(call, positions, keys, self.name, int8)

    def select_weighted(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor
    ) -> Tensor:
        return self._weighted(inputs, layout, positions, keep, None)[0]

    def select_and_attend(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor, int8: bool
    ) -> tuple[Tensor, Tensor]:
        return self._weighted(inputs, layout, positions, keep, int8)

    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        with self._device_of(inputs[0]):
            kernels = _kernels("attend")
            call = kernels.Call(*inputs, selection, *layout, tail)
            return kernels.forward(call, self.name, int8)

    def backward(
        self,
        upstream: tuple[Tensor, Tensor],
        outputs: Triple,
        inputs: Triple,
        selection: Tensor,
        layout: Layout,
        tail: bool,
    ) -> Triple:
        with self._device_of(inputs[0]):
            kernels = _kernels("attend")
            call = kernels.Call(*inputs, selection, *layout, tail)
            return kernels.backward(call, kernels.Upstream(*upstream, *outputs), self.name)

    def order_keys(self, q: Tensor, logits: Tensor, order: Tensor, keys: int) -> Tensor:
        with self._device_of(q):
            return _kernels("content").order_by(logits.contiguous(), order, keys)[0]

    def arrange(self, k: Tensor, v: Tensor, order: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        text_start = 0 if layout.text_mask is None else layout.text_start
        with self._device_of(k):
            return _kernels("content").arranged(k, v, order, layout.keys, text_start)

    def fit_repair(self, q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        with self._device_of(q):
            kernels = _kernels("repair")
            fit = kernels.fit if q.shape[3] <= kernels.LARGEST_FITTED else super().fit_repair
            return fit(q, errors)

    def repair(self, out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
        with self._device_of(out):
            _kernels("repair").repair(out, q, weights, biases)


class AmpereBackend(TritonBackend):
    """A CUDA kernel for attention in INT8, on any GPU from Ampere on. All the rest is Triton's."""

    name, title = "ampere", "kernels for Ampere"

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        if obstacle := super().obstacle(device, dtype, head_dim):
            return obstacle
        if device.type != "cuda":
            return ValueError(f"the CUDA kernels need CUDA tensors, and these are on {device}")
        if head_dim not in (64, 128):
            return ValueError(f"the CUDA kernels take head sizes 64 and 128, not {head_dim}")
        try:
            importlib.import_module("cuda.bindings.nvrtc").nvrtcVersion()
        except (ImportError, RuntimeError):
            return ImportError(
                "NVRTC is not installed (pip install cuda-bindings nvidia-cuda-nvrtc)"
            )
        return None

    def costs_without_wgmma(self, head_dim: int) -> KernelCosts:
        return super().costs_without_wgmma(head_dim)._replace(int8_saving=0.38)


class HopperBackend(AmpereBackend):
    """CUDA kernels for attention and for marking keys. The steps around them are Triton's."""

    name = "hopper"

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        if obstacle := TritonBackend.obstacle(self, device, dtype, head_dim):
            return obstacle
        if device.type != "cuda" or _kernels("rows").gpu_limits(device).major != 9:
            return ValueError("the Hopper kernels need an H100 or H200")
        return super().obstacle(device, dtype, head_dim)

    def costs(self, head_dim: int) -> KernelCosts:
        return KernelCosts(
            per_key=0.96, int8_saving=0.14, backward_fixed=0.022, backward_per_key=1.0
        )

    def attend_few(self, inputs: Triple, layout: Layout, padded: bool) -> Tensor:
        """The keys are divided into parts that fill the GPU. That is twice as fast as PyTorch."""
        q, k, v = inputs
        blocks = _WAVES * _kernels("rows").gpu_limits(q.device).multiprocessors
        batch, count, heads, _ = q.shape
        groups, keys = -(-count // GROUP), layout.video(k).shape[1]
        parts = max(1, min(blocks // (batch * heads * groups), keys // _LEAST_PART))
        copies = pad(q, (0, 0, 0, 0, 0, -count % GROUP)).repeat(1, parts, 1, 1)
        mask = None if layout.text_mask is None else layout.text_mask.float() / parts
        layout = layout._replace(queries=first_rows(q.device, copies.shape[1]), text_mask=mask)
        selection = _parts_of_keys(q.device, keys, parts, groups, batch, heads)
        out, lse, _ = self.forward((copies, k, v), selection, layout, False, False)
        shares = lse.unflatten(1, (parts, -1)).softmax(1)[..., None]
        return (out.unflatten(1, (parts, -1)) * shares).sum(1)[:, :count].to(q.dtype)


@resident
def _parts_of_keys(keys: int, parts: int, groups: int, batch: int, heads: int) -> Tensor:
    """A selection in which each run of `groups` has one of the `parts` of the keys."""
    positions = torch.arange(keys + -keys % GROUP, device="cpu")
    tiles = len(positions) // GROUP
    owners = torch.where(positions < keys, positions // GROUP * parts // tiles, -1)
    rows = pack(owners == torch.arange(parts, device="cpu")[:, None])
    return rows.repeat_interleave(groups, 0).repeat(batch, heads, 1, 1)

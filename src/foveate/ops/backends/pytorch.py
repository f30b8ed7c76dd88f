"""The reference backend: plain PyTorch, for any device and precision."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from foveate.kernels import CUBE, POWER_STEPS, RUN
from foveate.ops import reference, scoring
from foveate.ops.backends.interface import AttentionBackend, KernelCosts
from foveate.ops.order import Layout
from foveate.ops.reference import wide
from foveate.ops.scoring import Criteria
from foveate.ops.state import State, Triple


class ReferenceBackend(AttentionBackend):
    name, is_fast_on_gpu = "reference", False

    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        return None

    def costs(self, head_dim: int) -> KernelCosts:
        return KernelCosts(per_key=3.4, int8_saving=0.0, backward_fixed=0.05, backward_per_key=3.4)

    def aim(
        self, q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
    ) -> Criteria:
        return scoring.aim(q, order, k, rows, positions, keep)

    def mark(
        self, criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None
    ) -> Tensor:
        return scoring.mark(criteria, k, order, keys, positions)

    def select_weighted(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor
    ) -> Tensor:
        return scoring.select_weighted(*inputs, layout, positions, keep)

    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        return reference.forward(*inputs, selection, layout, tail, int8)

    def backward(
        self,
        upstream: tuple[Tensor, Tensor],
        outputs: Triple,
        inputs: Triple,
        selection: Tensor,
        layout: Layout,
        tail: bool,
    ) -> Triple:
        state = State(*outputs[:2])
        return reference.backward(*upstream, *inputs, state, selection, layout, tail)

    def order_keys(self, q: Tensor, logits: Tensor, order: Tensor, keys: int) -> Tensor:
        order, size = order[..., :keys].expand(*logits.shape[:2], -1), RUN
        while size > CUBE:
            order, size = _halved(wide(logits), order, size), size // 2
        return order

    def arrange(self, k: Tensor, v: Tensor, order: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        rows, places = order.mT[..., None].long(), layout.keys[: order.shape[2]].long()
        k, v = (x.index_copy(1, places, x.take_along_dim(rows, 1)) for x in (k, v))
        return k, v

    def repair(self, out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
        out.transpose(1, 2).add_(wide(q).transpose(1, 2) @ weights + biases)


def _halved(logits: Tensor, order: Tensor, size: int) -> Tensor:
    """`order`, with each run of `size` sorted along its main direction."""
    count = order.shape[2]
    real = torch.arange(count + -count % size, device=order.device).view(-1, size, 1) < count
    x = logits.take_along_dim(order[..., None].long(), 2)
    x = pad(x, (0, 0, 0, -count % size)).unflatten(2, (-1, size))
    x = (x - x.sum(3, keepdim=True) / real.sum(1, keepdim=True)) * real
    spread = x.mT @ x
    direction = spread.take_along_dim(spread.diagonal(0, 3, 4).argmax(-1)[..., None, None], 4)
    for _ in range(POWER_STEPS):
        direction = spread @ (direction / direction.abs().amax(3, keepdim=True).clamp(min=1e-30))
    along = (x @ direction).nan_to_num().masked_fill(~real, torch.inf)[..., 0]
    runs = pad(order, (0, -count % size)).unflatten(2, (-1, size))
    return runs.take_along_dim(along.argsort(stable=True), 3).flatten(2)[..., :count]

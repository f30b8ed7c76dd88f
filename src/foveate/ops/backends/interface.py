"""`AttentionBackend`: what an implementation of sparse attention must offer."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.dense import attention_of_few
from foveate.ops.order import Layout, key_mask
from foveate.ops.repair import fit
from foveate.ops.scoring import Criteria
from foveate.ops.state import Triple


class KernelCosts(NamedTuple):
    """A backend's times, as multiples of the time of PyTorch's fastest dense attention.

    Attributes:
        per_key: what attending to all keys adds to the forward pass.
        int8_saving: the share of `per_key` that INT8 saves. It is 0 where INT8 is no faster.
        backward_fixed: the backward pass with no keys selected, over the dense backward pass.
        backward_per_key: what all keys add to that.
    """

    per_key: float
    int8_saving: float
    backward_fixed: float
    backward_per_key: float


class AttentionBackend(ABC):
    """Selects keys and attends to them. Tensors are `[batch, tokens, heads, head_dim]`.

    Attributes:
        name: its value of the setting `backend`.
        title: what a message calls it, if `auto` can fall back to it.
        has_backward: it can be trained through. If not, it need not define `backward`.
        is_fast_on_gpu: it can beat dense attention on a GPU.
        selects_single_keys: it attends to just the keys of a selection, and gives their state.
            Only then can a selection be stored, shared, or divided among ranks.
    """

    name: str
    title: str
    has_backward = True
    is_fast_on_gpu = True
    selects_single_keys = True

    def __repr__(self) -> str:
        return f"<{self.name} backend>"

    @abstractmethod
    def obstacle(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> Exception | None:
        """Why it cannot run on such tensors, as the exception to raise. None if it can."""

    @abstractmethod
    def costs(self, head_dim: int) -> KernelCosts:
        """On an H100, beside cuDNN."""

    def costs_without_wgmma(self, head_dim: int) -> KernelCosts:
        """On an H200 that is held to what other GPUs have, beside FlashAttention-2."""
        return self.costs(head_dim)

    @abstractmethod
    def aim(
        self, q: Tensor, order: Tensor, k: Tensor, rows: Tensor, positions: Tensor, keep: Tensor
    ) -> Criteria:
        """The first half of selection, for the groups of queries in `order`.

        The `rows` of k are a sample of the keys, which lie at `positions` of the key order.
        """

    @abstractmethod
    def mark(
        self, criteria: Criteria, k: Tensor, order: Tensor, keys: int, positions: Tensor | None
    ) -> Tensor:
        """The selection among the first `keys` of `order`, at `positions` or else from 0 on."""

    def select(
        self,
        q: Tensor,
        k: Tensor,
        query_order: Tensor,
        key_order: Tensor,
        positions: Tensor,
        keep: Tensor,
        keys: int,
    ) -> Tensor:
        """`aim` and then `mark`, where one process holds both the queries and the keys."""
        q, k = q.detach(), k.detach()
        criteria = self.aim(q, query_order, k, key_order[positions], positions, keep)
        return self.mark(criteria, k, key_order, keys, None)

    @abstractmethod
    def select_weighted(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor
    ) -> Tensor:
        """The weighted selection (see `selection`), from a sample of the keys at `positions`."""

    def select_and_attend(
        self, inputs: Triple, layout: Layout, positions: Tensor, keep: Tensor, int8: bool
    ) -> tuple[Tensor, Tensor]:
        """`select_weighted`, and the output of attention over that selection and the tail."""
        selection = self.select_weighted(inputs, layout, positions, keep)
        return selection, self.forward(inputs, selection, layout, True, int8)[0]

    @abstractmethod
    def forward(
        self, inputs: Triple, selection: Tensor, layout: Layout, tail: bool, int8: bool
    ) -> Triple:
        """From q, k and v: the output, its log-sum-exp, and each query's largest logit.

        With `int8` only the output is meaningful.
        """

    def backward(
        self,
        upstream: tuple[Tensor, Tensor],
        outputs: Triple,
        inputs: Triple,
        selection: Tensor,
        layout: Layout,
        tail: bool,
    ) -> Triple:
        """The gradients of q, k and v, from those of the output and of its log-sum-exp."""
        raise ValueError(f"backend={self.name!r} has no backward pass; choose another to train")

    @abstractmethod
    def order_keys(self, q: Tensor, logits: Tensor, order: Tensor, keys: int) -> Tensor:
        """The order by content (see `content`), from the keys' `logits` under some of `q`.

        It starts from the first `keys` of `order`, which is `[rows]` or `[heads, rows]`.
        """

    @abstractmethod
    def arrange(self, k: Tensor, v: Tensor, order: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """k and v, moved so that the layout's own order finds them in `order`. Text stays."""

    def attend_few(self, inputs: Triple, layout: Layout, padded: bool) -> Tensor:
        """Exact attention of a few queries. The layout's text mask counts if it is `padded`."""
        q, k, v = inputs
        mask = key_mask(layout.text_mask, layout.text_start, k.shape[1]) if padded else None
        return attention_of_few(q, k, v, mask)

    def fit_repair(self, q: Tensor, errors: Tensor) -> tuple[Tensor, Tensor]:
        """As `repair.fit`."""
        return fit(q, errors)

    @abstractmethod
    def repair(self, out: Tensor, q: Tensor, weights: Tensor, biases: Tensor) -> None:
        """Add to `out`, in place, what `fit_repair` expects it to lack for these queries."""

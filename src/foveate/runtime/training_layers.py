"""A layer's attention in training, where its selection waits for the backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from foveate.cache.stash import Stash
from foveate.ops.state import Triple
from foveate.runtime.context import ForwardContext, LayerCall


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingContext(ForwardContext):
    """`stashes` holds each layer's selection, so that a recomputation attends to the same keys."""

    stashes: Sequence[Stash]

    def selection(self, call: LayerCall, keep: Tensor | None) -> Tensor | None:
        stash = self.stashes[call.layer]
        # A second backward pass through one graph finds it empty, and selects the same keys again.
        if (selection := stash.get()) is None and keep is not None:
            selection = super().selection(call, keep)
            assert selection is not None
            stash.put(selection)
        return selection

    def backward(self, layer: int, d_out: Tensor, outputs: Triple, inputs: Triple) -> Triple:
        gradients = super().backward(layer, d_out, outputs, inputs)
        self.stashes[layer].clear()
        return gradients

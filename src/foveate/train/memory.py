"""Makes training fit on a smaller GPU: frozen weights in FP8 or on the host, and recomputation."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


class _HostWeights(ModelHook):
    """Gives a layer its weights on the host again as soon as it has run.

    Group offloading, whose hook ends after this one, then has nothing to copy back from the GPU.
    """

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self._on_host = [(weight, weight.data) for weight in layer.parameters()]

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for weight, values in self._on_host:
            weight.data = values
        return output


def _pin_weights(layer: nn.Module, _: object) -> None:
    """A copy by way of pinned memory is several times as fast as one from pageable memory."""
    for weight in layer.parameters():
        weight.data = weight.data.pin_memory()


def to_device_streamed(model: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Move `model`, except for the frozen linear layers of its blocks, which come when they run.

    Whole blocks cannot be streamed. A norm's backward pass reads its weight itself, which by then
    would be on the host, whereas a linear layer keeps a view of the copy that it ran with.
    """
    layers = [x for block in blocks for x in block.modules() if isinstance(x, nn.Linear)]
    layers = [layer for layer in layers if not layer.weight.requires_grad]
    streamed = {weight for layer in layers for weight in layer.parameters()}
    for x in (*model.parameters(), *model.buffers()):
        if x not in streamed:
            x.data = x.data.to(device)
    for layer in layers:
        hooks = HookRegistry.check_if_exists_or_initialize(layer)
        hooks.register_hook(_HostWeights(layer), "foveate_host_weights")
        apply_group_offloading(layer, device, num_blocks_per_group=1)
        if device.type == "cuda":
            layer.register_forward_pre_hook(_pin_weights)


def recompute_blocks(model: Any, inputs_on_host: bool = False) -> None:
    """Turn on gradient checkpointing, for a model whose layers may cast or move their weights."""

    def run(block: nn.Module, *args: object) -> object:
        place = save_on_cpu(pin_memory=True) if inputs_on_host else nullcontext()
        # A recomputation that stops early skips the hooks that put the last layer's weights back.
        with set_checkpoint_early_stop(False), place:
            return checkpoint(block.__call__, *args, use_reentrant=False)

    model.enable_gradient_checkpointing(run)

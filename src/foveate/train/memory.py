"""Makes training fit on a smaller GPU: frozen weights in FP8 or on the host, and recomputation."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop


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
        apply_group_offloading(layer, device, num_blocks_per_group=1, low_cpu_mem_usage=True)


def recompute_blocks(model: Any, inputs_on_host: bool = False) -> None:
    """Turn on gradient checkpointing, for a model whose layers may cast or move their weights."""

    def run(block: nn.Module, *args: object) -> object:
        place = save_on_cpu(pin_memory=True) if inputs_on_host else nullcontext()
        # A recomputation that stops early skips the hooks that put the last layer's weights back.
        with set_checkpoint_early_stop(False), place:
            return checkpoint(block.__call__, *args, use_reentrant=False)

    model.enable_gradient_checkpointing(run)

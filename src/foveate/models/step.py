"""One training step, as the trainer takes it and as the benchmark times it."""

import torch
from torch import Tensor, nn

from foveate.devices import compute_dtype
from foveate.models.wan import flow_loss


def make_optimizer(model: nn.Module, rate: float) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), rate, (0.9, 0.99), weight_decay=0.01, fused=True)


def loss_and_gradients(model: nn.Module, *batch: Tensor) -> Tensor:
    device = batch[0].device
    model.zero_grad()
    with torch.autocast(device.type, torch.bfloat16, compute_dtype(device) == torch.bfloat16):
        loss = flow_loss(model, *batch)
    loss.backward()
    return loss.detach()


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, *batch: Tensor) -> Tensor:
    loss = loss_and_gradients(model, *batch)
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
    optimizer.step()
    return loss

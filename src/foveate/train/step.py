"""One training step, as the trainer takes it and as the benchmark times it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from foveate.devices import autocast, best_device
from foveate.integrations.distillation import distillation_loss, output_loss
from foveate.pipelines import spec_for
from foveate.pipelines.spec import Example, PipelineSpec
from foveate.train.recording import RecordedExample

Objective = Callable[[Any, Any], Tensor]
"""A model's loss on a batch's example."""


class Batch(NamedTuple):
    """`example` is made of clips, or is a recorded call."""

    example: Example | RecordedExample
    objective: Objective = spec_for(None).loss


def distilling(spec: PipelineSpec | None, teacher: nn.Module | None) -> Objective:
    """The distance from the dense model's output. Only clips need the `spec` and a `teacher`."""

    def loss(model: Any, example: Example | RecordedExample) -> Tensor:
        if isinstance(example, RecordedExample):
            return output_loss(model(**example.arguments), example.outputs)
        assert spec is not None
        return distillation_loss(model, spec.inputs(model, example), teacher)

    return loss


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def make_optimizer(model: nn.Module, decay: float = 0.01) -> torch.optim.Optimizer:
    """AdamW over the trainable weights, if any. Its learning rate is zero until it is set."""
    group = {"params": list(trainable(model).values())}
    return torch.optim.AdamW([group], 0.0, (0.9, 0.99), weight_decay=decay, fused=True)


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    with autocast(best_device()):
        return batch.objective(model, batch.example)


def loss_and_gradients(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    """The mean loss over `batches`, whose gradients are accumulated."""
    model.zero_grad()
    losses = []
    for batch in batches:
        loss = loss_of(model, batch) / len(batches)
        if loss.requires_grad:
            loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def train_step(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batches: Sequence[Batch],
    max_norm: float = 1.0,
) -> Tensor:
    """Take one step without waiting for the GPU. Returns the loss and the gradient's norm."""
    loss, weights = loss_and_gradients(model, batches), optimizer.param_groups[0]["params"]
    if not weights:
        return torch.stack([loss, torch.zeros_like(loss)])
    for weight in weights:
        # Some never reach the output, such as the text's last layers in a joint attention model.
        # Checkpoints need the optimiser's state for those too.
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    norm = whole(nn.utils.clip_grad_norm_(weights, max_norm))
    optimizer.step()
    return torch.stack([loss, norm])

"""Weights, optimiser state and the step, in one file that is replaced whole."""

from pathlib import Path

import torch
from torch import nn

from foveate.files import read_tensors, write_tensors

_FORMAT = "foveate-checkpoint", 1
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")


def save(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> None:
    tensors = {"step": torch.tensor(step)}
    for name, weight in model.named_parameters():
        tensors[f"weight/{name}"] = weight
        tensors |= {f"{moment}/{name}": optimizer.state[weight][moment] for moment in _MOMENTS}
    write_tensors(path, *_FORMAT, tensors)


def load(path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Restore what `save` wrote, and return the number of steps taken."""
    tensors = read_tensors(path, *_FORMAT)
    names = [name for name, _ in model.named_parameters()]
    expected = {"step"} | {f"{part}/{name}" for name in names for part in ("weight", *_MOMENTS)}
    if odd := sorted(expected ^ tensors.keys()):
        raise ValueError(f"{path} does not fit the run's model; the first difference is {odd[0]}")
    model.load_state_dict({name: tensors[f"weight/{name}"] for name in names})
    state = [{moment: tensors[f"{moment}/{name}"] for moment in _MOMENTS} for name in names]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(enumerate(state))})
    return int(tensors["step"])

"""`foveate.distillation_loss`: how far a sparse model's output is from its dense original's."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.utils._pytree import tree_leaves

from foveate.runtime.runner import dense_passes


def distillation_loss(
    model: nn.Module, inputs: Mapping[str, object], teacher: nn.Module | None = None
) -> Tensor:
    """The mean squared difference between `model(**inputs)` and the teacher's output.

    The teacher runs with dense attention and without gradients. It is `model` with the LoRAs that
    learn turned off, unless a frozen copy of the original is given, as it must be if other weights
    learn.
    """
    original = nullcontext() if teacher is not None else _without_learning_loras(model)
    with torch.no_grad(), dense_passes(), original:
        wanted = (model if teacher is None else teacher)(**inputs)
    # Or else the model would get the weights that autocast has just cast without their gradients.
    torch.clear_autocast_cache()
    return output_loss(model(**inputs), output_tensors(wanted))


def output_tensors(output: object) -> list[Tensor]:
    """Those in what a model has returned: the video's prediction, and any audio's."""
    return [x for x in tree_leaves(output) if isinstance(x, Tensor)]


def output_loss(output: object, wanted: Sequence[Tensor]) -> Tensor:
    """The mean squared difference from each of the `wanted` tensors, summed over them."""
    pairs = zip(output_tensors(output), wanted, strict=True)
    return torch.stack([mse_loss(x.float(), y.float()) for x, y in pairs]).sum()


@contextmanager
def _without_learning_loras(model: nn.Module) -> Iterator[None]:
    """By their scale, since peft's switch also freezes them, which FSDP would remember."""
    scales = {}
    for name, weight in model.named_parameters():
        layer, _, adapter = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")
        if not weight.requires_grad:
            continue
        if not layer.endswith((".lora_A", ".lora_B")):
            raise ValueError(
                f"{name} requires gradients and is not part of a LoRA; give a frozen copy of the "
                "model as the teacher"
            )
        owner = model.get_submodule(layer.rpartition(".")[0])
        scales[owner, adapter] = vars(owner)["scaling"][adapter]
    try:
        for owner, adapter in scales:
            vars(owner)["scaling"][adapter] = 0.0
        yield
    finally:
        for (owner, adapter), scale in scales.items():
            vars(owner)["scaling"][adapter] = scale

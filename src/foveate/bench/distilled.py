"""Runs a distilled LoRA in the video benchmark, beside the model that it was distilled from.

The LoRA is fused into the weights before each of its videos, and the weights are restored
afterwards. All methods can therefore share one compiled model, and every video is compared with the
original model's dense video.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveate.bench import widening
from foveate.bench.methods import DISTILLED, Method, transformers_of
from foveate.data import parts, runs
from foveate.integrations.apply import apply
from foveate.pipelines import loras
from foveate.policy.config import PRESETS, Config, changed, for_generation
from foveate.runtime import stored
from foveate.runtime.handle import Handle


def methods_of(
    folder: Path, widens: bool, tolerances: Iterable[float | str] = PRESETS
) -> list[Method]:
    """A method for each tolerance, using the LoRA and attention settings in `folder`."""
    if not (folder / runs.LORA).is_file():
        raise FileNotFoundError(
            f"{folder} has no {runs.LORA}; --distilled takes the folder of a LoRA from "
            "`foveate train` or `foveate.distil`"
        )
    parts.check(folder)
    trained = for_generation(stored.read_config(folder))
    return [
        Method(
            DISTILLED,
            f"{tolerance}, {folder}",
            functools.partial(_enabled, folder, changed(trained, tolerance=tolerance), widens),
        )
        for tolerance in tolerances
    ]


@contextmanager
def _enabled(folder: Path, config: Config, widens: bool, pipeline: Any) -> Iterator[Handle]:
    model, *others = transformers_of(pipeline)
    if others:
        raise ValueError("--distilled takes a pipeline with one transformer, and this one has two")
    with _fused(model, folder / runs.LORA, widens), apply(pipeline, config) as handle:
        if widens:
            handle.load_state_dict(
                widening.widened_state(stored.read_state(folder), handle.state_dict())
            )
        else:
            stored.load_into(handle, folder)
        yield handle


@contextmanager
def _fused(model: nn.Module, file: Path, widens: bool) -> Iterator[None]:
    """Add the LoRA to the model's weights for the length of the context.

    The weights are restored from copies, since subtracting the LoRA would leave rounding errors.
    """
    layers, originals = dict(model.named_modules()), dict[Tensor, Tensor]()
    try:
        for path, change in loras.weight_changes(file):
            weight = getattr(layers.get(path), "weight", None)
            if weight is not None and widens:
                change = widening.widened(f"{path}.weight", change.to(weight.device), weight.shape)
            if weight is None or weight.shape != change.shape:
                raise ValueError(f"{file.parent} is a LoRA for another model: {path} does not fit")
            if weight.is_meta or weight.element_size() < 2:
                raise ValueError(
                    "--distilled cannot fuse a LoRA into weights that are quantised or "
                    "sequentially offloaded; load the pipeline without either"
                )
            originals[weight] = weight.detach().to("cpu", copy=True)
            with torch.no_grad():
                weight += change.to(weight.device)
        yield
    finally:
        with torch.no_grad():
            for weight, original in originals.items():
                weight.copy_(original)

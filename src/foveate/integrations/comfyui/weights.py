"""The digest by which a calibration knows a ComfyUI model, however it is loaded at the time."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from foveate.integrations.changes import digest_of_weights


def _parts(patch: Any) -> Iterator[Tensor | float]:
    """The tensors and the strengths of a weight with its patches, such as LoRAs."""
    if isinstance(patch, Tensor):  # quantised weights are taken as they are stored
        yield getattr(patch, "_qdata", patch).as_subclass(Tensor)
    elif isinstance(patch, (int, float)):
        yield float(patch)
    elif isinstance(patch, (list, tuple)):
        for part in patch:
            yield from _parts(part)
    elif hasattr(patch, "weights"):
        yield from _parts(patch.weights)


def digest_of_patcher(patcher: Any) -> str:
    """Of the checkpoint's own weights, and of what other nodes add to them."""
    parts: list[Tensor | float] = []
    for name, weight in patcher.model.diffusion_model.named_parameters("diffusion_model"):
        name = name.replace("._orig_mod", "")
        # A weight that is patched in place has its original in the backup.
        original = patcher.backup[name].weight if name in patcher.backup else weight
        parts += _parts([original, patcher.patches.get(name)])
    strengths = [part for part in parts if isinstance(part, float)]
    return digest_of_weights((part for part in parts if isinstance(part, Tensor)), repr(strengths))

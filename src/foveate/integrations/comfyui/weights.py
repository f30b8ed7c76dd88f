"""Reads a ComfyUI model's weights, with the same result however it is loaded at the time."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from foveate.integrations.changes import digest_of_weights
from foveate.integrations.projections import read_importance
from foveate.policy.importance import Importance
from foveate.policy.priors import Digest
from foveate.runtime.workload import ModelShape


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


def _originals(patcher: Any) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each weight's name, the weight, and its value before it was patched in place."""
    for name, weight in patcher.model.diffusion_model.named_parameters("diffusion_model"):
        name = name.replace("._orig_mod", "")
        yield name, weight, patcher.backup[name].weight if name in patcher.backup else weight


def importance_of_patcher(patcher: Any, modules: Iterable[Any], shape: ModelShape) -> Importance:
    """Of the attention `modules`, as the checkpoint has them."""
    patched = _originals(patcher) if patcher.backup else ()
    originals = {id(weight): original for _, weight, original in patched}

    def read(linear: Any) -> Tensor | None:
        weight = getattr(linear, "weight", None)
        return originals.get(id(weight), weight)

    return read_importance(modules, shape.heads, shape.head_dim, read)


def digest_of_patcher(patcher: Any) -> Digest:
    """Of the checkpoint's own weights, and of what other nodes add to them."""
    parts: list[Tensor | float] = []
    for name, _, original in _originals(patcher):
        parts += _parts([original, patcher.patches.get(name)])
    strengths = [part for part in parts if isinstance(part, float)]
    tensors = (part for part in parts if isinstance(part, Tensor))
    return Digest(values=digest_of_weights(tensors, repr(strengths)))

"""What may change in a model between two calls: its weights, its adapters and its hooks."""

import hashlib
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_SAMPLED = 16  # values of each weight
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_LORA_STATE = "active_adapters", "merged_adapters", "disable_adapters", "scaling"
_MOVING_WEIGHTS = "group_offloading", "layerwise_casting"  # hooks that change no result


class ModelState(NamedTuple):
    """A model as it is now.

    Attributes:
        version: changes when a weight is written to, or a LoRA or a hook of diffusers is switched.
        cache: the name of another library's step cache, if one is on.
        hooked: some hook may skip a layer.
        weights: those whose values are in memory, and are not quantised or sharded.
    """

    version: tuple[object, ...]
    cache: str | None
    hooked: bool
    weights: list[Tensor]

    def fingerprint(self) -> Hashable:
        """`version` misses a write through `.data`, as in a LoRA's hot swap, so values are read."""
        return self.version, _checksum(self.weights)


def _is_readable(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and not weight.is_meta


def state_of(model: nn.Module) -> ModelState:
    version: list[object] = []
    modules, hooks, weights, on_disk = [vars(model)], [], [], False
    for number, module in enumerate(modules):  # a plain walk, since this runs at every call
        for child in module["_modules"].values():
            if child is not None:
                modules.append(vars(child))
                if "merged_adapters" in modules[-1]:
                    version.append(repr([getattr(child, name, None) for name in _LORA_STATE]))
        for weight in module["_parameters"].values():
            if weight is not None:
                weights.append(weight)
                if not weight.is_inference():
                    version.append(weight._version)
        if "_diffusers_hook" in module:
            for name, hook in module["_diffusers_hook"].hooks.items():
                if (home := type(hook).__module__.rpartition(".")[2]) not in _MOVING_WEIGHTS:
                    version.append((number, name))
                    hooks.append((home.title().replace("_", ""), hook._is_stateful))
                # Weights that are offloaded to disk leave uninitialised memory behind.
                on_disk |= bool(getattr(getattr(hook, "group", None), "offload_to_disk_path", None))
    cache = "cache-dit" if modules[0].get("_is_cached") else None
    cache = next((name for name, stateful in hooks if stateful), cache)
    readable = [] if on_disk else list(filter(_is_readable, weights))
    return ModelState(tuple(version), cache, bool(hooks or cache), readable)


def fingerprint_of(model: nn.Module) -> Hashable:
    return state_of(model).fingerprint()


def _joined(samples: Iterable[Tensor]) -> list[Tensor]:
    """One tensor for each device and precision. Unbroken samples are joined by a single kernel."""
    groups: dict[object, list[Tensor]] = {}
    for sample in samples:
        groups.setdefault((sample.device, sample.dtype), []).append(sample)
    return [torch.cat(each) for each in groups.values()]


@torch.no_grad()
def _checksum(weights: Iterable[Tensor]) -> int:
    """Of every vector, and of the start of every matrix, wherever offloading has put them."""
    samples = (w if w.ndim == 1 else w.as_strided([min(w.numel(), _SAMPLED)], [1]) for w in weights)
    return sum(int(each.view(_INTEGERS[each.itemsize]).sum()) for each in _joined(samples))


def digest_of(model: nn.Module) -> str | None:
    """Of a sample of every weight, and of the LoRAs' strengths. None if one is out of reach.

    The sample is rounded to bfloat16, so that a model has one digest in it and in float32.
    """
    if not all(map(_is_readable, weights := list(model.parameters()))):
        return None
    adapters = [each for each in state_of(model).version if isinstance(each, str)]
    return digest_of_weights(weights, repr(adapters))


@torch.no_grad()
def digest_of_weights(weights: Iterable[Tensor], about: str) -> str:
    """Of a sample of each of the `weights`, and of a text `about` how they are used."""
    joined = _joined(w.flatten()[w.numel() // 2 :][:_SAMPLED] for w in weights)
    # Sorted, since offloading decides which weights lie where.
    values = np.sort(torch.cat([x.to("cpu", torch.bfloat16) for x in joined]).float().numpy())
    return hashlib.sha256(values.tobytes() + about.encode()).hexdigest()[:16]


def replaces_attention(attention: nn.Module) -> bool:
    """Whether a guider's hook waits for PyTorch's attention call, to answer it with the values."""
    hooks = getattr(vars(attention).get("_diffusers_hook"), "hooks", {}).values()
    return any(getattr(hook, "skip_attention_scores", False) for hook in hooks)

"""What may change in a model between two calls: its weights, its adapters and its hooks."""

import hashlib
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foveate.policy.priors import Digest

_SAMPLED = 16  # neighbouring values of each weight, which are read at every call
_SCATTERED = 256  # values of each weight in a digest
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


def digest_of(model: nn.Module) -> Digest:
    weights, state = [*model.parameters()], state_of(model)
    adapters = repr([each for each in state.version if isinstance(each, str)])
    parts = f"{len(weights)} {adapters}"
    if not all(map(_is_readable, weights)) or not state.weights:
        return Digest(parts)
    return Digest(parts, digest_of_weights(weights, adapters), _of_middles(weights, adapters))


def _sha256(values: Tensor, about: str) -> str:
    return hashlib.sha256(values.float().numpy().tobytes() + about.encode()).hexdigest()[:16]


@torch.no_grad()
def digest_of_weights(weights: Iterable[Tensor], about: str) -> str:
    """Of values from all over each of the `weights`, and of a text `about` how they are used.

    They are rounded to bfloat16, so that a model has one digest in it and in float32.
    """
    counts = torch.arange(_SCATTERED, device="cpu")
    scattered = counts**3 * 2_654_435_761 + counts  # these fall into no pattern of rows or columns
    samples = (
        (flat := w.flatten())[(scattered % len(flat)).to(w.device)] for w in weights if w.numel()
    )
    return _sha256(torch.cat([x.to("cpu", torch.bfloat16) for x in samples]), about)


@torch.no_grad()
def _of_middles(weights: Iterable[Tensor], about: str) -> str:
    """The digest that older calibrations hold. It sees only the middle of each weight."""
    joined = _joined(w.flatten()[w.numel() // 2 :][:_SAMPLED] for w in weights)
    values = np.sort(torch.cat([x.to("cpu", torch.bfloat16) for x in joined]).float().numpy())
    return _sha256(torch.from_numpy(values), about)


def replaces_attention(attention: nn.Module) -> bool:
    """Whether a guider's hook waits for PyTorch's attention call, to answer it with the values."""
    hooks = getattr(vars(attention).get("_diffusers_hook"), "hooks", {}).values()
    return any(getattr(hook, "skip_attention_scores", False) for hook in hooks)

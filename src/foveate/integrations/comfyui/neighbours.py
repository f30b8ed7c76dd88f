"""What other nodes, the checkpoint and ComfyUI's flags have already done to a model."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from foveate.policy.costs import UNKNOWN_KERNEL

OVERRIDE = "optimized_attention_override"

_STEP_CACHE = re.compile(
    r"(easy|lazy|tea|mag|step|first_?block|fb|db)_?cache|cache_?dit|taylorseer|spectrum", re.I
)
_SPARSE = {"sol", "sparse", "sparge", "radial", "nabla", "vsa", "spark"}
_KERNELS = "sage", "int8", "flash", "xformers", "pytorch"  # a fast one may fall back on a later one
_CLOSURES = 3  # how deeply a kernel is looked for inside the functions that wrap it


class Neighbours(NamedTuple):
    """Of one sampling.

    Attributes:
        step_cache: the name of a node that skips steps.
        is_sparse: a node or the checkpoint makes attention sparse.
        dense_kernel: the name by which the user's dense attention is costed.
    """

    step_cache: str | None
    is_sparse: bool
    dense_kernel: str


def _names(function: Any, depth: int = _CLOSURES) -> Iterator[str]:
    """Those of a function, of what it refers to, and of the functions that it holds."""
    if isinstance(function, functools.partial):
        for part in (function.func, *function.args, *function.keywords.values()):
            yield from _names(part, depth)
    elif inspect.isroutine(function):
        function = inspect.unwrap(function)
        yield function.__name__
        yield from getattr(getattr(function, "__code__", None), "co_names", ())
        if depth and inspect.isfunction(function):
            for held in inspect.getclosurevars(function).nonlocals.values():
                yield from _names(held, depth - 1)
    elif callable(function):
        yield type(function).__name__


def _words(function: Any) -> set[str]:
    words = re.findall(r"[A-Z]?[a-z0-9]+", " ".join(_names(function)))
    return {word.lower() for word in words}


def _keys(by_kind: Mapping[str, Mapping[object, object]]) -> list[str]:
    """Under which nodes have added their wrappers, or their callbacks."""
    return [str(key) for by_key in by_kind.values() for key in by_key]


def preferred_attention(attention: Any) -> Any:
    """The function that a checkpoint has chosen for this module, in releases after 0.33."""
    return getattr(getattr(attention, "comfy_attention", None), "function", None)


def _dense_kernel(chosen: Any) -> str:
    """`chosen` is an override or a checkpoint's function, or None for ComfyUI's own choice."""
    import comfy.ops
    from comfy.ldm.modules.attention import optimized_attention

    words = _words(chosen or optimized_attention)
    known = (name for name in _KERNELS if any(word.startswith(name) for word in words))
    kernel = next(known, UNKNOWN_KERNEL if chosen else "")
    first = getattr(comfy.ops, "SDPA_BACKEND_PRIORITY", [None])[0]
    if kernel == "pytorch" and first == torch.nn.attention.SDPBackend.FLASH_ATTENTION:
        return "flash"
    return kernel


def find_neighbours(options: Mapping[str, Any], attentions: list[Any]) -> Neighbours:
    """`options` are the sampler's `transformer_options`."""
    keys = [*_keys(options.get("wrappers", {})), *_keys(options.get("callbacks", {}))]
    caches = (found[0] for key in (*keys, *options) if (found := _STEP_CACHE.search(str(key))))
    preferred = {preferred_attention(each) for each in attentions} - {None}
    chosen = [options[OVERRIDE]] if OVERRIDE in options else sorted(preferred, key=repr)
    words = {word for function in chosen for word in _words(function)}
    words |= {word for key in keys for word in key.lower().split("_")}
    return Neighbours(
        next(caches, None), bool(words & _SPARSE), _dense_kernel(next(iter(chosen), None))
    )

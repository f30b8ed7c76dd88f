"""Telling guidance branches apart, by the values that the model is conditioned on."""

from typing import Any

import torch
from torch import Tensor


def same(a: Any, b: Any) -> bool:
    """Whether two arguments, or collections of them, have equal values."""
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        both = isinstance(a, Tensor) and isinstance(b, Tensor)
        return both and (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b)


def copied(a: Any) -> Any:
    """Safe from a caller who overwrites a tensor afterwards."""
    if isinstance(a, dict):
        return {name: copied(x) for name, x in a.items()}
    if isinstance(a, (list, tuple)):
        return tuple(map(copied, a))
    return a.clone() if isinstance(a, Tensor) else a

"""Temporary changes to a model or a pipeline. Each is a context, which undoes it on leaving."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

Shard = Callable[[Tensor, int], Tensor]
"""Takes this rank's tokens along a dimension."""


def on_output(module: nn.Module, change: Callable[[Any], Any]) -> Any:
    return module.register_forward_hook(torch.compiler.disable(lambda _, __, out: change(out)))


def on_patches(embedding: Any, patch: tuple[int, int, int], shard: Shard) -> Any:
    """Give a convolution that embeds patches only this rank's, as a video one patch wide."""

    def own(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        x = args[0].unfold(2, *patch[:1] * 2).unfold(3, *patch[1:2] * 2).unfold(4, *patch[2:] * 2)
        return shard(x.flatten(2, 4), 2).flatten(2, 3)

    return embedding.register_forward_pre_hook(torch.compiler.disable(own))


@contextmanager
def overriding(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Replace a method of one object."""
    before = vars(owner).get(name)
    vars(owner)[name] = method
    try:
        yield
    finally:
        if vars(owner).get(name) is method:
            del vars(owner)[name]
            vars(owner).update({name: before} if before else {})

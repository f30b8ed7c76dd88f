"""Temporary changes to a model. Each is a context, which undoes it on leaving."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import SupportsIndex, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

Shard = Callable[[Tensor, int], Tensor]
"""Takes this rank's tokens along a dimension."""

Around = Callable[[Callable[..., object], tuple[object, ...], dict[str, object]], object]
"""Answers a call of a module, given the function that runs it, and the call's arguments."""

_Output = TypeVar("_Output")


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """A context in which one object, and not its class, has another attribute."""
    own = vars(owner)
    before, own[name] = {name: own[name]} if name in own else {}, value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def on_output(module: nn.Module, change: Callable[[_Output], _Output]) -> RemovableHandle:
    return module.register_forward_hook(torch.compiler.disable(lambda _, __, out: change(out)))


def on_patches(embedding: nn.Module, patch: tuple[int, ...], shard: Shard) -> RemovableHandle:
    """Give a convolution that embeds patches only this rank's, as a video one patch wide."""

    def own(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        x = args[0].unfold(2, *patch[:1] * 2).unfold(3, *patch[1:2] * 2).unfold(4, *patch[2:] * 2)
        return shard(x.flatten(2, 4), 2).flatten(2, 3)

    return embedding.register_forward_pre_hook(torch.compiler.disable(own))


class _Wrapper:
    def __init__(self, module: nn.Module, around: Around, inner: Callable[..., object]) -> None:
        self.module, self.around, self.inner = module, around, inner

    @functools.partial(torch.compiler.disable, recursive=False)
    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.around(self.inner, args, kwargs)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """A copy of the module is called plainly."""
        return copy.copy, (functools.partial(nn.Module._call_impl, self.module),)


@contextmanager
def around_calls(module: nn.Module, around: Around) -> Iterator[None]:
    """Send every call of `module` through `around`, outside all of its hooks.

    Wrapping `forward` would not last: diffusers' offloading puts that back after each request.
    """
    compiled = module._compiled_call_impl is not None  # which then bypasses the other
    name = "_compiled_call_impl" if compiled else "_call_impl"
    before = vars(module).get(name)
    vars(module)[name] = wrapper = _Wrapper(module, around, getattr(module, name))
    try:
        yield
    finally:
        wrapper.around = _plainly  # for a `module.compile()` that has taken it in since
        if vars(module).get(name) is wrapper:
            del vars(module)[name]
            vars(module).update({name: before} if before else {})


def _plainly(
    run: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    return run(*args, **kwargs)

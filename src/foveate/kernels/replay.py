"""Launching kernels, and launching them again without the Python that chose them.

Which kernels a call runs, and with what sizes, follows from its shapes. Working that out takes the
host longer than a short sequence takes the GPU. So the first call of a shape is recorded, and later
ones only allocate, put the new addresses in, and launch.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor

Launcher = Callable[..., object]
"""Takes a kernel's arguments, with addresses in place of tensors, and a `stream`."""

_Function = TypeVar("_Function", bound=Callable[..., tuple[Tensor, ...]])
_Launches = list[tuple[Launcher, Sequence[Any]]]
_RECORDED: ContextVar[_Launches | None] = ContextVar("launches", default=None)
_ALIGNMENT = 256


def launch(kernel: Any, programs: int, *arguments: object, **options: int) -> None:
    """Run a Triton kernel. A tensor among the `arguments` stands alone, or first in a tuple."""
    compiled = kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
    if (launches := _RECORDED.get()) is not None:
        launches.append((_launcher(compiled, programs), arguments))


def _launcher(compiled: Any, programs: int) -> Launcher:
    """As Inductor launches a compiled kernel. Triton's hooks would take as long again."""
    run, code = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)
    return lambda *arguments, stream: run(programs, 1, 1, stream, *code, *arguments)


def launch_by_address(launcher: Launcher, arguments: Sequence[Tensor | int]) -> None:
    """Run any other kernel. The first of the `arguments` is a tensor."""
    fields = (x.data_ptr() if isinstance(x, Tensor) else x for x in arguments)
    launcher(*fields, stream=_stream(cast(Tensor, arguments[0]).device))
    if (launches := _RECORDED.get()) is not None:
        launches.append((launcher, arguments))


def _stream(device: torch.device) -> int:
    return int(triton.runtime.driver.active.get_current_stream(device.index))


def _replays(device: torch.device) -> bool:
    """The interpreter takes no addresses, and the deterministic backward pass needs PyTorch."""
    usual = not (triton.knobs.runtime.interpret or torch.are_deterministic_algorithms_enabled())
    return device.type == "cuda" and usual


class _Launch(NamedTuple):
    """`tensors` has each one's place in the `arguments`, its number, and the rest of its tuple."""

    launcher: Launcher
    arguments: list[object]
    tensors: list[tuple[int, int, tuple[int, ...]]]


class _Recording:
    """Tensors are numbered: the inputs, the outputs, and then the parts of one working buffer."""

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], launches: _Launches
    ) -> None:
        self.outputs = [(x.shape, x.dtype) for x in outputs]
        self.offsets: list[int] = []
        self.working_bytes = 0
        self._numbers = {id(x): number for number, x in enumerate([*inputs, *outputs])}
        self._storages = {x.untyped_storage().data_ptr() for x in (*inputs, *outputs)}
        self.launches = [self._without_tensors(*each) for each in launches]

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            storage = x.untyped_storage()
            if x.numel() and storage.data_ptr() in self._storages:
                raise RuntimeError("a replayed function gave a kernel a view")
            self._storages.add(storage.data_ptr())
            self._numbers[id(x)] = len(self._numbers)
            self.offsets.append(self.working_bytes)
            self.working_bytes += storage.nbytes() + -storage.nbytes() % _ALIGNMENT
        return self._numbers[id(x)]

    def _without_tensors(self, launcher: Launcher, arguments: Sequence[Any]) -> _Launch:
        found = _Launch(launcher, list(arguments), [])
        for place, argument in enumerate(arguments):
            first, *rest = argument if isinstance(argument, tuple) else [argument]
            if isinstance(first, Tensor):
                found.arguments[place] = None
                found.tensors.append((place, self._number(first), tuple(rest)))
        return found

    def replay(self, addresses: list[int], device: torch.device) -> tuple[Tensor, ...]:
        """`addresses` are those of the inputs."""
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in self.outputs]
        working = torch.empty(self.working_bytes, dtype=torch.uint8, device=device)
        start, stream = working.data_ptr(), _stream(device)
        addresses += [x.data_ptr() for x in outputs]
        addresses += [start + offset for offset in self.offsets]
        for launcher, blank, tensors in self.launches:
            arguments = blank.copy()
            for place, number, rest in tensors:
                arguments[place] = (addresses[number], *rest) if rest else addresses[number]
            launcher(*arguments, stream=stream)
        return tuple(outputs)


def replayed(function: _Function) -> _Function:
    """For a function that only allocates and launches, and returns a tuple of new tensors.

    Its arguments are tensors, of which the first is one, and plain values. It may not compute with
    PyTorch, nor give a kernel a view that it has made, since neither would be replayed.
    """

    @functools.lru_cache(maxsize=256)
    def known(*key: object) -> list[_Recording]:
        return []

    def record(arguments: Sequence[object], into: list[_Recording]) -> tuple[Tensor, ...]:
        # One tensor may be given twice, and the next call may give two.
        apart = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        launches: _Launches = []
        token = _RECORDED.set(launches)
        try:
            outputs = function(*apart)
        finally:
            _RECORDED.reset(token)
        into.append(_Recording([x for x in apart if isinstance(x, Tensor)], outputs, launches))
        return outputs

    @functools.wraps(function)
    def run(*arguments: Any) -> tuple[Tensor, ...]:
        if not _replays(device := arguments[0].device):
            return function(*arguments)
        key, addresses = [device], []
        for x in arguments:
            if isinstance(x, Tensor):
                addresses.append(address := x.data_ptr())
                x = x.shape, x.stride(), x.dtype, address % 16  # Triton compiles for each
            key.append(x)
        if recordings := known(*key):
            return recordings[0].replay(addresses, device)
        return record(arguments, recordings)

    return cast(_Function, run)

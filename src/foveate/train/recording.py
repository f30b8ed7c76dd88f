"""Records a pipeline's calls of its transformer and their outputs, and reads them back."""

import functools
import hashlib
import inspect
import json
from collections.abc import Callable
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveate.data.cache import load
from foveate.integrations.distillation import output_tensors
from foveate.integrations.spec import Arguments, ModelSpec, grid_of, named_arguments
from foveate.pipelines.spec import Tensors

_MOST_STEPS = 8  # that are kept of one video, since neighbouring steps teach much the same
_STEPS = "steps"  # the tensor that holds the calls, as JSON


class RecordedExample(NamedTuple):
    """A call's `arguments`, and the tensors that the dense model returned for them."""

    arguments: Arguments
    outputs: list[Tensor]


class RecordedCall(NamedTuple):
    """`described` has an example's fields as `_describe` gives them, and names the `tensors`."""

    described: Any
    tensors: Tensors
    tokens: int

    def example(self, device: torch.device) -> RecordedExample:
        return RecordedExample(*_restore(self.described, self.tensors, device))


class Recording(NamedTuple):
    """The cache's entry for some steps of one video."""

    file: Path

    def call(self, step: float, branch: float) -> RecordedCall:
        """One call. Both numbers are in [0, 1), and choose among the steps and a step's calls."""
        tensors = load(self.file)
        steps = json.loads(tensors[_STEPS].numpy().tobytes())
        calls = steps[int(step * len(steps))]
        call = calls[int(branch * len(calls))]
        return RecordedCall(call["example"], tensors, call["tokens"])


def record(model: nn.Module, spec: ModelSpec, denoise: Callable[[], object], seed: int) -> Tensors:
    """The calls of `model` at some steps of `denoise`, as the content of a `Recording`.

    The `seed` decides which steps are kept, so that all of them are seen over several videos.
    """
    signature = inspect.signature(type(model).forward)
    sigmas: list[float] = []
    steps: list[list[tuple[dict[str, Any], dict[str, Tensor]]]] = []
    distinct: dict[str, Tensor] = {}

    def store(used: dict[str, Tensor], latents: Tensor, x: Tensor) -> dict[str, object]:
        copy = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
        name = _name_of(copy)
        used[name] = distinct.setdefault(name, copy)
        # Some models take their positions on the CPU, and their latents on the GPU.
        return {"tensor": name, "cpu": x.is_cpu and not latents.is_cpu}

    def note_call(module: nn.Module, args: tuple[object, ...], kwargs: Arguments) -> None:
        given, used = named_arguments(signature, module, args, kwargs), dict[str, Tensor]()
        if [sigma := float(spec.noise(model, given))] != sigmas[-1:]:
            sigmas.append(sigma)
            steps.append([])
        arguments = _describe(given, functools.partial(store, used, given[spec.latents]))
        call = {"example": [arguments], "tokens": prod(grid_of(model, spec, given))}
        steps[-1].append((call, used))

    def note_output(_: nn.Module, __: object, output: object) -> None:
        (call, used), tensors = steps[-1][-1], output_tensors(output)
        call["example"].append([store(used, x, x) for x in tensors])

    with (
        model.register_forward_pre_hook(note_call, with_kwargs=True),
        model.register_forward_hook(note_output),
    ):
        denoise()
    if not steps:
        raise ValueError(
            "the pipeline never called the transformer that is to be distilled; sample more "
            "steps, or choose the other transformer"
        )
    every = -(-len(steps) // _MOST_STEPS)
    kept = steps[seed % every :: every]
    text = json.dumps([[call for call, _ in calls] for calls in kept])
    tensors = {name: x for calls in kept for _, used in calls for name, x in used.items()}
    return tensors | {_STEPS: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def _name_of(x: Tensor) -> str:
    """A digest of its content, so that a prompt that every call repeats is stored once."""
    digest = hashlib.sha256(f"{x.dtype} {x.shape}".encode())
    digest.update(x.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _describe(value: object, store: Callable[[Tensor], object]) -> object:
    """An argument as JSON, in which `store` gives what stands for each tensor."""
    match value:
        case Tensor():
            return store(value)
        case dict():
            return {"dict": {key: _describe(x, store) for key, x in value.items()}}
        case tuple():
            return {"tuple": [_describe(x, store) for x in value]}
        case list():
            return [_describe(x, store) for x in value]
        case None | int() | float() | str():
            return value
    raise TypeError(
        f"the pipeline gives its transformer a {type(value).__name__}, which cannot be recorded; "
        "train with foveate.distillation_loss in a loop of your own"
    )


def _restore(described: Any, tensors: Tensors, device: torch.device) -> Any:
    match described:
        case {"tensor": name, "cpu": on_cpu}:
            return tensors[name].to("cpu" if on_cpu else device, copy=True)
        case {"dict": entries}:
            return {key: _restore(x, tensors, device) for key, x in entries.items()}
        case {"tuple": entries}:
            return tuple(_restore(entries, tensors, device))
        case list():
            return [_restore(x, tensors, device) for x in described]
    return described

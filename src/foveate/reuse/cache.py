"""What one block keeps for one guidance branch, from step to step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.reference import wide
from foveate.ops.state import State, merge
from foveate.reuse.planner import Action, Bands
from foveate.sparsity.stash import Stash


def _coded(x: Tensor, itemsize: int) -> list[Tensor]:
    if not x.is_floating_point() or x.itemsize <= itemsize:
        return [x.clone()]
    if itemsize > 1:
        return [x.to(torch.bfloat16 if itemsize == 2 else torch.float32)]
    scale = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True).float() / 127
    return [(x / scale.clamp(min=1e-30)).round_().to(torch.int8), scale]


def _decoded(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    if len(parts) == 1:
        return parts[0].to(dtype)
    return torch.mul(*parts, out=parts[0].new_empty(parts[0].shape, dtype=dtype))


class Form(NamedTuple):
    itemsize: int
    offload: bool

    def rounded(self, x: Tensor) -> Tensor:
        """`x` as the cache would give it back."""
        return _decoded(_coded(x, self.itemsize), x.dtype)


class Held:
    """A copy of a tensor, in fewer bits and on the host if its form says so."""

    def __init__(self, x: Tensor, form: Form) -> None:
        parts = _coded(x, form.itemsize)
        self.dtype = x.dtype
        self._stashes = [Stash(form.offload, None) for _ in parts]
        for stash, part in zip(self._stashes, parts, strict=True):
            stash.put(part)

    def prefetch(self) -> None:
        for stash in self._stashes:
            stash.prefetch()

    def get(self) -> Tensor:
        """It may be the cache's own memory, so it must not be changed."""
        return _decoded([stash.lend() for stash in self._stashes], self.dtype)


class Group(NamedTuple):
    """The state over some far groups' keys. `rows` is that of the sampled queries."""

    out: Held
    lse: Held
    rows: State

    @classmethod
    def of(cls, state: State, rows: State, form: Form) -> "Group":
        exact = form._replace(itemsize=state.lse.itemsize)
        return cls(Held(state.out, form), Held(state.lse, exact), rows)

    def get(self) -> State:
        return State(self.out.get(), self.lse.get())


class Output(NamedTuple):
    """An output, and the sampled queries' local state: exact, and as this output has it."""

    whole: Held
    exact: Tensor
    used: Tensor


class Residual(NamedTuple):
    """An anchor's selection, and exact less sparse attention: in all, and in the local state."""

    selection: Held
    whole: Held
    rows: Tensor


@dataclass
class Entry:
    form: Form
    latest: Tensor | None = None  # the sampled queries' local state at the last step
    outputs: list[Output] = field(default_factory=list)
    residual: Residual | None = None
    groups: dict[tuple[int, ...], Group] = field(default_factory=dict)

    def clear(self) -> None:
        self.latest, self.outputs, self.residual, self.groups = None, [], None, {}

    def prefetch(self, action: Action, due: tuple[int, ...]) -> None:
        """Start to fetch what `action` reads."""
        needed = [each.whole for each in self.outputs] if action == Action.SKIP else []
        if action == Action.FRESH:
            needed += self.residual[:2] if self.residual else ()
            needed += (
                x for band, each in self.groups.items() if band[0] not in due for x in each[:2]
            )
        for held in needed:
            held.prefetch()

    def shrink(self, form: Form, bands: Bands, outputs: bool) -> None:
        """Take a smaller form, with nothing computed again. Merged groups cannot be split."""
        self.form, old = form, self.groups
        kept = self.outputs if outputs else []
        self.outputs = [each._replace(whole=Held(each.whole.get(), form)) for each in kept]
        if self.residual:
            selection, whole = (Held(each.get(), form) for each in self.residual[:2])
            self.residual = Residual(selection, whole, self.residual.rows)
        self.groups = {}
        for band in bands if old else ():
            parts = [group for offsets, group in old.items() if offsets[0] in band]
            first, *others = (group.get() for group in parts)
            out, lse = merge(State(wide(first.out), first.lse), *others)
            rows = merge(*(group.rows for group in parts))
            self.groups[band] = Group.of(State(out.to(first.out.dtype), lse), rows, form)

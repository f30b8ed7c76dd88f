"""One forward pass through a model, which carries out a plan layer by layer."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from foveate.cache.stash import Stash
from foveate.devices import constant
from foveate.ops.order import Grid
from foveate.ops.placement import Placement, Text
from foveate.ops.reference import wide
from foveate.ops.selection import keep_for_mass
from foveate.ops.selector import Selector
from foveate.ops.sources import Triple
from foveate.policy.plans import Action, StepPlan
from foveate.runtime.denoising import Denoising
from foveate.runtime.operators import Dense

if TYPE_CHECKING:
    from foveate.distributed.division import Division

Observer = Callable[[int, Triple, Placement, Selector], None]
_NUMBERS = itertools.count()


@dataclass(eq=False)
class ForwardPass:
    """Activation checkpointing runs a layer twice. It is counted, observed and selected for once.

    Attributes:
        mass: the share of attention to hold, if the device is to find the shares of keys from it.
        count: tells the report that a layer has run, and with what mean share of keys.
        observers: are shown each layer's q, k and v, as training is.
        stashes: for each layer, where its selection waits for the backward pass.
    """

    plan: StepPlan
    grid: Grid
    text_first: bool
    text_mask: Tensor | None
    selectors: list[Selector]
    tail: bool
    mass: float | None
    count: Callable[[int, Tensor | None], None]
    division: "Division | None" = None
    denoising: Denoising | None = None
    observers: list[Observer] = field(default_factory=list)
    stashes: list[Stash] | None = None
    number: int = field(default_factory=_NUMBERS.__next__)

    def __post_init__(self) -> None:
        self._placements: dict[int, Placement] = {}
        self._keeps: dict[int, Tensor] = {}
        self._texts: dict[int, int] = {}

    def numbered(self) -> Tensor:
        """The pass's number. A graph that saves this tensor keeps the pass alive."""
        number = torch.tensor([self.number], device="cpu")
        vars(number)["forward_pass"] = self
        return number

    def keep_alive(self, output: object) -> None:
        """For as long as the graph of `output` lives."""
        if isinstance(output, Tensor) and output.grad_fn is not None:
            cast("dict[str, object]", output.grad_fn.metadata)[f"foveate {self.number}"] = self

    def _placement(self, layer: int, k: Tensor, key_mask: Tensor | None) -> Placement:
        division, first = self.division, self.text_first and self.division is None
        rows = math.prod(self.grid) if division is None else division.gathered_rows(layer)
        if (count := k.shape[1] - rows) < 0:
            raise ValueError(f"attention got {k.shape[1]} tokens, fewer than the grid {self.grid}")
        mask, text = self.text_mask, None
        if key_mask is not None and count:
            mask = key_mask[:, :count] if self.text_first else key_mask[:, -count:]
        if count and mask is None:
            text = Text(k.new_ones(len(k), count, dtype=torch.bool), first, padded=False)
        elif count and mask is not None:
            text = Text(mask.to(k.device).expand(len(k), count).contiguous(), first)
        if division is not None:
            return division.placement(layer, text, k.device)
        earlier = self._placements.get(layer - 1)
        if earlier and earlier.device == k.device and text is None and earlier.text is None:
            return earlier  # which has its layout made
        return Placement(self.grid, self.plan.stretch, text, k.device)

    def _enter(self, layer: int, inputs: Triple, key_mask: Tensor | None) -> bool:
        """Do what is done once for a layer, and return whether this is that once."""
        if layer in self._placements:
            return False
        self._placements[layer] = placement = self._placement(layer, inputs[1], key_mask)
        plan, selector, found = self.plan.layers[layer], self.selectors[layer], None
        for observe in self.observers:
            observe(layer, inputs, placement, selector)
        if plan.action in (Action.SPARSE, Action.ANCHOR):
            keep = constant(plan.keep, torch.float32, placement.device)
            if self.mass is not None:
                q, k, _, layout, _, heads = placement.view(inputs, selector)
                mass = q.new_full((), self.mass, dtype=torch.float32)
                needed = keep_for_mass(q, k, layout.keys, layout.video(k).shape[1], mass)
                found = keep = heads.widen(needed, 1).maximum(keep)
            self._keeps[layer] = keep
        if self.denoising is not None:
            self.denoising.prefetch(layer + 1)
        self.count(layer, None if found is None else found.mean())
        return True

    def _selection(self, layer: int, inputs: Triple) -> Tensor | None:
        stash = self.stashes[layer] if self.stashes else None
        selection = stash.get() if stash else None
        # A second backward pass through one graph also comes here, and selects the same keys.
        if selection is None and layer in self._keeps:
            placement, selector = self._placements[layer], self.selectors[layer]
            if self.denoising is None:
                selection = placement.select(*inputs[:2], selector, self._keeps[layer])
            else:
                selection = self.denoising.select(
                    layer, inputs, placement, selector, self._keeps[layer]
                )
            if stash:
                stash.put(selection)
        return selection

    def attend_densely(
        self, layer: int, inputs: Triple, key_mask: Tensor | None, dense: Dense
    ) -> Tensor | None:
        """`dense` attention with its gradients, or None if the plan asks for anything else."""
        if self.plan.layers[layer].action != Action.DENSE or not torch.is_grad_enabled():
            return None
        with torch.no_grad():
            first = self._enter(layer, inputs, key_mask)
        if (placement := self._placements[layer]).divided:
            return None
        out = dense(*inputs, placement.key_mask(inputs[1]))
        if first and self.denoising is not None:
            with torch.no_grad():
                self.denoising.measure(layer, inputs, out, placement, self.selectors[layer])
        return out

    @torch.no_grad()
    def attend(
        self, layer: int, inputs: Triple, key_mask: Tensor | None, dense: Dense | None
    ) -> Triple:
        """The output, and what `backward` needs. `dense` is given if no gradient is wanted."""
        with torch.autocast(inputs[0].device.type, enabled=False):
            first, denoising = self._enter(layer, inputs, key_mask), self.denoising
            placement, selector = self._placements[layer], self.selectors[layer]
            selection = self._selection(layer, inputs)
            if denoising and dense and denoising.uses_cache(layer):
                return _alone(
                    denoising.attend(layer, inputs, placement, selector, selection, dense)
                )
            if selection is None and dense and not placement.divided:
                outputs = _alone(dense(*inputs, placement.key_mask(inputs[1])))
            else:
                outputs = placement.forward(inputs, selection, selector, self.tail)
            if denoising and first:
                denoising.measure(layer, inputs, outputs[0], placement, selector)
            return outputs

    def backward(self, layer: int, d_out: Tensor, outputs: Triple, inputs: Triple) -> Triple:
        selection = self._selection(layer, inputs)
        if self.stashes:
            self.stashes[layer].clear()
        call = outputs, inputs, selection, self.selectors[layer], self.tail
        return self._placements[layer].backward(d_out, *call)

    def to_heads(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        """As `Exchange.to_heads`. Ranks keep any text after the video."""
        assert self.division is not None
        text = self._texts.setdefault(layer, x.shape[1] - self.division.rows)
        x = x.roll(-text, 1) if self.text_first else x
        return self.division.exchange(layer, text).to_heads(x, shared)

    def to_tokens(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        assert self.division is not None
        x = self.division.exchange(layer, self._texts[layer]).to_tokens(x, shared)
        return x.roll(self._texts[layer], 1) if self.text_first else x


def _alone(out: Tensor) -> Triple:
    """An output for which no backward pass will run."""
    unused = wide(out.new_empty(0))
    return out, unused.new_empty(out.shape[:3]), unused.new_empty(out.shape[:3])


class Passes:
    """The passes that a backward pass, or a recomputation in one, may come back to.

    Their graphs keep them alive. Checkpointing drops what a graph saved, so a few stay regardless.
    """

    def __init__(self) -> None:
        self._begun: deque[tuple[int, weakref.ref[ForwardPass]]] = deque(maxlen=4096)
        self._latest: deque[ForwardPass] = deque(maxlen=8)

    def add(self, running: ForwardPass) -> None:
        self._begun.append((torch.autograd._get_sequence_nr(), weakref.ref(running)))
        self._latest.append(running)

    def _alive(self, found: ForwardPass | None) -> ForwardPass:
        if found is None:
            raise RuntimeError(
                "Foveate no longer has the plan of this backward pass; keep the model's output, or "
                f"run it within {self._latest.maxlen} forward passes"
            )
        return found

    def numbered(self, number: int) -> ForwardPass:
        passes = (reference() for _, reference in reversed(self._begun))
        return self._alive(next((each for each in passes if each and each.number == number), None))

    def of_node(self, node: torch.autograd.graph.Node) -> ForwardPass:
        """The pass that made a node of the graph. Autograd numbers nodes as they are made."""
        made = node._sequence_nr()
        earlier = (reference() for start, reference in reversed(self._begun) if start <= made)
        return self._alive(next(earlier, None))

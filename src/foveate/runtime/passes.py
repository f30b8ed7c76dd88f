"""One forward pass through a model, which carries out a plan layer by layer."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from foveate.cache.stash import Stash
from foveate.devices import upload
from foveate.ops.order import Grid
from foveate.ops.placement import Placement, Text
from foveate.ops.reference import wide
from foveate.ops.selection import keep_for_mass
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.plans import Action, LayerPlan, StepPlan
from foveate.runtime.call import LAST
from foveate.runtime.denoising import Denoising
from foveate.runtime.operators import Dense

if TYPE_CHECKING:
    from foveate.distributed.division import Division

Observer = Callable[[int, Triple, Placement, Selector], None]
_NUMBERS = itertools.count()
_MASKED = "its mask hides some of the video"


@dataclass(eq=False)
class ForwardPass:
    """Activation checkpointing runs a layer twice. It is counted, observed and selected for once.

    Attributes:
        video_start: as in `Call`.
        mass: the share of attention to hold, if the device is to find the shares of keys from it.
        count: tells the report that a layer has run, and with what mean share of keys.
        observers: are shown each layer's q, k and v, as training is.
        stashes: for each layer, where its selection waits for the backward pass.
    """

    plan: StepPlan
    grid: Grid
    video_start: int | None
    text_mask: Tensor | None
    selectors: list[Selector]
    tail: bool
    mass: float | None
    count: Callable[[StepPlan, int, Tensor | None], None]
    division: "Division | None" = None
    denoising: Denoising | None = None
    observers: list[Observer] = field(default_factory=list)
    stashes: list[Stash] | None = None
    number: int = field(default_factory=_NUMBERS.__next__)

    def __post_init__(self) -> None:
        self._placements: dict[int, Placement] = {}
        self._keeps: dict[int, Tensor] = {}
        self._texts: dict[int, int] = {}
        self._measured: set[int] = set()
        self._hides_video: bool | None = None

    def numbered(self) -> Tensor:
        """The pass's number. A graph that saves this tensor keeps the pass alive."""
        number = torch.tensor([self.number], device="cpu")
        vars(number)["forward_pass"] = self
        return number

    def keep_alive(self, output: object) -> None:
        """For as long as the graph of `output` lives."""
        if isinstance(output, Tensor) and output.grad_fn is not None:
            cast("dict[str, object]", output.grad_fn.metadata)[f"foveate {self.number}"] = self

    @property
    def left_out(self) -> list[int]:
        """The layers that the model has not called."""
        return [layer for layer in range(len(self.plan.layers)) if layer not in self._placements]

    def make_dense(self, layer: int, reason: str) -> None:
        """Go on with a plan in which a layer is dense, since its own cannot be carried out."""
        self._replan(layer, LayerPlan(Action.DENSE, reason=reason))

    def _replan(self, layer: int, plan: LayerPlan) -> None:
        self.plan = self.plan.with_layer(layer, plan)
        if self.denoising is not None:
            self.denoising.plan = self.plan

    def tokens_before(self, others: int) -> int:
        """How many of the `others` in a sequence come before the video."""
        if others and self.video_start is None:
            raise ValueError(
                f"attention got {others} tokens besides the grid {self.grid}; set ModelSpec.video"
            )
        return others if self.video_start == LAST else min(self.video_start or 0, others)

    def _shift(self, x: Tensor) -> int:
        """By how much to roll a sequence whose video lies in the middle, so that it comes first."""
        others = x.shape[1] - math.prod(self.grid)
        before = 0 if self.division or others <= 0 else self.tokens_before(others)
        return before * (before < others)

    def _placement(self, layer: int, k: Tensor, key_mask: Tensor | None) -> Placement:
        division = self.division
        rows = math.prod(self.grid) if division is None else division.gathered_rows(layer)
        if (count := k.shape[1] - rows) < 0:
            raise ValueError(f"attention got {k.shape[1]} tokens, fewer than the grid {self.grid}")
        before, mask, text = self.tokens_before(count), self.text_mask, None
        first = division is None and before == count
        if key_mask is not None:
            video = key_mask.shape[1] - count
            shown, mask = key_mask.roll(-before, 1).split([video, count], 1)
            if self._hides_video is None:  # this waits for the GPU, so one layer speaks for all
                self._hides_video = not shown.all()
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

    def _enter(self, layer: int, inputs: Triple, key_mask: Tensor | None) -> Triple:
        """Do what is done once for a layer, and give the inputs of its sparse attention."""
        if layer in self._placements:
            return inputs
        self._placements[layer] = placement = self._placement(layer, inputs[1], key_mask)
        borrows = self.plan.layers[layer].action == Action.REUSE
        if key_mask is not None and self._hides_video:
            self.make_dense(layer, _MASKED)
        elif borrows and self.denoising is not None and not self.denoising.has_anchor(layer):
            self.make_dense(layer, "its anchor was left out")
        selector, found = self.selectors[layer], None
        for observe in self.observers:
            observe(layer, inputs, placement, selector)
        if denoising := self.denoising:
            inputs = denoising.arranged(layer, inputs, placement, selector.backend)
            if self.plan.layers[layer].price is not None:
                self._replan(layer, denoising.settled(layer, placement.view(inputs, selector)))
        if (plan := self.plan.layers[layer]).action in (Action.SPARSE, Action.ANCHOR):
            keep = upload(
                torch.tensor(plan.keep, dtype=torch.float32, device="cpu"), placement.device
            )
            if self.mass is not None:
                q, k, _, layout, _, heads = placement.view(inputs, selector)
                mass = q.new_full((), self.mass, dtype=torch.float32)
                needed = keep_for_mass(q, k, layout.keys, layout.video(k).shape[1], mass)
                found = keep = heads.widen(needed, 1).maximum(keep)
            self._keeps[layer] = keep
        if self.denoising is not None:
            self.denoising.prefetch(layer + 1)
        self.count(self.plan, layer, None if found is None else found.mean())
        return inputs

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
        if not torch.is_grad_enabled():
            return None
        if self.plan.layers[layer].action != Action.DENSE and key_mask is None:
            return None
        rolled = _rolled(inputs, shift := self._shift(inputs[0]))
        with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
            self._enter(layer, rolled, key_mask)
        placement, plan = self._placements[layer], self.plan.layers[layer]
        if plan.action != Action.DENSE or placement.divided:
            return None
        if plan.reason == _MASKED:
            return None if self.division else dense(*inputs, key_mask)
        out = dense(*rolled, placement.key_mask(inputs[1]))
        with torch.no_grad():
            self._measure(layer, rolled, out)
        return out.roll(shift, 1) if shift else out

    @torch.no_grad()
    def attend(
        self, layer: int, inputs: Triple, key_mask: Tensor | None, dense: Dense | None
    ) -> Triple:
        """The output, and what `backward` needs. `dense` is given if no gradient is wanted."""
        rolled = _rolled(inputs, shift := self._shift(inputs[0]))
        with torch.autocast(inputs[0].device.type, enabled=False):
            arranged = self._enter(layer, rolled, key_mask)
            if self.plan.layers[layer].reason == _MASKED:
                if dense is None or self.division is not None:
                    raise ValueError(f"with a group, or compiled for training: {_MASKED}")
                return _alone(dense(*inputs, key_mask))
            out, lse, peak = self._attend(layer, rolled, arranged, dense)
        return out.roll(shift, 1) if shift else out, lse, peak

    def _attend(self, layer: int, inputs: Triple, arranged: Triple, dense: Dense | None) -> Triple:
        placement, selector = self._placements[layer], self.selectors[layer]
        selection, denoising = self._selection(layer, arranged), self.denoising

        def exact() -> Tensor:
            assert dense is not None
            return dense(*inputs, placement.key_mask(inputs[1]))

        if denoising and dense and (denoising.uses_cache(layer) or self.plan.layers[layer].int8):
            return _alone(denoising.attend(layer, arranged, placement, selector, selection, exact))
        if selection is None and dense and not placement.divided:
            outputs = _alone(exact())
        else:
            outputs = placement.forward(arranged, selection, selector, self.tail)
        self._measure(layer, arranged, outputs[0])
        return outputs

    def _measure(self, layer: int, inputs: Triple, out: Tensor) -> None:
        if self.denoising is not None and layer not in self._measured:
            self._measured.add(layer)
            placement, selector = self._placements[layer], self.selectors[layer]
            self.denoising.measure(layer, inputs, out, placement, selector)

    def backward(self, layer: int, d_out: Tensor, outputs: Triple, inputs: Triple) -> Triple:
        inputs = _rolled(inputs, shift := self._shift(inputs[0]))
        if shift:
            d_out, outputs = d_out.roll(-shift, 1), (outputs[0].roll(-shift, 1), *outputs[1:])
        selection = self._selection(layer, inputs)
        if self.stashes:
            self.stashes[layer].clear()
        call = outputs, inputs, selection, self.selectors[layer], self.tail
        return _rolled(self._placements[layer].backward(d_out, *call), -shift)

    def to_heads(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        """As `Exchange.to_heads`. Ranks keep any other tokens after the video."""
        assert self.division is not None
        text = self._texts.setdefault(layer, x.shape[1] - self.division.rows)
        x = x.roll(-before, 1) if (before := self.tokens_before(text)) else x
        return self.division.exchange(layer, text).to_heads(x, shared)

    def to_tokens(self, layer: int, x: Tensor, shared: bool) -> Tensor:
        assert self.division is not None
        x = self.division.exchange(layer, self._texts[layer]).to_tokens(x, shared)
        return x.roll(before, 1) if (before := self.tokens_before(self._texts[layer])) else x


def _rolled(inputs: Triple, shift: int) -> Triple:
    q, k, v = (x.roll(-shift, 1) for x in inputs) if shift else inputs
    return q, k, v


def _alone(out: Tensor) -> Triple:
    """An output for which no backward pass will run."""
    unused = wide(out.new_empty(0))
    return out, unused.new_empty(out.shape[:3]), unused.new_empty(out.shape[:3])

"""`ForwardContext`: what the layers of one forward pass may read, and what each of them returns.

A layer never changes a plan. If it cannot follow its own, it returns the plan that it ran instead.
This class carries out fixed plans. Generation and training each extend it in a file of their own.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor

from foveate.devices import upload
from foveate.ops.placement import Placement
from foveate.ops.reference import wide
from foveate.ops.selection import keep_for_mass
from foveate.ops.selector import Selector
from foveate.ops.state import Triple
from foveate.policy.plans import Action, LayerPlan, StepPlan, dense_layer
from foveate.policy.reasons import Reason
from foveate.runtime.sequence import TokenSequence

Dense = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Dense attention of `[batch, tokens, heads, head_dim]`, with a mask `[batch, keys]`.

The mask has bools or weights, as in `Layout`.
"""

Observer = Callable[[int, Triple, Placement, Selector], None]
"""Is shown a layer's index, and its q, k and v."""

_NUMBERS = itertools.count()


class LayerCall(NamedTuple):
    """One call of a layer's attention.

    Attributes:
        inputs: q, k and v, as the `placement` has them.
        dense: the user's dense attention, or None if `ForwardContext.backward` is to follow.
    """

    layer: int
    inputs: Triple
    placement: Placement
    selector: Selector
    dense: Dense | None

    def exact(self) -> Tensor:
        assert self.dense is not None
        return self.dense(*self.inputs, self.placement.key_mask(self.inputs[1]))


class LayerResult(NamedTuple):
    """What a layer did. What it measured is in its context's probes, on the device.

    Attributes:
        outputs: attention's output, and the two tensors that its backward pass needs.
        ran: the plan that it carried out.
        keep: the keep ratios `[..., heads]` by which it selected keys, if it did.
    """

    outputs: Triple | None
    ran: LayerPlan
    keep: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ForwardContext:
    """Activation checkpointing runs a layer twice. It is observed and counted once.

    Attributes:
        mass: the share of attention to hold, if the device is to find the keep ratios from it.
        results: each layer's first result, without its outputs.
    """

    plan: StepPlan
    sequence: TokenSequence
    selectors: Sequence[Selector]
    tail: bool
    mass: float | None
    observers: Sequence[Observer]
    results: dict[int, LayerResult] = field(default_factory=dict)
    number: int = field(default_factory=_NUMBERS.__next__)

    def attend(
        self, layer: int, inputs: Triple, key_mask: Tensor | None, dense: Dense | None
    ) -> Triple:
        """The output, and what `backward` needs. `dense` is as in `LayerCall`."""
        rolled = _rolled(inputs, shift := self.sequence.shift(inputs[0]))
        placement = self.sequence.placement(layer, rolled[1], key_mask)
        call = LayerCall(layer, rolled, placement, self.selectors[layer], dense)
        with torch.autocast(inputs[0].device.type, enabled=False):
            for observe in self.observers if layer not in self.results else ():
                with torch.no_grad():
                    observe(layer, rolled, placement, call.selector)
            if not self.sequence.hides_video(key_mask):
                result = self.run_layer(call)
            elif dense is None or self.sequence.division is not None:
                masked = Reason.MASK_HIDES_VIDEO.label({})
                raise ValueError(
                    f"attention cannot run on several ranks, or compiled in training: {masked}"
                )
            else:
                outputs, shift = without_backward(dense(*inputs, key_mask)), 0
                result = LayerResult(outputs, dense_layer(Reason.MASK_HIDES_VIDEO))
        self.results.setdefault(layer, result._replace(outputs=None))
        out, lse, peak = cast(Triple, result.outputs)
        return out.roll(shift, 1) if shift else out, lse, peak

    def is_plain_dense(self, layer: int, k: Tensor, key_mask: Tensor | None) -> bool:
        """Whether the user's dense attention is all that makes a layer's output."""
        placement = self.sequence.placement(layer, k, key_mask)
        if self.sequence.hides_video(key_mask):
            return self.sequence.division is None
        return self.plan.layers[layer].action == Action.DENSE and not placement.divided

    def run_layer(self, call: LayerCall) -> LayerResult:
        plan = self.plan.layers[call.layer]
        keep = self.keep_ratios(call, plan)
        return LayerResult(self.attend_over(call, self.selection(call, keep)), plan, keep)

    def keep_ratios(self, call: LayerCall, plan: LayerPlan) -> Tensor | None:
        if call.layer in self.results:
            return self.results[call.layer].keep
        if not plan.selects:
            return None
        planned = torch.tensor(plan.keep, dtype=torch.float32, device="cpu")
        keep = upload(planned, call.placement.device)
        if self.mass is None:
            return keep
        q, k, _, layout, _, heads = call.placement.view(call.inputs, call.selector)
        mass = q.new_full((), self.mass, dtype=torch.float32)
        needed = keep_for_mass(q, k, layout.keys, layout.video(k).shape[1], mass)
        return heads.widen(needed, 1).maximum(keep)

    def selection(self, call: LayerCall, keep: Tensor | None) -> Tensor | None:
        return None if keep is None else call.placement.select(call.inputs, call.selector, keep)

    def attend_over(self, call: LayerCall, selection: Tensor | None) -> Triple:
        """Attention over the selected keys, or over all."""
        if selection is None and call.dense is not None and not call.placement.divided:
            return without_backward(call.exact())
        return call.placement.forward(call.inputs, selection, call.selector, self.tail)

    def backward(self, layer: int, d_out: Tensor, outputs: Triple, inputs: Triple) -> Triple:
        inputs = _rolled(inputs, shift := self.sequence.shift(inputs[0]))
        if shift:
            d_out, outputs = d_out.roll(-shift, 1), (outputs[0].roll(-shift, 1), *outputs[1:])
        placement, selector = self.sequence.placements[layer], self.selectors[layer]
        call = LayerCall(layer, inputs, placement, selector, None)
        selection = self.selection(call, self.results[layer].keep)
        gradients = placement.backward(d_out, outputs, inputs, selection, selector, self.tail)
        return _rolled(gradients, -shift)

    def numbered(self) -> Tensor:
        """The pass's number. A graph that saves this tensor keeps the context alive."""
        number = torch.tensor([self.number], device="cpu")
        vars(number)["forward_context"] = self
        return number

    def keep_alive(self, output: object) -> None:
        """For as long as the graph of `output` lives."""
        if isinstance(output, Tensor) and output.grad_fn is not None:
            cast("dict[str, object]", output.grad_fn.metadata)[f"foveate {self.number}"] = self


def _rolled(inputs: Triple, shift: int) -> Triple:
    q, k, v = (x.roll(-shift, 1) for x in inputs) if shift else inputs
    return q, k, v


def without_backward(out: Tensor) -> Triple:
    """An output for which `ForwardContext.backward` will not run."""
    unused = wide(out.new_empty(0))
    return out, unused.new_empty(out.shape[:3]), unused.new_empty(out.shape[:3])

"""A layer's attention in a denoising step: what it takes from the cache, stores and measures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from foveate.cache.entries import Anchor, Entry, Form, Stored
from foveate.ops import content
from foveate.ops.head_orders import choose_stretches
from foveate.ops.selection import select_and_attend, with_text_queries
from foveate.ops.sparse import attend_in_int8
from foveate.ops.state import Triple
from foveate.policy import attention
from foveate.policy.plans import Action, LayerPlan, dense_layer
from foveate.policy.reasons import Reason
from foveate.policy.setup import Setup
from foveate.runtime.context import ForwardContext, LayerCall, LayerResult, without_backward
from foveate.runtime.measuring import Meter, TokenOrders

if TYPE_CHECKING:
    from foveate.distributed.placements import PartPlacement

Cache = dict[int, Entry]
"""One CFG branch's, by layer."""


class _Arranged(NamedTuple):
    """A layer's call with its tokens in these `orders`, or as they were if that is None."""

    call: LayerCall
    orders: TokenOrders | None


@dataclass(frozen=True, eq=False, kw_only=True)
class GenerationContext(ForwardContext):
    """One model call in a step whose errors are measured.

    Attributes:
        cache: of this call's branch.
        leader_cache: of the branch with which it may share selections and anchors.
        batched_branches: how many CFG branches are in the batch. They share one selection.
    """

    setup: Setup
    cache: Cache
    leader_cache: Cache
    batched_branches: int
    meter: Meter

    def run_layer(self, call: LayerCall) -> LayerResult:
        if call.layer in self.results:  # a recomputation, under gradients and so with no cache
            return super().run_layer(call)
        plan = self.plan.layers[call.layer]
        if plan.action == Action.REUSE and self._anchor(call.layer, plan) is None:
            plan = dense_layer(Reason.ANCHOR_MISSING)
        if plan.action == Action.PROBE_THEN_DECIDE:
            earlier = (result.ran for result in self.results.values())
            if not attention.has_time_to_probe(self.setup, self.plan, earlier):
                plan = dense_layer(Reason.NO_TIME_TO_PROBE)
        (sparse_call, orders), trial = self._arranged(call, plan), None
        if plan.action == Action.PROBE_THEN_DECIDE:
            trial = self.meter.try_sparse(sparse_call, plan, orders)
            plan = attention.decide_layer(self.setup, plan, self.meter.squares(call.layer, trial))
        self._prefetch(call.layer + 1)

        keep = self.keep_ratios(sparse_call, plan)
        outputs = self._outputs(call, _Arranged(sparse_call, orders), plan, keep)
        if plan.action != Action.ANCHOR:
            with torch.no_grad():
                self.meter.measure(sparse_call, plan, orders, outputs[0], trial)
        return LayerResult(outputs, plan, keep)

    def _outputs(
        self, call: LayerCall, arranged: _Arranged, plan: LayerPlan, keep: Tensor | None
    ) -> Triple:
        _, inputs, placement, selector, dense = arranged.call
        if keep is not None:
            self._entry(call.layer).anchor = None
            is_own = not plan.shares_selection and self.batched_branches == 1
            if plan.action == Action.SPARSE and selector.weighted and is_own and dense is not None:
                layout, backend = placement.layout, selector.backend
                keep = with_text_queries(keep[..., None], layout)
                return without_backward(select_and_attend(inputs, layout, keep, plan.int8, backend))
        selection = self.selection(arranged.call, keep)
        if selection is not None and plan.shares_selection:
            self._store_anchor(call.layer, selection, arranged.orders, None)
        if dense is not None and (self._uses_cache(call.layer, plan) or plan.int8):
            return without_backward(self._attend_with_cache(call, arranged, plan, selection))
        return self.attend_over(call if selection is None else arranged.call, selection)

    def selection(self, call: LayerCall, keep: Tensor | None) -> Tensor | None:
        """One selection for all the CFG branches of the batch."""
        if keep is None:
            return None
        inputs = self.meter.of_first_branch(call.inputs)
        keep = keep.view(-1, keep.shape[-1])[: len(inputs[0])]
        return self.meter.for_all_branches(call.placement.select(inputs, call.selector, keep))

    def _uses_cache(self, layer: int, plan: LayerPlan) -> bool:
        storage = self.plan.storage
        stores_far_groups = plan.action == Action.DENSE and storage.bands and layer < storage.layers
        return plan.action in (Action.ANCHOR, Action.REUSE) or bool(stores_far_groups)

    def _entry(self, layer: int) -> Entry:
        storage = self.plan.storage
        form = Form(storage.itemsize, offload=storage.resident <= layer < storage.layers)
        return self.cache.setdefault(layer, Entry(form))

    def _anchor(self, layer: int, plan: LayerPlan) -> Anchor | None:
        """None if the model left the layer out in the pass that was to make it."""
        entry = (self.leader_cache if plan.shares_selection else self.cache).get(layer)
        return None if entry is None else entry.anchor

    def _store_anchor(
        self, layer: int, selection: Tensor, orders: TokenOrders | None, residual: Tensor | None
    ) -> None:
        entry = self._entry(layer)
        tensors = *(orders or (None, None)), residual
        others = (None if x is None else Stored(x, entry.form) for x in tensors)
        entry.anchor = Anchor(Stored(selection, entry.form), *others)

    def _prefetch(self, layer: int) -> None:
        """Start to fetch from host memory what a layer will read."""
        if not self.plan.storage.resident <= layer < self.plan.storage.layers:
            return
        plan = self.plan.layers[layer]
        needed = [x for band in plan.reused_groups for x in self.cache[layer].far[band]]
        if plan.action == Action.REUSE:
            needed += filter(None, self._anchor(layer, plan) or ())
        for stored in needed:
            stored.prefetch()

    def _arranged(self, call: LayerCall, plan: LayerPlan) -> _Arranged:
        if not self.plan.by_content or (plan.action == Action.DENSE and not plan.probes_sparse):
            return _Arranged(call, None)
        (q, k, v), placement, backend = call.inputs, call.placement, call.selector.backend
        keys, stretches = self._earlier_orders(call.layer, plan) or (None, None)
        first_q, first_k, _ = self.meter.of_first_branch(call.inputs)
        if keys is None and self.setup.rules.order_by_head:
            stretches = choose_stretches(placement.layout.video(first_q), placement.grid)
        if stretches is not None:
            placement = placement.by_head(stretches)
        if keys is None:
            keys = content.content_order(first_q, first_k, placement.layout, backend)
            keys = self.meter.for_all_branches(keys)
        inputs = q, *content.in_content_order(k, v, keys, placement.layout, backend)
        arranged = call._replace(inputs=inputs, placement=placement)
        return _Arranged(arranged, TokenOrders(keys, stretches))

    def _earlier_orders(self, layer: int, plan: LayerPlan) -> TokenOrders | None:
        """Those of any selection that the layer takes from an anchor or from a leader's probe."""
        anchor = self._anchor(layer, plan) if plan.action == Action.REUSE else None
        if anchor is None or anchor.key_order is None:
            return self.meter.shared_orders(layer, plan)
        stretches = None if anchor.stretches is None else anchor.stretches.get()
        return TokenOrders(anchor.key_order.get(), stretches)

    def _attend_with_cache(
        self, call: LayerCall, arranged: _Arranged, plan: LayerPlan, selection: Tensor | None
    ) -> Tensor:
        """For a layer that uses the cache or INT8. It is given any new `selection`."""
        layer, inputs, placement, selector, _ = arranged.call
        anchors, storage = plan.action == Action.ANCHOR, self.plan.storage
        anchor = self._anchor(layer, plan) if plan.action == Action.REUSE else None
        if anchor is not None:
            selection = anchor.selection.get()

        exact = None
        if placement.divided and layer < storage.layers:
            from foveate.runtime.far_groups import Keys, attend_groups  # which needs pydantic

            due = [band for band in storage.bands if band not in plan.reused_groups]
            keys, divided = Keys(selection, selector, self.tail), cast("PartPlacement", placement)
            out, exact, parts = attend_groups(
                divided, inputs, keys, anchors, self._entry(layer), due
            )
            self.meter.add_far_groups(layer, parts)
        elif plan.int8 and selection is not None:
            chosen = selector.for_kernels(selection, placement.layout)
            out = attend_in_int8(*inputs, chosen, placement.layout, self.tail, selector.backend)
        else:
            out = placement.forward(inputs, selection, selector, self.tail)[0]
            exact = call.exact() if anchors else None

        if exact is not None and selection is not None:
            residual = out.neg_().add_(exact)
            self.meter.add_anchor(call, exact, residual)
            if placement.text is not None:  # whose queries are exact, and may differ by branch
                residual = placement.layout.video(residual).clone()
            self._store_anchor(layer, selection, arranged.orders, residual)
            return exact
        if anchor is not None and anchor.residual is not None:
            anchor.residual.add_to(placement.layout.video(out))
        return out

"""A layer's attention in a denoising step: what it takes from the cache, stores and measures."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from torch import Tensor

from foveate.cache.entries import Anchor, Entry, Form, Stored
from foveate.ops.order import STRETCHES
from foveate.ops.placement import Placement
from foveate.ops.probe import probe, sampled_groups, try_selections
from foveate.ops.selector import Selector
from foveate.ops.sources import Triple
from foveate.policy.attention import TRIAL_KEEP
from foveate.policy.plans import Action, StepPlan
from foveate.runtime.operators import Dense
from foveate.runtime.probes import Probes

if TYPE_CHECKING:
    from foveate.distributed.placements import PartPlacement

TRIAL_GROUPS, SURVEYED_LAYERS = 4, 4

Cache = dict[int, Entry]
"""One guidance branch's, by layer."""


@dataclass(eq=False)
class Denoising:
    """One guidance branch's pass in a step that follows `plan`.

    Attributes:
        first: the first branch's cache, from which it may borrow.
        trials: the selections that the step's first branch tried, by layer.
        turn: picks the groups of queries that are tried.
        copies: how many branches are in the batch.
    """

    plan: StepPlan
    tail: bool
    cache: Cache
    first: Cache
    trials: dict[int, Tensor]
    probes: Probes
    turn: int
    copies: int

    def uses_cache(self, layer: int) -> bool:
        action, storage = self.plan.layers[layer].action, self.plan.storage
        stores_far_groups = action == Action.DENSE and storage.bands and layer < storage.layers
        return action in (Action.ANCHOR, Action.REUSE) or bool(stores_far_groups)

    def _entry(self, layer: int) -> Entry:
        storage = self.plan.storage
        form = Form(storage.itemsize, offload=storage.resident <= layer < storage.layers)
        return self.cache.setdefault(layer, Entry(form))

    def _anchor(self, layer: int) -> Anchor | None:
        return (self.first if self.plan.layers[layer].lends else self.cache)[layer].anchor

    def has_anchor(self, layer: int) -> bool:
        """False if the model left the layer out in the pass that was to make it."""
        entry = (self.first if self.plan.layers[layer].lends else self.cache).get(layer)
        return entry is not None and entry.anchor is not None

    def select(
        self, layer: int, inputs: Triple, placement: Placement, selector: Selector, keep: Tensor
    ) -> Tensor:
        """One selection for all branches, as far as they are in this batch or it can be lent."""
        entry, batch = self._entry(layer), len(inputs[0]) // self.copies
        entry.anchor, keep = None, keep.view(-1, keep.shape[-1])[:batch]
        selection = placement.select(inputs[0][:batch], inputs[1][:batch], selector, keep)
        selection = selection.repeat(self.copies, 1, 1, 1) if self.copies > 1 else selection
        if self.plan.layers[layer].lends:
            entry.anchor = Anchor(Stored(selection, entry.form))
        return selection

    def prefetch(self, layer: int) -> None:
        """Start to fetch from the host what a layer will read."""
        if not self.plan.storage.resident <= layer < self.plan.storage.layers:
            return
        plan = self.plan.layers[layer]
        needed = [x for band in plan.stale for x in self.cache[layer].far[band]]
        if plan.action == Action.REUSE:
            needed += filter(None, self._anchor(layer) or ())
        for stored in needed:
            stored.prefetch()

    def attend(
        self,
        layer: int,
        inputs: Triple,
        placement: Placement,
        selector: Selector,
        selection: Tensor | None,
        dense: Dense,
    ) -> Tensor:
        """For a layer that `uses_cache`. An anchor is given its `selection`."""
        plan, storage = self.plan.layers[layer], self.plan.storage
        entry, anchors = self._entry(layer), plan.action == Action.ANCHOR
        anchor = self._anchor(layer) if plan.action == Action.REUSE else None
        if anchor is not None:
            selection = anchor.selection.get()

        exact = None
        if placement.divided and layer < storage.layers:
            from foveate.runtime.far_groups import Keys, attend_groups

            due = [band for band in storage.bands if band not in plan.stale]
            keys, divided = Keys(selection, selector, self.tail), cast("PartPlacement", placement)
            out, exact, parts = attend_groups(divided, inputs, keys, anchors, entry, due)
            self.probes.far[layer] += parts[: self.probes.far.shape[1]]
        else:
            out = placement.forward(inputs, selection, selector, self.tail)[0]
            if anchors:
                exact = dense(*inputs, placement.key_mask(inputs[1]))

        if exact is not None and selection is not None:
            residual = out.neg_().add_(exact)
            rows, missed = placement.probed_rows(exact), placement.probed_rows(residual)
            self.probes.add(layer, placement.heads, rows, rows * 0, missed)
            if placement.text is not None:  # whose queries are exact, and may differ by branch
                residual = placement.layout.video(residual).clone()
            entry.anchor = Anchor(Stored(selection, entry.form), Stored(residual, entry.form))
            return exact
        if anchor and anchor.residual:
            anchor.residual.add_to(placement.layout.video(out))
        self.measure(layer, inputs, out, placement, selector)
        return out

    def measure(
        self, layer: int, inputs: Triple, out: Tensor, placement: Placement, selector: Selector
    ) -> None:
        """Measure the error of `out` or, where it is exact, that of a trial."""
        plan = self.plan.layers[layer]
        if plan.error is not None:
            exact = placement.probe(inputs, selector.backend).float()
            self.probes.add(layer, placement.heads, exact, placement.probed_rows(out) - exact)
        elif plan.trial:
            self._try(layer, inputs, placement, selector)

    def _try(self, layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        view = placement.view(inputs, selector)
        groups, rows = sampled_groups(view.layout, self.turn, TRIAL_GROUPS)
        if layer not in self.trials or not self.plan.layers[layer].lends:
            batch = len(view.q) // self.copies
            asked = view.q[:batch], view.k[:batch], view.layout, groups, (TRIAL_KEEP,)
            self.trials[layer] = view.selector.try_shares(*asked).repeat(self.copies, 1, 1, 1, 1)
        exact, error = try_selections(view, rows, self.trials[layer], self.tail)
        self.probes.add(layer, view.heads, exact, error)

        apart = max(1, len(self.plan.layers) // SURVEYED_LAYERS)
        if self.plan.surveys and layer % apart == apart // 2:
            for number, stretch in enumerate(STRETCHES):
                ordered = view._replace(layout=placement.raster_layout(stretch))
                norm, square = probe(ordered, (TRIAL_KEEP,), self.tail, self.turn).sum(1)
                self.probes.orders[number] += (square / norm).to(self.probes.orders.device)

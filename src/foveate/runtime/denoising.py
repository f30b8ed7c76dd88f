"""A layer's attention in a denoising step: what it takes from the cache, stores and measures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from foveate.cache.entries import Anchor, Entry, Form, Stored
from foveate.devices import resident
from foveate.ops import content, repair
from foveate.ops.backends import AttentionBackend
from foveate.ops.dense import attention_of_few
from foveate.ops.order import STRETCHES, spread
from foveate.ops.placement import PROBED_QUERIES, Placement, View
from foveate.ops.probe import probe, sampled_groups, try_selections
from foveate.ops.rounding import rounded
from foveate.ops.selector import Selector
from foveate.ops.sparse import attend_in_int8
from foveate.ops.state import Triple
from foveate.policy.attention import TRIAL_KEEP
from foveate.policy.plans import Action, Array, LayerPlan, StepPlan
from foveate.runtime.probes import Probes

if TYPE_CHECKING:
    from foveate.distributed.placements import PartPlacement

TRIAL_GROUPS, SURVEYED_LAYERS = 4, 4
_TURNS = 8  # samples of rows that the repairs take in turn

Cache = dict[int, Entry]
"""One guidance branch's, by layer."""

Trials = dict[int, tuple[Tensor, Tensor | None]]
"""By layer, the selection that a step's first branch tried, and the order of its keys."""


@resident
def _exact_rows(tokens: int, turn: int) -> Tensor:
    """Rows from all over a video: a third that are probed, and then those for the repair's fit."""
    rows = spread(3 * PROBED_QUERIES, tokens, torch.device("cpu"), turn)
    return torch.cat([rows[first::3] for first in range(3)])


@dataclass(eq=False)
class Denoising:
    """One guidance branch's pass in a step that follows `plan`.

    Attributes:
        first: the first branch's cache, from which it may borrow.
        turn: picks the groups of queries that are tried.
        copies: how many branches are in the batch.
        int8: trials also try eight bits.
        int8_transfers: each layer tries what eight bits between nodes would do.
        settle: plans a layer from its trial, as `attention.settled` does.
        order: that of the present layer's keys, if they are `arranged`.
    """

    plan: StepPlan
    tail: bool
    cache: Cache
    first: Cache
    trials: Trials
    probes: Probes
    turn: int
    copies: int
    int8: bool
    int8_transfers: bool
    settle: Callable[[int, Array], LayerPlan]
    order: Tensor | None = None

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

    def arranged(
        self, layer: int, inputs: Triple, placement: Placement, backend: AttentionBackend
    ) -> Triple:
        """`inputs` for sparse attention: with the keys in their order by content, if it has one."""
        plan, (q, k, v), self.order = self.plan.layers[layer], inputs, None
        if not self.plan.by_content or (plan.action == Action.DENSE and not plan.trial):
            return inputs
        if plan.action == Action.REUSE and (anchor := self._anchor(layer)) and anchor.order:
            self.order = anchor.order.get()
        elif plan.lends and layer in self.trials:
            self.order = self.trials[layer][1]
        if self.order is None:
            batch = len(q) // self.copies
            order = content.content_order(q[:batch], k[:batch], placement.layout, backend)
            self.order = order.repeat(self.copies, 1, 1) if self.copies > 1 else order
        return q, *backend.arrange(k, v, self.order, placement.layout)

    def _store_anchor(self, layer: int, selection: Tensor, residual: Tensor | None) -> None:
        entry = self._entry(layer)
        order, missed = (
            None if x is None else Stored(x, entry.form) for x in (self.order, residual)
        )
        entry.anchor = Anchor(Stored(selection, entry.form), order, missed)

    def select(
        self, layer: int, inputs: Triple, placement: Placement, selector: Selector, keep: Tensor
    ) -> Tensor:
        """One selection for all branches, as far as they are in this batch or it can be lent."""
        entry, batch = self._entry(layer), len(inputs[0]) // self.copies
        entry.anchor, keep = None, keep.view(-1, keep.shape[-1])[:batch]
        selection = placement.select(inputs[0][:batch], inputs[1][:batch], selector, keep)
        selection = selection.repeat(self.copies, 1, 1, 1) if self.copies > 1 else selection
        if self.plan.layers[layer].lends:
            self._store_anchor(layer, selection, None)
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
        dense: Callable[[], Tensor],
    ) -> Tensor:
        """For a layer that `uses_cache` or eight bits. It is given any new `selection`."""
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
        elif plan.int8 and selection is not None:
            chosen = selector.for_kernels(selection, placement.layout)
            out = attend_in_int8(*inputs, chosen, placement.layout, self.tail, selector.backend)
        else:
            out = placement.forward(inputs, selection, selector, self.tail)[0]
            exact = dense() if anchors else None

        if exact is not None and selection is not None:
            residual = out.neg_().add_(exact)
            rows, missed = placement.probed_rows(exact), placement.probed_rows(residual)
            self.probes.add(layer, placement.heads, rows, rows * 0, missed)
            if placement.text is not None:  # whose queries are exact, and may differ by branch
                residual = placement.layout.video(residual).clone()
            self._store_anchor(layer, selection, residual)
            return exact
        if anchor and anchor.residual:
            anchor.residual.add_to(placement.layout.video(out))
        self.measure(layer, inputs, out, placement, selector)
        return out

    def measure(
        self, layer: int, inputs: Triple, out: Tensor, placement: Placement, selector: Selector
    ) -> None:
        """Measure the error of `out`, after any repair, or where it is exact that of a trial."""
        plan = self.plan.layers[layer]
        if self.int8_transfers:
            self._try_rounding(layer, inputs, placement, selector.backend)
        if plan.error is not None and self.plan.repairs:
            self._repair(layer, inputs, out, placement, selector.backend)
        elif plan.error is not None:
            exact = placement.probe(inputs, selector.backend).float()
            self.probes.add(layer, placement.heads, exact, placement.probed_rows(out) - exact)
        elif plan.trial:
            self._try(layer, inputs, placement, selector)

    def _try_rounding(
        self, layer: int, inputs: Triple, placement: Placement, backend: AttentionBackend
    ) -> None:
        (q, k, v), exact = map(rounded, inputs), placement.probe(inputs, backend).float()
        error = rounded(placement.probe((q, k, v), backend)) - exact
        self.probes.rounding[layer] = torch.stack([exact, error]).flatten(1).square().sum(1)

    def _repair(
        self,
        layer: int,
        inputs: Triple,
        out: Tensor,
        placement: Placement,
        backend: AttentionBackend,
    ) -> None:
        """The error is measured on other queries than those of the fit."""
        (q, k, v), video = inputs, placement.layout.video(out)
        rows = _exact_rows(q.device, video.shape[1], self.turn % _TURNS)
        queries = placement.layout.video(q).index_select(1, rows)
        exact, cut = attention_of_few(queries, k, v, placement.key_mask(k)), len(rows) // 3
        backend.repair(video, *repair.fit(video.index_select(1, rows[cut:]), exact[:, cut:]))
        probed = exact[:, :cut].float()
        self.probes.add(layer, placement.heads, probed, video.index_select(1, rows[:cut]) - probed)

    def settled(self, layer: int, view: View) -> LayerPlan:
        """The plan of a layer whose trial comes first. It waits for the GPU."""
        squares = self._tried(layer, view, 2 * TRIAL_GROUPS).square().sum((1, 2, 4))
        return self.settle(layer, squares.double().cpu().numpy())

    def _tried(self, layer: int, view: View, count: int) -> Tensor:
        """`try_selections` on `count` groups."""
        groups, rows = sampled_groups(view.layout, self.turn, count)
        if layer not in self.trials or not self.plan.layers[layer].lends:
            batch = len(view.q) // self.copies
            asked = view.q[:batch], view.k[:batch], view.layout, groups, (TRIAL_KEEP,)
            selection = view.selector.try_shares(*asked).repeat(self.copies, 1, 1, 1, 1)
            self.trials[layer] = selection, self.order
        tried = try_selections(view, rows, self.trials[layer][0], self.tail, self.int8)
        if self.int8:
            self.probes.rounding[layer] = tried[::2].flatten(1).square().sum(1)
        return tried

    def _try(self, layer: int, inputs: Triple, placement: Placement, selector: Selector) -> None:
        view = placement.view(inputs, selector)
        exact, error, *_ = self._tried(layer, view, TRIAL_GROUPS)
        self.probes.add(layer, view.heads, exact, error)

        apart = max(1, len(self.plan.layers) // SURVEYED_LAYERS)
        if self.plan.surveys and layer % apart == apart // 2:
            for number, stretch in enumerate(STRETCHES):
                layout = placement.raster_layout(stretch)
                keys = layout.keys if self.order is None else view.layout.keys
                ordered = view._replace(layout=layout._replace(keys=keys))
                norm, square = probe(ordered, (TRIAL_KEEP,), self.tail, self.turn).sum(1)
                self.probes.orders[number] += (square / norm).to(self.probes.orders.device)

"""How a layer measures its error in a denoising step, by exact attention of a few queries."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.devices import resident
from foveate.ops.order import STRETCHES, spread
from foveate.ops.placement import PROBED_QUERIES, View
from foveate.ops.probe import probe, rows_of, sampled_groups, try_selections
from foveate.ops.rounding import rounded
from foveate.ops.state import Triple
from foveate.policy.layer_history import PROBE_KEEP
from foveate.policy.plans import Action, LayerPlan, StepPlan
from foveate.policy.shapes import Array
from foveate.runtime.context import LayerCall
from foveate.runtime.probes import Probes

PROBED_GROUPS = 4
"""Groups of queries on which a dense layer tries sparse attention."""

_ORDER_LAYERS = 4  # that try every token order
_REPAIR_SAMPLES = 8  # samples of rows that the repairs take in turn
_REPAIR_PARTS = 4  # of `PROBED_QUERIES` in each sample: one is probed, and the others are fitted


class TokenOrders(NamedTuple):
    """What a selection refers to, where sparse attention takes its keys by content.

    Attributes:
        keys: as `content_order` gives it.
        stretches: as `choose_stretches` gives them, or None if all heads have the plan's order.
    """

    keys: Tensor
    stretches: Tensor | None


class ProbeSelection(NamedTuple):
    """The groups that a leading CFG branch probed, their keys, and the orders of both."""

    groups: Tensor
    selection: Tensor
    orders: TokenOrders | None


class Trial(NamedTuple):
    """Sparse attention on a few queries. `rows` are as `try_selections` gives them."""

    view: View
    rows: Tensor


@resident
def _repair_rows(tokens: int, turn: int) -> Tensor:
    """Rows from all over a video: those that are probed, and then those for the repair's fit."""
    rows = spread(_REPAIR_PARTS * PROBED_QUERIES, tokens, torch.device("cpu"), turn)
    return torch.cat([rows[first::_REPAIR_PARTS] for first in range(_REPAIR_PARTS)])


@dataclass(frozen=True, eq=False)
class Meter:
    """Adds the measurements of one pass to its `probes`.

    Attributes:
        step: picks the queries, so that each step measures other ones.
        selections: by layer, those of this step's probes that the CFG branches share.
        tries_int8: probes also try q and k in INT8.
        tries_int8_transfers: each layer tries what INT8 between nodes would do.
    """

    plan: StepPlan
    tail: bool
    probes: Probes
    step: int
    batched_branches: int
    selections: dict[int, ProbeSelection]
    tries_int8: bool
    tries_int8_transfers: bool

    def of_first_branch(self, inputs: Triple) -> Triple:
        q, k, v = (x[: len(x) // self.batched_branches] for x in inputs)
        return q, k, v

    def for_all_branches(self, x: Tensor) -> Tensor:
        """`x` of the batch's first CFG branch, repeated for the others."""
        count = self.batched_branches
        return x.repeat(count, *[1] * (x.ndim - 1)) if count > 1 else x

    def shared_orders(self, layer: int, plan: LayerPlan) -> TokenOrders | None:
        shared = self.selections.get(layer) if plan.shares_selection else None
        return None if shared is None else shared.orders

    def measure(
        self,
        call: LayerCall,
        plan: LayerPlan,
        orders: TokenOrders | None,
        out: Tensor,
        trial: Trial | None,
    ) -> None:
        """Measure the error of `out`, after any repair.

        Where it is exact, run any probe, unless the layer has already made that `trial`.
        """
        placement = call.placement
        if self.tries_int8_transfers:
            self._try_int8_transfers(call)
        if plan.error is not None and self.plan.repairs:
            self._repair(call, out)
        elif plan.error is not None:
            exact = placement.probe(call.inputs, call.selector.backend).float()
            self.probes.add(call.layer, placement.heads, exact, placement.probed_rows(out) - exact)
        elif plan.probes_sparse:
            view, (exact, error, *_) = trial or self.try_sparse(call, plan, orders)
            self.probes.add(call.layer, view.heads, exact, error)
            # Trying the orders takes four more probes, which a hopeless layer would not repay.
            if self.plan.tries_token_orders and (trial is None or plan.later_saving > 0):
                self._try_token_orders(call, view)

    def add_anchor(self, call: LayerCall, exact: Tensor, residual: Tensor) -> None:
        rows, missed = map(call.placement.probed_rows, (exact, residual))
        self.probes.add(call.layer, call.placement.heads, rows, rows * 0, missed)

    def add_far_groups(self, layer: int, parts: Tensor) -> None:
        self.probes.far[layer] += parts[: self.probes.far.shape[1]]

    def try_sparse(self, call: LayerCall, plan: LayerPlan, orders: TokenOrders | None) -> Trial:
        layer, view = call.layer, call.placement.view(call.inputs, call.selector)
        if layer not in self.selections or not plan.shares_selection:
            # A plan that rests on this probe alone needs more queries.
            count = PROBED_GROUPS * (2 if plan.action == Action.PROBE_THEN_DECIDE else 1)
            groups, _ = sampled_groups(view.layout, self.step, count)
            asked = self.of_first_branch(view[:3]), view.layout, groups, (PROBE_KEEP,)
            selection = self.for_all_branches(view.selector.try_shares(*asked))
            self.selections[layer] = ProbeSelection(groups, selection, orders)
        groups, selection, _ = self.selections[layer]
        rows = rows_of(view.layout, groups)  # these depend on the length of this branch's text
        tried = try_selections(view, rows, selection, self.tail, self.tries_int8)
        if self.tries_int8:
            self.probes.int8[layer] = tried[::2].flatten(1).square().sum(1)
        return Trial(view, tried)

    def squares(self, layer: int, trial: Trial) -> Array:
        """As `attention.decide_layer` takes them. This waits for the GPU."""
        return self.probes.squares_of(layer, trial.rows)

    def _try_token_orders(self, call: LayerCall, view: View) -> None:
        apart = max(1, len(self.plan.layers) // _ORDER_LAYERS)
        if call.layer % apart != apart // 2:
            return
        errors = self.probes.token_orders
        for number, stretch in enumerate(STRETCHES):
            layout = call.placement.raster_layout(stretch)
            found = probe(view._replace(layout=layout), (PROBE_KEEP,), self.tail, self.step)
            norm, square = found.sum(1)
            errors[number] += (square / norm).to(errors.device)

    def _try_int8_transfers(self, call: LayerCall) -> None:
        (q, k, v), backend = map(rounded, call.inputs), call.selector.backend
        exact = call.placement.probe(call.inputs, backend).float()
        error = rounded(call.placement.probe((q, k, v), backend)) - exact
        self.probes.int8[call.layer] = torch.stack([exact, error]).flatten(1).square().sum(1)

    def _repair(self, call: LayerCall, out: Tensor) -> None:
        """The error is measured on other queries than those of the fit."""
        (q, k, v), placement = call.inputs, call.placement
        video, video_q = map(placement.layout.video, (out, q))
        rows = _repair_rows(q.device, video.shape[1], self.step % _REPAIR_SAMPLES)
        queries = video_q.index_select(1, rows)
        backend, cut = call.selector.backend, len(rows) // _REPAIR_PARTS
        exact = backend.attend_few((queries, k, v), placement.layout, placement.is_padded)
        missed = exact[:, cut:] - video.index_select(1, rows[cut:])
        backend.repair(video, video_q, *backend.fit_repair(queries[:, cut:], missed))
        probed = exact[:, :cut].float()
        error = video.index_select(1, rows[:cut]) - probed
        self.probes.add(call.layer, placement.heads, probed, error)

"""One block's attention at one denoising step: an anchor, fresh near keys, or an extrapolation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.ops.dense import dense_attention
from foveate.ops.order import key_mask, spread
from foveate.ops.reference import wide
from foveate.parallel.sites import HeadSite, PartSite
from foveate.reuse.cache import Entry, Held, Output, Residual
from foveate.reuse.groups import Attended, Keys, attend_groups
from foveate.reuse.planner import Action, Decision, Options
from foveate.reuse.storage import PROBES
from foveate.sparsity.site import Triple
from foveate.sparsity.visit import Visit

SQUARES = 7
"""In a row of measurements, before the far groups' weights. `course` reads them."""


@functools.lru_cache(maxsize=16)
def _probes(tokens: int, device: torch.device) -> Tensor:
    return spread(PROBES, tokens, device)


def _lever(older: Tensor, last: Tensor, wanted: Tensor) -> Tensor:
    """For each sample and head, how many times the last change goes into the next, at best."""
    change = last - older
    sums = torch.stack([wanted - last, change]).mul_(change).sum((-3, -1), keepdim=True)
    return (sums[0] / sums[1].clamp(min=1e-30)).clamp(-1, 8)


@dataclass(eq=False, kw_only=True)
class Reusing(Visit):
    """A visit that follows a `decision`, and adds what it measures to `squares`.

    Attributes:
        entry: None if the budget has no room for this block, which then runs dense.
        ahead: starts to fetch the next block's cache.
        padded: some text is masked.
    """

    decision: Decision
    options: Options
    entry: Entry | None = None
    squares: Tensor | None = None
    ahead: Callable[[], None] | None = None
    padded: bool = True

    @property
    def opaque(self) -> bool:
        return self.entry is not None or self.site.divided

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Triple:
        if self.entry is None:
            return super().forward(q, k, v)
        if self.ahead is not None:
            self.ahead()
        with torch.autocast(q.device.type, enabled=False):
            out = self._attend(self.entry, (q, k, v)).to(q.dtype).contiguous()
        unused = wide(q.new_empty(0))
        return out, unused.new_empty(q.shape[:3]), unused.new_empty(q.shape[:3])

    def _mask(self, k: Tensor) -> Tensor | None:
        layout = self.site.layout(k.device)
        return key_mask(layout.text_mask, layout.text_start, k.shape[1]) if self.padded else None

    def _attend(self, entry: Entry, inputs: Triple) -> Tensor:
        (q, k, v), site, action = inputs, self.site, self.decision.action
        layout = site.layout(q.device)
        rows = _probes(layout.video(q).shape[1], q.device)
        mask = self._mask(k)
        if site.divided:
            k, v, mask = layout.video(k), layout.video(v), None
        exact = wide(dense_attention(q[:, rows], k, v, mask))
        bent, missed, far = exact, torch.zeros_like(exact), None
        if len(entry.outputs) == 2:
            older, last = (torch.stack(each[1:]) for each in entry.outputs)
            levers = _lever(older, last, exact)
            bent, guessed = last.lerp(older, -levers)

        if action == Action.SKIP:
            older, last = (each.whole.get() for each in entry.outputs)
            out, used = last.lerp(older, -levers[1].to(last.dtype)), guessed
        elif action == Action.FRESH:
            residual = entry.residual
            selection = residual and residual.selection.get()
            out, _, used, far = self._compute(entry, inputs, selection, False, rows)
            if residual:
                out, used = out.add_(residual.whole.get()), used + entry.form.rounded(residual.rows)
        else:
            selection = self._selection(*inputs)
            out, whole, local, far = self._compute(entry, inputs, selection, True, rows)
            used, entry.residual = exact, None
            if whole is not None and selection is not None:
                missed, rest = exact - local, (whole - out).to(q.dtype)
                entry.residual = Residual(
                    Held(selection, entry.form), Held(rest, entry.form), missed
                )
                out = whole

        out, latest = out.to(q.dtype), exact if entry.latest is None else entry.latest
        if action != Action.SKIP and self.options.outputs:
            del entry.outputs[:-1]
            entry.outputs.append(Output(Held(out, entry.form), exact, entry.form.rounded(used)))
        entry.latest = exact
        self._measure([exact, exact - latest, exact - used, exact - bent, missed], far)
        return out

    def _compute(
        self, entry: Entry, inputs: Triple, selection: Tensor | None, anchor: bool, rows: Tensor
    ) -> Attended:
        site, both = self.site, anchor and selection is not None
        if isinstance(site, PartSite):
            due = [band for band in self.options.bands if band[0] in self.decision.due]
            keys = Keys(selection, self.selector, self.tail)
            return attend_groups(site, inputs, keys, both, entry, due, rows)
        dense = None
        if anchor or selection is None:
            dense = dense_attention(*inputs, self._mask(inputs[1]))
        out = (
            dense
            if selection is None
            else site.forward(inputs, selection, self.selector, self.tail)[0]
        )
        assert out is not None
        return Attended(out, dense if both else None, wide(out[:, rows]))

    def _measure(self, local: list[Tensor], far: Tensor | None) -> None:
        site = self.site
        if self.squares is None or (
            isinstance(site, HeadSite) and not (site.size and site.heads.own)
        ):
            return
        self.squares[: len(local)] += torch.stack(local).square_().flatten(1).sum(1)
        if far is not None:
            self.squares[len(local) :] += far

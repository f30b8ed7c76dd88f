"""A block's attention on one rank: some of the heads, for all of the video or for a part of it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.kernels import GROUP
from foveate.ops.order import Layout, layout_of
from foveate.ops.reference import wide
from foveate.ops.state import State, merge
from foveate.parallel import ring
from foveate.parallel.choosing import select_across, words_of
from foveate.parallel.exchange import Exchange, OwnHeads
from foveate.parallel.fetch import Fetch
from foveate.parallel.parts import Parts, in_order, sorted_layout
from foveate.parallel.sources import Source, Total
from foveate.parallel.wire import Wire
from foveate.sparsity.selector import Selector
from foveate.sparsity.site import Sight, Site, Triple, narrowed


class HeadSite(Site):
    """Its tokens are sorted in the token order. `wire` joins the ranks with the same heads."""

    heads: OwnHeads

    def __init__(self, wire: Wire, parts: Parts, heads: OwnHeads, text_mask: Tensor | None) -> None:
        self.wire, self.parts, self.heads, self.text_mask = wire, parts, heads, text_mask
        self.text = 0 if text_mask is None else text_mask.shape[1]
        self.size = parts.sizes[wire.rank]
        super().__init__(functools.partial(sorted_layout, max(1, self.size), text_mask))

    def sight(self, q: Tensor, k: Tensor, v: Tensor, selector: Selector) -> Sight:
        """The parts deal their heads out once more, so that each sees all tokens of a few."""
        own, count, parts = self.heads.own, self.wire.count, self.parts
        if count > 1:
            dealt = tuple(tuple(range(part, len(own), count)) for part in range(count))
            exchange = Exchange(self.wire, tuple(parts.sizes), dealt, self.text)
            q, k, v = exchange.to_heads(torch.cat([q, k, v]), False).chunk(3)
        heads = self.heads.only(own[self.wire.rank :: count])
        places = parts.places(q.device)
        rows = torch.cat([places, torch.arange(len(places), q.shape[1], device=q.device)])
        mask = None if self.text_mask is None else self.text_mask.to(q.device)
        layout = layout_of(parts.grid, q.device, mask, stretch=parts.stretch)
        return Sight(q[:, rows], k[:, rows], v[:, rows], layout, narrowed(selector, heads), heads)

    def spread_rows(self, x: Tensor, count: int, turn: int) -> Tensor:
        return self.parts.spread_sample(count, turn, self.wire.rank, x.device).collect(self.wire, x)


@dataclass
class Fetches:
    """How many remote keys were fetched, of how many."""

    fetched: int = 0
    remote: int = 0


class PartSite(HeadSite):
    """Its queries stay, and the other parts' keys come by: the selected ones, or else all.

    Every part holds the text. Text queries attend each part's keys where those are, and their
    states are merged.
    """

    divided = True

    def __init__(
        self,
        wire: Wire,
        parts: Parts,
        heads: OwnHeads,
        text_mask: Tensor | None,
        ring_size: int,
        cap: float,
        fetches: Fetches,
    ) -> None:
        super().__init__(wire, parts, heads, text_mask)
        self.ring, self.cap, self.fetches = (
            ring.Ring(wire.rank, wire.count, ring_size),
            cap,
            fetches,
        )
        self.rows = max(1, self.size)

    def select(self, q: Tensor, k: Tensor, selector: Selector, keep: Tensor) -> Tensor:
        own = self.heads.narrow(keep.to(q.device), -1)[..., None]
        selector = narrowed(selector, self.heads)
        return select_across(self.wire, self.parts, q, k, selector, own, self.cap)

    def own_keys(self, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([k[:, : self.size], v[:, : self.size]], -1)

    def by_part(self, selection: Tensor | None) -> Sequence[Tensor | None]:
        if selection is None:
            return [None] * self.wire.count
        return selection.split(words_of(self.parts), 3)

    def video_source(
        self, part: int, kv: Tensor, chosen: Tensor | None, selector: Selector, tail: bool
    ) -> Source | None:
        """None if either side has no tokens."""
        if not (self.size and kv.shape[1]):
            return None
        text = self.text if part == self.wire.rank else 0
        layout = Layout(in_order(self.size, kv.device, text), in_order(kv.shape[1], kv.device))
        if chosen is not None and text:
            chosen = selector.for_kernels(chosen, layout)
        elif chosen is not None:
            chosen = selector.repeated(chosen, len(layout.queries) // GROUP)
        tail = tail and chosen is not None
        k, v = kv.chunk(2, -1)
        return Source(self.size + text, k, v, layout, chosen, tail, selector.backend)

    def text_source(self, k: Tensor, v: Tensor, backend: str) -> Source | None:
        """Text queries count the text's keys in the first part alone."""
        if self.text_mask is None or not self.size:
            return None
        text = self.text if self.wire.rank == 0 else 0
        queries, mask = in_order(self.size, k.device, text), self.text_mask.to(k.device)
        layout = Layout(queries, queries.new_full((GROUP,), -1), mask)
        none = queries.new_zeros(k.shape[0], k.shape[2], len(queries) // GROUP, GROUP // 32)
        keys = k[:, self.rows :], v[:, self.rows :]
        return Source(self.size + text, *keys, layout, none, False, backend)

    def joined(self, video: State, text: State) -> State:
        """All rows, with the text's state merged over the parts."""
        if not self.text:
            return video
        packed = self.wire.gather(torch.cat([text.out, text.lse[..., None]], -1))
        text = merge(*(State(each[..., :-1], each[..., -1]) for each in packed))
        return State(*(torch.cat(pair, 1) for pair in zip(video, text, strict=True)))

    def _fetch(self, selection: Tensor) -> Fetch:
        fetch = Fetch(self.wire, self.parts.sizes, selection.split(words_of(self.parts), 3))
        if self.size and self.heads.own:
            lanes, remote = selection[:, :, 0, 0].numel(), sum(self.parts.sizes) - self.size
            self.fetches.fetched += fetch.fetched
            self.fetches.remote += lanes * remote
        return fetch

    def forward(
        self, inputs: Triple, selection: Tensor | None, selector: Selector, tail: bool
    ) -> Triple:
        (q, k, v), chosen = inputs, self.by_part(selection)
        total, kv = Total(q, self.rows), self.own_keys(k, v)
        keys: Iterator[tuple[int, Tensor]]
        if selection is None:
            stops = ring.circulate(self.wire, self.ring, self.parts.sizes, kv, self.ring.offsets)
            keys = ((stop.source, stop.kv) for stop in stops)
        else:
            keys = self._fetch(selection).keys(kv)
        for part, held in keys:
            if source := self.video_source(part, held, chosen[part], selector, tail):
                total.add(*source.forward(q))
        if source := self.text_source(k, v, selector.backend):
            total.add(*source.forward(q))
        out, lse = self.joined(total.of(text=False), total.of(text=True))
        return out.to(q.dtype).contiguous(), lse.contiguous(), total.peak

    def backward(
        self,
        d_out: Tensor,
        outputs: Triple,
        inputs: Triple,
        selection: Tensor | None,
        selector: Selector,
        tail: bool,
    ) -> Triple:
        (q, k, v), chosen = inputs, self.by_part(selection)
        if self.text:
            on_text = torch.stack(self.wire.gather(d_out[:, self.rows :])).sum(0)
            d_out = torch.cat([d_out[:, : self.rows], on_text], 1)
        dq, d_kv = wide(q.new_zeros(q.shape)), k.new_zeros(*k.shape[:3], 2 * k.shape[3])

        def through(source: Source) -> Tensor:
            d_queries, *d_keys = source.backward(d_out, outputs, q)
            dq[:, : source.rows] += d_queries
            return torch.cat(d_keys, -1)

        def gradient(part: int, held: Tensor) -> Tensor:
            source = self.video_source(part, held, chosen[part], selector, tail)
            return through(source) if source else held.new_zeros(held.shape)

        send: Callable[[Tensor, Callable[[int, Tensor], Tensor]], Tensor]
        if selection is None:
            send = functools.partial(ring.return_gradients, self.wire, self.ring, self.parts.sizes)
        else:
            send = self._fetch(selection).return_gradients
        d_kv[:, : self.size] = send(self.own_keys(k, v), gradient)
        if source := self.text_source(k, v, selector.backend):
            d_kv[:, self.rows :] = through(source)
        dk, dv = (x.clone(memory_format=torch.contiguous_format) for x in d_kv.chunk(2, -1))
        return dq.to(q.dtype), dk, dv

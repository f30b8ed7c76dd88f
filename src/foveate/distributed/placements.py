"""A layer's attention on one rank: some of the heads, for all of the video or for a part of it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foveate.distributed import ring
from foveate.distributed.exchange import Exchange, OwnHeads
from foveate.distributed.fetch import Counts, Fetch
from foveate.distributed.parts import Parts, in_order, sorted_layout
from foveate.distributed.selection import select_across, words_of
from foveate.distributed.transport import Transport
from foveate.kernels import GROUP
from foveate.ops.backends import AttentionBackend
from foveate.ops.order import Layout
from foveate.ops.placement import PROBED_QUERIES, Placement, Text, View, narrowed
from foveate.ops.reference import wide
from foveate.ops.selector import Selector
from foveate.ops.sources import Source, Total
from foveate.ops.state import State, Triple, merge
from foveate.policy.splits import Ring


class HeadPlacement(Placement):
    """A rank with all tokens of some heads, which are sorted in the token order.

    `transport` joins the ranks that have the same heads.
    """

    heads: OwnHeads

    def __init__(
        self,
        transport: Transport,
        parts: Parts,
        heads: OwnHeads,
        text: Text | None,
        device: torch.device,
    ) -> None:
        super().__init__(parts.grid, parts.stretch, text, device)
        self.transport, self.parts, self.heads = transport, parts, heads
        self.text_mask = None if text is None else text.mask
        self.text_rows = 0 if text is None else text.mask.shape[1]
        self.size = parts.sizes[transport.rank]

    @property
    def layout(self) -> Layout:
        return sorted_layout(max(1, self.size), self.text_mask, self.device)

    def view(self, inputs: Triple, selector: Selector) -> View:
        """Exchange heads once more among the parts, so that each has all tokens of a few heads."""
        (q, k, v), own, count = inputs, self.heads.own, self.transport.count
        if count > 1:
            dealt = tuple(tuple(range(part, len(own), count)) for part in range(count))
            exchange = Exchange(self.transport, tuple(self.parts.sizes), dealt, self.text_rows)
            q, k, v = exchange.to_heads(torch.cat([q, k, v]), False).chunk(3)
        heads = self.heads.only(own[self.transport.rank :: count])
        places = self.parts.places(q.device)
        rows = torch.cat([places, torch.arange(len(places), q.shape[1], device=q.device)])
        layout = self.raster_layout(self.stretch)
        return View(q[:, rows], k[:, rows], v[:, rows], layout, narrowed(selector, heads), heads)

    def probed_rows(self, x: Tensor) -> Tensor:
        return self.spread_rows(x, PROBED_QUERIES, 0)

    def spread_rows(self, x: Tensor, count: int, turn: int) -> Tensor:
        return self.parts.spread_sample(count, turn, self.transport.rank, x.device).collect(
            self.transport, x
        )


@dataclass
class Fetches:
    """How many remote keys were fetched, of how many. `counts` are a layer's latest."""

    counts: Counts | None = None
    fetched: int = 0
    remote: int = 0


class PartPlacement(HeadPlacement):
    """A rank with part of the sequence. It keeps its queries, and receives other ranks' keys.

    Those are the selected keys for sparse attention, and all keys for dense attention.

    Every part holds the text. Text queries attend each part's keys where those are, and their
    states are merged. Keys and values go by the `carrier`.
    """

    divided = True

    def __init__(
        self,
        transport: Transport,
        parts: Parts,
        heads: OwnHeads,
        text: Text | None,
        device: torch.device,
        carrier: Transport,
        ring_size: int,
        cap: float,
        fetches: Fetches,
    ) -> None:
        super().__init__(transport, parts, heads, text, device)
        self.ring = Ring(transport.rank, transport.count, ring_size)
        self.carrier, self.cap, self.fetches = carrier, cap, fetches
        self.rows = max(1, self.size)
        self._counted = False  # a recomputation and the backward pass fetch the same keys again

    def select(self, inputs: Triple, selector: Selector, keep: Tensor) -> Tensor:
        own = self.heads.narrow(keep, -1)[..., None]
        selector = narrowed(selector, self.heads)
        return select_across(self.transport, self.parts, *inputs[:2], selector, own, self.cap)

    def probe(self, inputs: Triple, backend: AttentionBackend) -> Tensor:
        """Exact attention of a few queries. Sending those takes far fewer bytes than keys would."""
        (q, k, v), first = inputs, self.transport.rank == 0
        q = self.probed_rows(q)
        total, queries = Total(q, q.shape[1]), in_order(q.shape[1], q.device)
        if self.size:
            mask = self.text_mask if first else None
            k, v = (x[:, : None if first else self.size] for x in (k, v))
            layout = Layout(queries, in_order(self.size, q.device), mask, self.size)
            source = Source(q.shape[1], k, v, layout, None, False, backend, mask is not None)
            total.add(*source.forward(q))
        return self._merged(total.of(text=False)).out

    def _merged(self, state: State) -> State:
        packed = self.transport.gather(torch.cat([state.out, state.lse[..., None]], -1))
        return merge(*(State(each[..., :-1], each[..., -1]) for each in packed))

    def own_keys(self, k: Tensor, v: Tensor) -> Tensor:
        return torch.cat([k[:, : self.size], v[:, : self.size]], -1)

    def by_part(self, selection: Tensor | None) -> Sequence[Tensor | None]:
        if selection is None:
            return [None] * self.transport.count
        return selection.split(words_of(self.parts), 3)

    def video_source(
        self, part: int, kv: Tensor, chosen: Tensor | None, selector: Selector, tail: bool
    ) -> Source | None:
        """The video's keys of one part, or None if there are no queries or no keys."""
        if not (self.size and kv.shape[1]):
            return None
        text = self.text_rows if part == self.transport.rank else 0
        layout = Layout(in_order(self.size, kv.device, text), in_order(kv.shape[1], kv.device))
        if chosen is not None and text:
            chosen = selector.for_kernels(chosen, layout)
        elif chosen is not None:
            chosen = selector.repeated(chosen, layout.groups)
        tail = tail and chosen is not None
        k, v = kv.chunk(2, -1)
        return Source(self.size + text, k, v, layout, chosen, tail, selector.backend)

    def text_source(self, k: Tensor, v: Tensor, backend: AttentionBackend) -> Source | None:
        """Text queries count the text's keys in the first part alone."""
        if self.text_mask is None or not self.size:
            return None
        text = self.text_rows if self.transport.rank == 0 else 0
        queries, mask = in_order(self.size, k.device, text), self.text_mask
        layout = Layout(queries, queries.new_full((GROUP,), -1), mask)
        none = queries.new_zeros(k.shape[0], k.shape[2], len(queries) // GROUP, GROUP // 32)
        keys = k[:, self.rows :], v[:, self.rows :]
        return Source(self.size + text, *keys, layout, none, False, backend)

    def joined(self, video: State, text: State) -> State:
        """All rows, with the text's state merged over the parts."""
        if not self.text_rows:
            return video
        pairs = zip(video, self._merged(text), strict=True)
        return State(*(torch.cat(pair, 1) for pair in pairs))

    def _fetch(self, selection: Tensor) -> Fetch:
        by_part = selection.split(words_of(self.parts), 3)
        return Fetch(self.carrier, self.parts.sizes, by_part, self.fetches.counts, self._counted)

    def _fetched_keys(self, selection: Tensor, kv: Tensor) -> Iterator[tuple[int, Tensor]]:
        fetch = self._fetch(selection)
        yield from fetch.keys(kv)
        self.fetches.counts = counts = fetch.counts
        self._counted = True
        if self.size and self.heads.own:
            lanes, remote = selection[:, :, 0, 0].numel(), sum(self.parts.sizes) - self.size
            self.fetches.fetched += sum(counts.taken) - counts.taken[self.transport.rank]
            self.fetches.remote += lanes * remote

    def forward(
        self, inputs: Triple, selection: Tensor | None, selector: Selector, tail: bool
    ) -> Triple:
        (q, k, v), chosen = inputs, self.by_part(selection)
        total, kv = Total(q, self.rows), self.own_keys(k, v)
        keys: Iterator[tuple[int, Tensor]]
        if selection is None:
            stops = ring.circulate(self.carrier, self.ring, self.parts.sizes, kv, self.ring.offsets)
            keys = ((stop.source, stop.kv) for stop in stops)
        else:
            keys = self._fetched_keys(selection, kv)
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
        if self.text_rows:
            on_text = torch.stack(self.transport.gather(d_out[:, self.rows :])).sum(0)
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
            send = functools.partial(
                ring.return_gradients, self.transport, self.ring, self.parts.sizes
            )
        else:
            send = self._fetch(selection).return_gradients
        d_kv[:, : self.size] = send(self.own_keys(k, v), gradient)
        if source := self.text_source(k, v, selector.backend):
            d_kv[:, self.rows :] = through(source)
        dk, dv = (x.clone(memory_format=torch.contiguous_format) for x in d_kv.chunk(2, -1))
        return dq.to(q.dtype), dk, dv

"""Attention over a video's parts, in which far groups of ranks may be taken from the cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate.ops.reference import wide
from foveate.ops.state import State
from foveate.parallel.ring import circulate
from foveate.parallel.sites import PartSite
from foveate.parallel.sources import Total
from foveate.reuse.cache import Entry, Group
from foveate.reuse.planner import Bands
from foveate.sparsity.selector import Selector
from foveate.sparsity.site import Triple


class Attended(NamedTuple):
    """What the planned way gave, and exact attention if that was asked for beside it.

    Attributes:
        local: the sampled queries' local state in the planned way.
        squares: on those queries: of the output, of how far the groups that were computed had
            been off, and of each far group's part of the output.
    """

    out: Tensor
    exact: Tensor | None
    local: Tensor
    squares: Tensor | None = None


class Keys(NamedTuple):
    """Which keys the planned way attends: with no `selection`, all of them."""

    selection: Tensor | None
    selector: Selector
    tail: bool


def attend_groups(
    site: PartSite, inputs: Triple, keys: Keys, exact: bool, entry: Entry, due: Bands, rows: Tensor
) -> Attended:
    """Compute the own group and the bands that are `due`, and merge the others from `entry`."""
    (q, k, v), chosen, ring = inputs, site.by_part(keys.selection), site.ring
    total, dense, far = (Total(q, site.rows) for _ in range(3))
    reused = [group for band, group in entry.groups.items() if band not in due]
    ends, before = {band[-1]: band for band in due}, dict(entry.groups)
    offsets, local = [0, *(offset for band in due for offset in band)], torch.zeros_like(q[:, rows])
    for stop in circulate(site.wire, ring, site.parts.sizes, site.own_keys(k, v), offsets):
        source = site.video_source(stop.source, stop.kv, chosen[stop.source], *keys[1:])
        if source is not None:
            state, _ = source.forward(q)
            (far if stop.offset else total).add(state)
            local = state.out[:, rows] if stop.source == ring.part else local
            if exact:
                dense.add(source._replace(selection=None, tail=False).forward(q)[0])
        if reused:  # one for each transfer that is under way
            total.add(reused.pop().get())
        if stop.offset in ends and stop.step == ring.size - 1:
            state, far = far.of(text=False), Total(q, site.rows)
            total.add(state)
            stored, sampled = (
                State(state.out.to(q.dtype), state.lse),
                State(*(x[:, rows] for x in state)),
            )
            entry.groups[ends[stop.offset]] = Group.of(stored, sampled, entry.form)
    for group in reused:
        total.add(group.get())
    if source := site.text_source(k, v, keys.selector.backend):
        state, _ = source.forward(q)
        total.add(state)
        dense.add(state)
    video = total.of(text=False)
    out = site.joined(video, total.of(text=True)).out
    whole = torch.cat([dense.of(text=False).out, out[:, site.rows :]], 1) if exact else None
    sampled = State(*(x[:, rows] for x in video))
    squares = _squares(sampled, entry.groups, before, len(ring.offsets) - 1)
    return Attended(out, whole, wide(local), squares)


def _squares(
    total: State,
    groups: dict[tuple[int, ...], Group],
    before: dict[tuple[int, ...], Group],
    far: int,
) -> Tensor:
    def weight(group: Group) -> Tensor:
        return (group.rows.lse - total.lse).exp().nan_to_num(0)[..., None]

    squares, off = total.out.new_zeros(2 + far), torch.zeros_like(total.out)
    for band, group in groups.items():
        squares[1 + band[0]] = (weight(group) * group.rows.out).square().sum()
        # The change in its weight counts too, though the prediction leaves that out.
        for sign, each in ((1, group), (-1, before.get(band, group))):
            off += sign * weight(each) * (each.rows.out - total.out)
    squares[:2] = torch.stack([total.out, off]).square().flatten(1).sum(1)
    return squares

"""Attention over a video's parts, in which far groups of ranks may be taken from the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.cache.entries import Entry, StoredState
from foveate.distributed.placements import PartPlacement
from foveate.distributed.ring import circulate
from foveate.ops.order import spread_once
from foveate.ops.placement import PROBED_QUERIES
from foveate.ops.selector import Selector
from foveate.ops.sources import Total
from foveate.ops.state import State, Triple
from foveate.policy.storage import Band

_ALIGNMENT = 0.5  # the share of the own group's change that far groups are taken to make too


class Keys(NamedTuple):
    """Which keys are attended: with no `selection`, all of them."""

    selection: Tensor | None
    selector: Selector
    tail: bool


class Attended(NamedTuple):
    """The output over `Keys`, and dense attention if that was asked for beside it.

    `parts` has the output's squared norm on a few queries, and then each far group's part of it.
    """

    out: Tensor
    dense: Tensor | None
    parts: Tensor


def _shifted(state: State, own: State, sign: int) -> State:
    """A far state is stored less a share of the own group's, and gets that of a later step back."""
    pairs = zip(state, own, strict=True)
    return State(*(x.add(y.nan_to_num(neginf=0), alpha=sign * _ALIGNMENT) for x, y in pairs))


def attend_groups(
    placement: PartPlacement,
    inputs: Triple,
    keys: Keys,
    also_dense: bool,
    entry: Entry,
    due: Sequence[Band],
) -> Attended:
    """Compute this rank's own group and the bands that are `due`. The others are in `entry`."""
    (q, k, v), chosen, ring = inputs, placement.by_part(keys.selection), placement.ring
    total, dense, near, far = (Total(q, placement.rows) for _ in range(4))
    rows, sampled = spread_once(q.device, PROBED_QUERIES, placement.rows), {}
    reused, ends = entry.reused(due), {band[-1]: band for band in due}
    offsets, own = [0, *(offset for band in due for offset in band)], placement.own_keys(k, v)
    for stop in circulate(placement.carrier, ring, placement.parts.sizes, own, offsets):
        if source := placement.video_source(stop.source, stop.kv, chosen[stop.source], *keys[1:]):
            (far if stop.offset else near).add(source.forward(q)[0])
            if also_dense:
                dense.add(source._replace(selection=None, tail=False).forward(q)[0])
        if reused and stop.offset:  # one for each transfer that is under way
            total.add(_shifted(reused.pop().get(), near.of(text=False), 1))
        if (band := ends.get(stop.offset)) and stop.step == ring.size - 1:
            (out, lse), far = far.of(text=False), Total(q, placement.rows)
            total.add(State(out, lse))
            stored = _shifted(State(out, lse), near.of(text=False), -1)
            entry.far[band] = StoredState.of(
                stored._replace(out=stored.out.to(q.dtype)), entry.form
            )
            sampled[band[0]] = State(out[:, rows], lse[:, rows])
    for each in reused:
        total.add(_shifted(each.get(), near.of(text=False), 1))
    total.include(near)
    if source := placement.text_source(k, v, keys.selector.backend):
        state, _ = source.forward(q)
        total.add(state)
        dense.add(state)

    video = total.of(text=False)
    out = placement.joined(video, total.of(text=True)).out
    parts = out.new_zeros(len(ring.offsets))
    parts[0] = video.out[:, rows].square().sum()
    for offset, state in sampled.items():
        weight = (state.lse - video.lse[:, rows]).exp().nan_to_num(0)
        parts[offset] = (weight[..., None] * state.out).square().sum()
    if not also_dense:
        return Attended(out.to(q.dtype), None, parts)
    whole = torch.cat([dense.of(text=False).out, out[:, placement.rows :]], 1)
    return Attended(out.to(q.dtype), whole.to(q.dtype), parts)

"""Attention over one set of keys at a time, and the sum of their states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate.ops.backends import AttentionBackend
from foveate.ops.bits import pack
from foveate.ops.dense import dense_gradients, dense_state, gives_states
from foveate.ops.order import Layout
from foveate.ops.reference import wide
from foveate.ops.sparse import attend_backward, attend_forward
from foveate.ops.state import State, Triple, merge


class Source(NamedTuple):
    """Keys for the first `rows` rows of q. With no `selection`, all of them are attended.

    `padded` says that the layout masks some text, which PyTorch's own kernel cannot be told.
    """

    rows: int
    k: Tensor
    v: Tensor
    layout: Layout
    selection: Tensor | None
    tail: bool
    backend: AttentionBackend
    padded: bool = False

    def _call(self, q: Tensor) -> tuple[Any, ...] | None:
        """The sparse operator's arguments, or None where PyTorch's own kernel will do."""
        selection = self.selection
        if selection is None:
            if not self.padded and gives_states(q, self.k, self.v):
                return None
            shape = q.shape[0], q.shape[2], self.layout.groups, -1
            selection = pack(self.layout.keys >= 0).expand(shape)
        return q, self.k, self.v, selection, *self.layout, self.tail, self.backend.name

    def forward(self, q: Tensor) -> tuple[State, Tensor | None]:
        """The state and, from the sparse kernels, the largest logits."""
        q = q[:, : self.rows]
        if (call := self._call(q)) is None:
            return dense_state(q, self.k, self.v), None
        out, lse, peak = attend_forward(*call)
        return State(out, lse), peak

    def backward(self, d_out: Tensor, outputs: Triple, q: Tensor) -> Triple:
        """`outputs` are those over all sources."""
        d_out, q, out, lse, peak = (x[:, : self.rows] for x in (d_out, q, *outputs))
        if (call := self._call(q)) is None:
            return dense_gradients(d_out, State(out, lse), q, self.k, self.v)
        return attend_backward(d_out, torch.zeros_like(lse), out, lse, peak, *call)


class Total:
    """A running merge in float32, for `video` rows and the text rows after them."""

    def __init__(self, q: Tensor, video: int) -> None:
        self.q, self.video = q, video
        self.states: dict[bool, State] = {}  # by whether they are the text's
        self.peak = wide(q.new_full(q.shape[:3], -torch.inf))

    def add(self, state: State, peak: Tensor | None = None) -> None:
        rows = state.lse.shape[1]
        for text, part in ((False, slice(self.video)), (True, slice(self.video, rows))):
            if part.stop > (part.start or 0):
                self._merge(text, State(*(x[:, part] for x in state)))
        if peak is not None:
            self.peak[:, :rows].clamp_(min=peak)

    def include(self, other: "Total") -> None:
        """Add the states of a total over other keys."""
        for text, state in other.states.items():
            self._merge(text, state)

    def _merge(self, text: bool, new: State) -> None:
        old = self.states.get(text)
        self.states[text] = merge(old, new) if old else State(wide(new.out), new.lse)

    def of(self, text: bool) -> State:
        if text in self.states:
            return self.states[text]
        q = self.q[:, self.video :] if text else self.q[:, : self.video]
        return State(torch.zeros_like(wide(q)), wide(q.new_full(q.shape[:3], -torch.inf)))

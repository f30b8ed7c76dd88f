"""Finds the forward pass that a backward pass belongs to."""

import weakref
from collections import deque

import torch

from foveate.runtime.passes import ForwardPass


class Passes:
    """The passes that a backward pass, or a recomputation in one, may come back to.

    Their graphs keep them alive. Checkpointing drops what a graph saved, so a few stay regardless.
    """

    def __init__(self) -> None:
        self._begun: deque[tuple[int, weakref.ref[ForwardPass]]] = deque(maxlen=4096)
        self._latest: deque[ForwardPass] = deque(maxlen=8)

    def add(self, running: ForwardPass) -> None:
        self._begun.append((torch.autograd._get_sequence_nr(), weakref.ref(running)))
        self._latest.append(running)

    def _alive(self, found: ForwardPass | None) -> ForwardPass:
        if found is None:
            raise RuntimeError(
                "Foveate no longer has the plan of this backward pass; keep the model's output, or "
                f"run it within {self._latest.maxlen} forward passes"
            )
        return found

    def numbered(self, number: int) -> ForwardPass:
        passes = (reference() for _, reference in reversed(self._begun))
        return self._alive(next((each for each in passes if each and each.number == number), None))

    def of_node(self, node: torch.autograd.graph.Node) -> ForwardPass:
        """The pass that made a node of the graph. Autograd numbers nodes as they are made."""
        made = node._sequence_nr()
        earlier = (reference() for start, reference in reversed(self._begun) if start <= made)
        return self._alive(next(earlier, None))

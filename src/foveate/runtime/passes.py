"""Finds the context of the forward pass that a layer, or its backward pass, belongs to."""

import weakref
from collections import deque
from contextvars import ContextVar
from typing import NamedTuple

import torch

from foveate.runtime.context import ForwardContext


class _Running(NamedTuple):
    """`task` is the backward pass, if any, in which the forward pass began."""

    passes: "Passes"
    context: ForwardContext
    task: int


_RUNNING: ContextVar[_Running | None] = ContextVar("foveate_pass", default=None)


class Passes:
    """One model's passes: the running one, and those that a backward pass may come back to.

    Their graphs keep those alive. Checkpointing drops what a graph saved, so a few stay regardless.
    `unplanned` is what to tell a user whose layer runs outside any pass.
    """

    def __init__(self, unplanned: str) -> None:
        self._unplanned = unplanned
        self._begun: deque[tuple[int, weakref.ref[ForwardContext]]] = deque(maxlen=4096)
        self._latest: deque[ForwardContext] = deque(maxlen=8)

    def enter(self, context: ForwardContext) -> None:
        """The model's layers follow `context` in this thread, until `leave`."""
        if torch.is_grad_enabled():
            self._begun.append((torch.autograd._get_sequence_nr(), weakref.ref(context)))
            self._latest.append(context)
        _RUNNING.set(_Running(self, context, torch._C._current_graph_task_id()))

    def leave(self) -> None:
        if (running := _RUNNING.get()) is not None and running.passes is self:
            _RUNNING.set(None)

    def current(self) -> ForwardContext:
        """The pass that a layer is running in, or is being recomputed for."""
        running, node = _RUNNING.get(), torch._C._current_autograd_node()
        task = -1 if running is None else running.task
        if node is not None and task != torch._C._current_graph_task_id():
            return self._of_node(node)
        if running is None or running.passes is not self:
            raise RuntimeError(self._unplanned)
        return running.context

    def numbered(self, number: int) -> ForwardContext:
        passes = (reference() for _, reference in reversed(self._begun))
        return self._alive(next((each for each in passes if each and each.number == number), None))

    def _of_node(self, node: torch.autograd.graph.Node) -> ForwardContext:
        """The pass that made a node of the graph. Autograd numbers nodes as they are made."""
        made = node._sequence_nr()
        earlier = (reference() for start, reference in reversed(self._begun) if start <= made)
        return self._alive(next(earlier, None))

    def _alive(self, found: ForwardContext | None) -> ForwardContext:
        if found is None:
            raise RuntimeError(
                "Foveate no longer has the plan of this backward pass; keep the model's output, or "
                f"run it within {self._latest.maxlen} forward passes"
            )
        return found

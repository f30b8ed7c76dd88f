"""Which passes reuse attention, and within how much memory."""

import math
from collections.abc import Callable
from typing import Any

import torch

from foveate.parallel.context import Context
from foveate.reuse.course import Budget, Course
from foveate.sparsity import table
from foveate.sparsity.config import is_dense
from foveate.sparsity.dispatcher import Dispatcher, Pass

FEWEST_STEPS = 12
"""With fewer, attention changes too much from step to step."""

_CACHE_SHARE = 0.4  # of what the weights leave; the rest is for activations and other models
_CPU_BYTES = 4 * 2**30


class Requests:
    """`note` says how the last request's cache was held, or why it had none."""

    def __init__(self, dispatcher: Dispatcher, context: Context | None) -> None:
        self.dispatcher, self.context, self.config = dispatcher, context, dispatcher.config
        self.may_reuse = False
        self._note: str | None = None
        self._weights = 0
        self._course: Course | None = None
        self._shape: Any = None

    @property
    def note(self) -> str | None:
        return self._course.note if self._course else self._note

    def begin(self, steps: int | None, weights: int) -> None:
        self.drop()
        config = self.config
        by_default = config.dispatch == "auto" and config.mass is None and not is_dense(config)
        self.may_reuse, self._note = by_default if config.reuse is None else config.reuse, None
        if self.may_reuse and steps is not None and steps < FEWEST_STEPS:
            self.may_reuse, self._note = False, f"none, since {steps} steps are too few for reuse"
        self._weights = weights

    def drop(self) -> None:
        """Free the cache."""
        if self._course is not None:
            self._course.free()
        self._note, self._course = self.note, None

    def end(self) -> None:
        self.drop()
        self.may_reuse = False

    def _budget(self, device: torch.device) -> Budget:
        config, on_gpu, own = self.config, device.type == "cuda", float(_CPU_BYTES)
        if on_gpu:
            card = float(torch.cuda.get_device_properties(device).total_memory)
            card = card if self.context is None else self.context.cluster.card.memory_gib * 2**30
            own = _CACHE_SHARE * max(0, card - self._weights)
        own = own if config.cache_gib is None else config.cache_gib * 2**30
        host = 2 * own if config.offload_gib is None else config.offload_gib * 2**30
        return Budget(own, host if on_gpu else 0)

    def course(
        self, now: Pass, halved: bool, costs: Callable[[table.Work], table.Costs]
    ) -> Course | None:
        """The course that this pass belongs to, or None if it reuses nothing."""
        if not self.may_reuse or now.noise is None or torch.is_grad_enabled():
            return None
        if self.config.reuse is None and math.prod(now.grid) < table.SHORTEST:
            return None
        shape = now.grid, now.batch, now.device, now.dtype, halved
        if self._course is None or shape != self._shape or now.noise > self._course.noise:
            self.drop()
            limit = 0.0 if is_dense(self.config) else 1.0
            if limit and self.config.dispatch == "auto":
                found = costs(self.dispatcher.size(now))
                limit = found.fits * max(found.break_even, found.reused)
            self._course = Course(self.dispatcher, self.context, self._budget(now.device), limit)
            self._shape = shape
        return self._course

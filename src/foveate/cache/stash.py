"""Keeps a tensor until a later pass, on the host if asked."""

import functools

import torch
from torch import Tensor

OFFLOAD_BYTES = 2**30
"""A pass whose selections add up to more than this keeps them in host memory."""


@functools.cache
def _copier(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Stash:
    """Holds a layer's selection until its backward pass.

    `earlier` is the stash that the backward pass needs next, and is prefetched.
    """

    def __init__(self, offload: bool, earlier: "Stash | None") -> None:
        self.offload, self.earlier = offload, earlier
        self._held: Tensor | None = None
        self._away: tuple[Tensor, torch.device] | None = None
        self._arrived: torch.cuda.Event | None = None

    def put(self, x: Tensor) -> None:
        if not (self.offload and x.is_cuda):
            self._held = x
            return
        copier = _copier(x.device)
        host = torch.empty_like(x, device="cpu", pin_memory=True)
        copier.wait_stream(torch.cuda.current_stream(x.device))
        with torch.cuda.stream(copier):
            host.copy_(x, non_blocking=True)
        x.record_stream(copier)
        self._away = host, x.device

    def prefetch(self) -> None:
        if self._away is None or self._held is not None:
            return
        host, device = self._away
        self._held = torch.empty_like(host, device=device)
        # Waiting also keeps the copy from running blocks ahead of the work that needs it.
        copier = _copier(device)
        copier.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(copier):
            self._held.copy_(host, non_blocking=True)
        self._held.record_stream(copier)
        self._arrived = copier.record_event()

    def get(self) -> Tensor | None:
        self.prefetch()
        if self._held is None:
            return None
        if self._arrived is not None:
            torch.cuda.current_stream(self._held.device).wait_event(self._arrived)
        if self.earlier is not None:
            self.earlier.prefetch()
        return self._held

    def lend(self) -> Tensor:
        """Like `get`, but the stash keeps no reference to an offloaded tensor's copy on the GPU."""
        held = self.get()
        assert held is not None
        if self._away is not None:
            self._held = self._arrived = None
        return held

    def clear(self) -> None:
        self._held = self._away = self._arrived = None


def chain(count: int, offload: bool) -> list[Stash]:
    """A stash for each layer of a pass."""
    stashes = [Stash(offload, None)]
    while len(stashes) < count:
        stashes.append(Stash(offload, stashes[-1]))
    return stashes

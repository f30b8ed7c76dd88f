"""A request: the calls of models that make one video, and all of their state."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from foveate.policy.noise import Schedule
from foveate.runtime.call import Call
from foveate.runtime.ledger import Account, Ledger
from foveate.runtime.passes import ForwardPass
from foveate.runtime.trajectory import Trajectory

if TYPE_CHECKING:
    from foveate.runtime.runner import Runner

_MOST_TRAJECTORIES = 64
_UNRELATED = 0.75  # latents that are further apart than this share of their size


class Request:
    """Only one that was `opened` has an end, and may so keep results from step to step.

    Calls outside any are gathered into requests of their own, which keep measurements alone.
    """

    def __init__(self, schedule: Schedule, opened: bool) -> None:
        self.schedule, self.opened = schedule, opened
        self.timesteps: list[float] = []
        self.trajectories: WeakKeyDictionary[Runner, list[Trajectory]] = WeakKeyDictionary()
        self._accounts: WeakKeyDictionary[Ledger, Account] = WeakKeyDictionary()

    def account(self, ledger: Ledger) -> Account:
        if ledger not in self._accounts:
            self._accounts[ledger] = ledger.last = Account()
        return self._accounts[ledger]

    def reach(self, runner: "Runner", timestep: float) -> None:
        """Note a call of `runner`, and end the trajectories that can no longer go on."""
        before = self.timesteps[-1] if self.timesteps else timestep
        if timestep > before:
            self.timesteps = []
            if not self.opened:
                self._accounts.clear()
        if self.timesteps[-1:] != [timestep]:
            self.timesteps.append(timestep)
        self.trajectories.setdefault(runner, [])
        for owner, trajectories in list(self.trajectories.items()):
            # Only one of a pipeline's transformers is in use at a time.
            replaced = owner is not runner and owner.ledger is runner.ledger
            for each in list(trajectories):
                crowded = len(trajectories) > _MOST_TRAJECTORIES
                if replaced or crowded or each.timestep not in self.timesteps[-2:]:
                    self.end(owner, each)

    def find(self, runner: "Runner", key: object, call: Call, latents: Tensor) -> Trajectory | None:
        """The trajectory of which a call is another guidance branch, or the next step."""
        earlier = []
        for each in self.trajectories[runner]:
            if each.key != key:
                continue
            if each.timestep == self.timesteps[-1] and torch.equal(each.latents, latents):
                branch = each.branch_of(call)
                if branch is None or branch.called != each.step:
                    return each
            elif each.timestep > self.timesteps[-1] and each.may_continue:
                earlier += [each] if each.branches[0].takes(call) else []
        if not earlier:
            return None
        gaps = torch.stack([each.latents.dist(latents) for each in earlier]) / latents.norm()
        gap, nearest = min(zip(gaps.tolist(), range(len(earlier)), strict=True))
        return earlier[nearest] if gap < _UNRELATED else None

    def end(self, runner: "Runner", trajectory: Trajectory) -> None:
        self.trajectories[runner].remove(trajectory)
        runner.close(trajectory, self.account(runner.ledger))

    def close(self) -> None:
        for runner, trajectories in list(self.trajectories.items()):
            for each in list(trajectories):
                self.end(runner, each)


class Scope(NamedTuple):
    """What this thread is doing. `task` is the backward pass, if any, in which `running` began.

    `dense` makes every pass dense, and leaves it out of the report and of what is learnt.
    """

    request: Request | None = None
    running: tuple["Runner", ForwardPass] | None = None
    task: int = -1
    dense: bool = False


CURRENT = ContextVar("foveate", default=Scope())  # noqa: B039  it is immutable


def current_request() -> Request:
    if (request := CURRENT.get().request) is None:
        CURRENT.set(CURRENT.get()._replace(request=(request := Request(Schedule(), False))))
    return request


@contextmanager
def dense_passes() -> Iterator[None]:
    token = CURRENT.set(CURRENT.get()._replace(dense=True))
    try:
        yield
    finally:
        CURRENT.reset(token)


@contextmanager
def opened(schedule: Schedule) -> Iterator[None]:
    """A context around a denoising loop. Its state is freed on leaving, however that happens."""
    request, before = Request(schedule, True), CURRENT.get()
    CURRENT.set(Scope(request))
    try:
        yield
        request.close()
    finally:
        CURRENT.set(before)
        for trajectories in request.trajectories.values():
            for each in trajectories:
                each.free()
        request.trajectories.clear()

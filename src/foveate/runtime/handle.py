"""The handle that `foveate.apply` returns."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self, SupportsFloat

import torch
from torch import Tensor

from foveate.ops.attention import check_flag
from foveate.ops.order import STRETCHES
from foveate.policy.config import Config
from foveate.policy.noise import Schedule
from foveate.policy.storage import Taken
from foveate.runtime.ledger import Ledger
from foveate.runtime.report import BlockReport, Report
from foveate.runtime.request import opened
from foveate.runtime.runner import Runner, Variant
from foveate.runtime.workload import Model

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh

_STATE_VERSION = 1


class Handle:
    """Foveate's hold on a model. As a context manager, it is removed on leaving."""

    def __init__(
        self,
        config: Config,
        variant: Variant,
        models: Mapping[str, Model],
        taken: Callable[[], Taken],
        group: "ProcessGroup | DeviceMesh | None",
    ) -> None:
        """`models` are by their prefix in the state, and `taken` gives what is on the card."""
        self._config, self._ledger, self._attached = config, Ledger(), ExitStack()
        self._runners: dict[str, Runner] = {}
        for prefix, model in models.items():
            ranks = None
            if group is not None:
                from foveate.distributed.group import Group  # which needs pydantic

                ranks = Group(group, config)
            runner = Runner(config, variant, model, taken, self._ledger, ranks)
            self._runners[prefix] = runner
            runner.owner = self

    def _hold(self, attachment: AbstractContextManager[None]) -> None:
        self._attached.enter_context(attachment)

    @contextmanager
    def request(
        self,
        steps: int | None = None,
        sigmas: Iterable[SupportsFloat] | None = None,
        *,
        guided: bool = True,
    ) -> Iterator[None]:
        """A context around the denoising loop of a hand-written sampler.

        Results are reused only inside one, and are freed on leaving. It plans best if it is told
        the count of `steps`, or the `sigmas`: each step's noise level, from 1 down to 0. If it is
        not `guided`, a short schedule may be sparse from its first step.
        """
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise ValueError(f"steps must be a positive integer, not {steps!r}")
        check_flag("guided", guided)
        levels = () if sigmas is None else tuple(map(float, sigmas))
        if not all(math.isfinite(level) and 0 <= level <= 1 for level in levels):
            raise ValueError("sigmas must lie in [0, 1]; for x + sigma * noise, give s / (1 + s)")
        if sigmas is not None and (not any(levels) or sorted(levels, reverse=True) != [*levels]):
            raise ValueError("sigmas must have each step's noise level, the highest first")
        levels = tuple(filter(None, levels))  # schedulers list a last 0, where no step is
        with opened(Schedule(steps or len(levels) or None, levels, levels, guided)):
            yield

    @property
    def config(self) -> Config:
        return self._config

    def report(self) -> Report:
        """The last request, and what has run since `apply` or `reset_report`."""
        runners, last = self._runners.values(), self._ledger.last
        blocks = tuple(block for runner in runners for block in self._blocks(runner))
        sent = [runner.group.sent() for runner in runners if runner.group] or [(0, 0)]
        total, between = map(sum, zip(*sent, strict=True))
        backends = tuple(sorted(self._ledger.backends))
        cache, request = (last.cache, last.report()) if last else (None, None)
        return Report(blocks, backends, total, between, cache, request)

    def _blocks(self, runner: Runner) -> Iterator[BlockReport]:
        learner, last = runner.learner, self._ledger.last
        division = runner.group and runner.group.last
        for layer, name in enumerate(runner.model.names):
            tally, profile = self._ledger.tally(name), learner.profiles[layer]
            kept, dense = float(tally.keep_sum), tally.dense_calls.total()
            calls = tally.sparse_calls + dense + tally.skipped_calls
            yield BlockReport(
                name,
                tally.sparse_calls,
                dict(tally.dense_calls),
                kept / tally.sparse_calls if tally.sparse_calls else None,
                tally.error,
                sparsity=profile and tuple(profile.sparsity[0].tolist()),
                recall=profile and learner.recalls[layer],
                stage=1 + learner.ready[layer] if learner.learns else None,
                group=learner.groups[layer],
                stretch=tally.stretch or learner.stretch,
                skipped_calls=tally.skipped_calls,
                work=(tally.work + kept + dense) / calls if calls else 1.0,
                schedule=last.schedule(name) if last else "",
                reuse_error=tally.errors.means(),
                groups=(tally.groups_computed, tally.groups_reused),
                group_error=tally.group_errors.means(),
                layout=str(division.choices[layer].split) if division else None,
                loads=division.loads(layer) if division else None,
            )

    def reset_report(self) -> None:
        """Start the report's counts again."""
        self._ledger.reset()
        for runner in self._runners.values():
            if runner.group is not None:
                runner.group.everyone.sent.clear()

    def step(self) -> None:
        """Call after each optimiser step, on every rank. It updates predictors and statistics."""
        for runner in self._runners.values():
            runner.learner.step()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A context whose passes attend as training does now, and teach nothing."""
        try:
            for runner in self._runners.values():
                runner.validating = True
            yield
        finally:
            for runner in self._runners.values():
                runner.validating = False

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the predictors, their optimiser and the statistics."""
        state = {"version": torch.tensor(_STATE_VERSION, device="cpu")}
        for prefix, runner in self._runners.items():
            for name, x in runner.learner.state.items():
                state[prefix + name] = x.to("cpu", copy=True)
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore what `state_dict` gave. A state that does not fit changes nothing."""
        own = self.state_dict()
        if "version" in state and int(state["version"]) != _STATE_VERSION:
            raise ValueError(f"the state has version {int(state['version'])}; upgrade Foveate")
        for cause, names in (("lacks", own.keys() - state), ("has unknown", set(state) - set(own))):
            if names:
                raise ValueError(
                    f"the state {cause} keys for selector={self.config.selector!r} on this model: "
                    + ", ".join(sorted(names))
                )
        for name, x in own.items():
            if not isinstance(state[name], Tensor) or state[name].shape != x.shape:
                raise ValueError(
                    f"the state's {name} should have the shape {list(x.shape)}; it is from another "
                    "model or another rank setting"
                )
            if not state[name].isfinite().all():
                raise ValueError(f"the state's {name} is not finite")
            if name.endswith("order") and not 0 <= state[name] < len(STRETCHES):
                raise ValueError(f"the state's {name} is unknown; upgrade Foveate")
        for prefix, runner in self._runners.items():
            learner = runner.learner
            learner.load({name: state[prefix + name].detach() for name in learner.state})

    def _load_stored(self, folder: Path) -> None:
        """The state in a folder, if it has this selector. It may be for one transformer of two."""
        from foveate.runtime import stored

        if stored.read_config(folder).selector != self.config.selector:
            return
        state, second = stored.read_state(folder), "transformer_2."
        held = {name.startswith(second) for name in state if name != "version"}
        if second in self._runners and len(held) == 1:
            own = self.state_dict().items()
            state = {name: x for name, x in own if name.startswith(second) not in held} | state
        elif held == {True}:
            state = {name.removeprefix(second): x for name, x in state.items()}
        try:
            self.load_state_dict(state)
        except ValueError as error:
            raise ValueError(f"{folder / stored.NAME}: {error}") from None

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the settings and the state into `folder`, for `foveate.apply(model, folder)`."""
        from foveate.runtime import stored

        stored.write(Path(folder), self.config, self.state_dict())

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        self._attached.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

"""The handle that `foveate.apply` returns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, SupportsFloat

import torch
from torch import Tensor

from foveate.ops.order import STRETCHES
from foveate.policy.config import Config, is_dense
from foveate.runtime.calibration import Calibration, with_calibration
from foveate.runtime.generation import RequestState, activated
from foveate.runtime.model import AttachedModel
from foveate.runtime.report import BlockReport, Report
from foveate.runtime.request import (
    Request,
    check_settings,
    checked_prediction,
    checked_schedule,
    opened,
)
from foveate.runtime.runner import Runner
from foveate.runtime.stats import RequestStats, Stats

_STATE_VERSION = 1


class Handle:
    """Controls Foveate on one model or pipeline. As a context manager, it is removed on leaving."""

    def __init__(
        self, config: Config, runners: Mapping[str, Runner], stats: Stats, attachments: ExitStack
    ) -> None:
        """`runners` are by their prefix in the state. Closing `attachments` restores the models."""
        self._config, self._stats, self._attachments = config, stats, attachments
        self._models = {prefix: runner.model for prefix, runner in runners.items()}
        for runner in runners.values():
            runner.owner = self

    @contextmanager
    def request(
        self,
        steps: int | None = None,
        sigmas: Iterable[SupportsFloat] | None = None,
        *,
        guided: bool = True,
        prediction: str = "velocity",
        stochastic: bool | None = None,
        sampler: str | None = None,
        calibration: Calibration | str | os.PathLike[str] | None = None,
        **settings: object,
    ) -> Iterator[Request]:
        """A context around one generation: a hand-written sampler, or a call of a pipeline.

        Results are reused only inside a request, and are freed on leaving.

        Args:
            steps: how many the sampler takes. By default, one for each of the `sigmas`.
            sigmas: the sigma at which each step begins, from 1 (noise) down towards 0. A sampler
                that stops early gives those of the whole schedule, and its own count of `steps`.
            guided: false if every step has one CFG branch. The request can then be sparse
                from its first step.
            prediction: what is predicted: "velocity", "noise" or "denoised".
            stochastic: whether the sampler adds noise at each step, which rules forecasts out. By
                default that is found from the latents.
            sampler: its name, for the report.
            calibration, settings: for this request alone, such as `tolerance="fast"`.
        """
        schedule = checked_schedule(steps, sigmas, guided, stochastic, sampler)
        kind, models = checked_prediction(prediction), list(self._models.values())
        check_settings(settings)
        own, prior = with_calibration(calibration, settings)
        state = RequestState(schedule, True, kind, own, prior)
        config = state.config_for(self._config)
        for model in models:
            model.check_prior(prior)
        for model in models:  # for good, since other threads' requests run the same layers
            model.is_exact = model.is_exact and is_dense(config) and not config.reuse
        with activated(state), opened(Request(state, self._config, models, self._stats)) as request:
            yield request

    @property
    def config(self) -> Config:
        return self._config

    def report(self) -> Report:
        """This thread's last request, and what has run since `apply` or `reset_report`."""
        self._stats.catch_up()
        models, last = self._models.values(), self._stats.last_request
        blocks = tuple(block for model in models for block in self._blocks(model, last))
        sent = [model.group.sent() for model in models if model.group] or [(0, 0)]
        total, between = map(sum, zip(*sent, strict=True))
        backends = tuple(sorted(self._stats.backends))
        cache, request = (last.cache, last.report()) if last else (None, None)
        return Report(blocks, backends, total, between, cache, request)

    def _blocks(self, model: AttachedModel, last: RequestStats | None) -> Iterator[BlockReport]:
        learner, division = model.learner, model.group and model.group.last
        for layer, name in enumerate(model.shape.names):
            block, profile = self._stats.block(name), learner.profiles[layer]
            kept, dense = float(block.keep_sum), block.dense_calls.total()
            own_calls = block.sparse_calls + dense + block.forecast_calls
            yield BlockReport(
                name,
                block.sparse_calls,
                dict(block.dense_calls),
                kept / block.sparse_calls if block.sparse_calls else None,
                block.error,
                sparsity=profile and tuple(profile.sparsity[0].tolist()),
                recall=profile and learner.recalls[layer],
                stage=1 + learner.ready[layer] if learner.learns else None,
                group=learner.groups[layer],
                stretch=block.stretch or learner.stretch,
                skipped_calls=block.forecast_calls + block.left_out_calls,
                work=(block.work + kept + dense) / own_calls if own_calls else 1.0,
                schedule=last.block_schedule(name) if last else "",
                reuse_error=block.errors.means(),
                groups=(block.groups_computed, block.groups_reused),
                group_error=block.group_errors.means(),
                layout=str(division.choices[layer].split) if division else None,
                loads=division.loads(layer) if division else None,
                left_out_calls=block.left_out_calls,
            )

    def reset_report(self) -> None:
        """Start the report's counts again."""
        self._stats.reset()
        for model in self._models.values():
            if model.group is not None:
                model.group.everyone.sent.clear()

    def step(self) -> None:
        """Call after each optimiser step, on every rank. It updates predictors and statistics."""
        for model in self._models.values():
            model.learner.step()

    @contextmanager
    def validating(self) -> Iterator[None]:
        """A context whose passes attend as training does now, and teach nothing."""
        try:
            for model in self._models.values():
                model.validating = True
            yield
        finally:
            for model in self._models.values():
                model.validating = False

    def state_dict(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of the predictors, their optimiser and the statistics."""
        state = {"version": torch.tensor(_STATE_VERSION, device="cpu")}
        for prefix, model in self._models.items():
            for name, x in model.learner.state.items():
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
        for prefix, model in self._models.items():
            learner = model.learner
            learner.load({name: state[prefix + name].detach() for name in learner.state})

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the settings and the state into `folder`, for `foveate.apply(model, folder)`."""
        from foveate.runtime import stored

        stored.write(Path(folder), self.config, self.state_dict())

    def remove(self) -> None:
        """Leave the model as it was. Calling it again does nothing."""
        self._attachments.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

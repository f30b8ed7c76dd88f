"""Makes one of SGLang's denoising loops a request of Foveate's. Nothing outlives that loop."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from foveate.integrations.inference import plan_call
from foveate.integrations.residency import resident_bytes_of
from foveate.integrations.sglang.attention import FAMILIES, Attentions
from foveate.integrations.sglang.options import reports_of
from foveate.integrations.sglang.ranks import Ranks
from foveate.policy import training
from foveate.policy.config import Config
from foveate.policy.reasons import Reason
from foveate.runtime.call import CallLabel, ModelCall
from foveate.runtime.generation import current_request
from foveate.runtime.handle import Handle
from foveate.runtime.model import ModelInfo, Variant, facts_of
from foveate.runtime.request import Request
from foveate.runtime.runner import Runner, make_runners
from foveate.runtime.stats import Stats

_Output = TypeVar("_Output")

_UNPLANNED = "Foveate's attention ran outside SGLang's denoising loop"
# The library's own explanations name settings and tools that a server does not have.
_EXPLANATIONS = {
    Reason.OTHER_ATTENTION: "the attention backend is sparse already; choose a dense one",
    Reason.NOT_SELF_ATTENTION: "the ranks gather keys instead of exchanging heads; give a "
    "--ulysses-degree that divides the count of heads",
    Reason.OUT_OF_REACH: "SGLang ran attention where Foveate cannot reach it, as it does in a "
    "compiled model, in CUDA graphs and with a mask",
    Reason.SEVERAL_GPUS: "Foveate cannot plan attention in this layout of ranks; use GPUs of one "
    "kind, with --ulysses-degree and no --ring-degree",
    Reason.NO_ROOM: "the models leave no GPU memory for it",
}


class Loop(NamedTuple):
    """A denoising loop, before its first step.

    Attributes:
        stage, batch, server_args: SGLang's own.
        models: the transformers that it may call.
        first_call: describes a call of any of them, as far as its size goes.
        guided: a step may have several CFG branches.
        forecast_obstacle, attention_obstacle: any that only this kind of loop has.
    """

    stage: Any
    batch: Any
    server_args: Any
    models: Sequence[nn.Module]
    first_call: ModelCall
    sigmas: Sequence[float]
    sampler: str
    guided: bool
    stochastic: bool | None = None
    forecast_obstacle: Reason | None = None
    attention_obstacle: Reason | None = None


def model_call(latents: Tensor, grid: Sequence[int], **fields: Any) -> ModelCall:
    """Prompts and weights do not change within a loop, and its steps are never inferred."""
    frames, rows, columns = grid
    return ModelCall(
        latents,
        (frames, rows, columns),
        read_timestep=lambda: 0.0,
        conditions=None,
        read_weights=lambda: (),
        inputs={},
        trains=False,
        **fields,
    )


def add_report(batch: Any, text: str) -> None:
    reports_of(batch.metrics).append(text)
    if not batch.is_warmup:
        from sglang.multimodal_gen.runtime.utils.logging_utils import init_logger

        logger: logging.Logger = init_logger("sglang.foveate")  # which speaks on the first rank
        logger.info("Foveate, request %s: %s", batch.request_id, text)


def _other_cache(loop: Loop) -> str | None:
    batch, gate = loop.batch, loop.batch.sampling_params.cfg_gate_step
    caches = {
        "TeaCache": batch.enable_teacache,
        "Spectrum": batch.enable_spectrum,
        "cache-dit": loop.stage._cache_dit_enabled,
        "cfg_gate_step": loop.guided and gate is not None and gate < 1,
    }
    return next((name for name, is_on in caches.items() if is_on), None)


def _attention_obstacle(loop: Loop, ranks: Ranks) -> Reason | None:
    if loop.server_args.enable_torch_compile or loop.server_args.enable_breakable_cuda_graph:
        return Reason.OUT_OF_REACH
    if ranks.ring > 1:
        return Reason.SEVERAL_GPUS
    by_model = (FAMILIES[type(x).__name__].obstacle(x, ranks.sequence) for x in loop.models)
    return loop.attention_obstacle or next(filter(None, by_model), None)


def _other_models(loop: Loop) -> list[nn.Module]:
    """The pipeline's text encoders and VAEs."""
    parts = loop.stage.pipeline().modules.values() if loop.stage.pipeline else ()
    return [part for part in parts if isinstance(part, nn.Module) and part not in loop.models]


class Generation:
    """`request` takes the guided predictions, and `call_model` the calls that make them."""

    def __init__(self, loop: Loop, config: Config) -> None:
        self.ranks, self._loop, self._config, self._stats = Ranks(), loop, config, Stats()
        self._other_cache = _other_cache(loop)
        self._facts: dict[str, object] = {"other_cache": self._other_cache}
        self._runners: dict[str, Runner] = {}
        self._dense_kernels: dict[nn.Module, str] = {}
        self._no_attention = _attention_obstacle(loop, self.ranks) or self._attach()
        self._attentions = {
            model: (runner, Attentions(model, runner.model))
            for model, runner in zip(loop.models, self._runners.values(), strict=False)
        }
        self.request: Request

    def _attach(self) -> Reason | None:
        """Make a runner for each model, unless its attention cannot gain on some rank."""
        loop, infos = self._loop, {}
        for number, model in enumerate(loop.models):
            family = FAMILIES[type(model).__name__]
            self._dense_kernels[model] = family.dense_kernel(model)
            shape = family.shape_of(model, self.ranks.sequence)
            names = [f"{number}.{name}" for name in shape.names]
            infos[f"{number}."] = ModelInfo(shape._replace(names=names), _UNPLANNED)
        resident = resident_bytes_of(loop.models, _other_models(loop))
        runners = make_runners(self._config, Variant(), infos, resident, self._stats)
        call = self._described(loop.models[0], loop.first_call)
        work = runners["0."].model.workload(call, self._config)
        self._facts |= facts_of(self._config, call, work)
        obstacle = training.obstacle(self._config, work.costs)
        if not self.ranks.agree(-1.0 if obstacle else work.costs.other):
            return obstacle or Reason.SEVERAL_GPUS
        self._runners = {} if obstacle else runners
        return obstacle

    def _described(self, model: nn.Module, call: ModelCall) -> ModelCall:
        kernel = self._dense_kernels[model]
        return dataclasses.replace(
            call, other_cache=self._other_cache, may_skip=True, dense_kernel=kernel
        )

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        loop = self._loop
        handle = Handle(self._config, self._runners, self._stats, contextlib.ExitStack())
        described: dict[str, Any] = {"guided": loop.guided, "stochastic": loop.stochastic}
        with handle.request(sigmas=loop.sigmas, sampler=loop.sampler, **described) as self.request:
            state = current_request()
            assert state is not None
            obstacle = Reason.OTHER_CACHE if self._other_cache else loop.forecast_obstacle
            state.schedule = state.schedule._replace(obstacle=obstacle)
            state.stats.facts, state.stats.explanations = self._facts, _EXPLANATIONS
            state.stats.no_attention = self._no_attention or Reason.OUT_OF_REACH
            if self._runners and self.ranks.count > 1:
                state.pool_errors = self.ranks.pooled_errors
            yield
        if (report := self.request.report()).schedule:
            add_report(loop.batch, str(report))

    def call_model(
        self, model: nn.Module, call: ModelCall, label: CallLabel, run: Callable[[], _Output]
    ) -> _Output:
        """The result of `run`, which calls the `model`."""
        if model not in self._attentions:
            return run()
        runner, attentions = self._attentions[model]
        planned = plan_call(runner, self._described(model, call), said=label)
        assert planned.context is not None
        try:
            with attentions.installed():
                output = run()
        finally:
            runner.leave()
        attentions.note_unreached({*planned.context.results})
        runner.finish(planned, output)
        return output

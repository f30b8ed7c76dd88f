"""Makes a run of ComfyUI's sampler one request, and each of its guided predictions one step."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveate.integrations.comfyui import families, guidance
from foveate.integrations.comfyui.memory import cache_bytes
from foveate.integrations.comfyui.neighbours import Neighbours, find_neighbours
from foveate.integrations.comfyui.network import Network, describe_call, streams_of
from foveate.integrations.comfyui.samplers import SigmaScale, describe_sampler
from foveate.integrations.comfyui.weights import digest_of_patcher, importance_of_patcher
from foveate.policy import training
from foveate.policy.config import Config
from foveate.policy.costs import UNKNOWN_KERNEL
from foveate.policy.reasons import Reason
from foveate.policy.storage import ResidentBytes
from foveate.runtime import stored
from foveate.runtime.generation import RequestState, current_request
from foveate.runtime.handle import Handle
from foveate.runtime.model import ModelInfo, Variant, facts_of
from foveate.runtime.report import RequestReport
from foveate.runtime.request import Request
from foveate.runtime.runner import make_runners
from foveate.runtime.stats import Stats, unused_lines

KEY = "foveate"

_UNPLANNED = "Foveate's attention ran outside ComfyUI's sampler"
# The library's advice for these names settings that the node does not have.
_EXPLANATIONS = {
    Reason.REUSE_OFF: "dispatch is not auto, or keep is 1; set dispatch to auto and keep to 0",
    Reason.NO_ROOM: "the model and the sampling leave no GPU memory for it; smaller weights would",
    Reason.OUT_OF_MEMORY: "GPU memory ran out; make a smaller video, or raise --reserve-vram",
}


def _add_wrapper(options: dict[str, Any], kind: str, wrapper: Callable[..., Any]) -> None:
    """Outside other nodes' wrappers. The `options` are a copy that the sampler has made."""
    wrappers = options.setdefault("transformer_options", {}).setdefault("wrappers", {})
    wrappers[kind] = {KEY: [wrapper], **wrappers.get(kind, {})}


class _Steps:
    """Hands each guided prediction of one sampling to its request."""

    def __init__(
        self, request: Request, state: RequestState, guider: Any, network: Network | None
    ) -> None:
        self._request, self._state, self._network = request, state, network
        self._base, self._switches = guider.inner_model, guidance.switching_sigmas(guider)
        self._scale = SigmaScale(self._base.model_sampling)
        # H3's sampler has its audio enlarged, and errors are measured at the audio's own size.
        self._audio_scale = getattr(self._base, "audio_scale", lambda: 1.0)()
        self._post_cfg_functions = guidance.post_cfg_functions(guider.model_options)

    def predict_noise(
        self, executor: Any, x: Tensor, timestep: Tensor, options: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps a guided prediction, which gives the denoised latents."""
        from comfy import model_management

        sigma = float(timestep.max())
        if sigma <= 0 or getattr(model_management, "in_training", False):
            return executor(x, timestep, options, *args, **kwargs)
        if guidance.post_cfg_functions(options) > self._post_cfg_functions:
            schedule = self._state.schedule
            obstacle = schedule.forecast_obstacle or Reason.SAMPLER_READS_BRANCHES
            self._state.schedule = schedule._replace(obstacle=obstacle)

        def predict(*_: object) -> list[Tensor]:
            with self._network.predicting() if self._network else contextlib.nullcontext():
                return self._streams(executor(x, timestep, options, *args, **kwargs))

        # A forecast step calls no layer, and those are where ComfyUI looks for an interruption.
        model_management.throw_exception_if_processing_interrupted()
        latents = self._streams(x / self._scale.divisor(sigma))
        conditions = [(sigma > each, sigma < each) for each in self._switches]
        streams = self._request.step(
            self._scale.converted(sigma), latents, predict, conditions=conditions
        )
        return self._packed(streams)

    def _streams(self, packed: Tensor) -> list[Tensor]:
        video, *others = streams_of(self._base, packed)
        return [video, *(each / self._audio_scale for each in others)]

    def _packed(self, streams: list[Tensor]) -> Tensor:
        video, *others = streams
        scaled = [video, *(each * self._audio_scale for each in others)]
        return torch.cat([x.reshape(len(x), 1, -1) for x in scaled], -1) if others else video


@dataclasses.dataclass
class Accelerator:
    """What the node attaches to its MODEL.

    Attributes:
        lora_settings: the file that holds what training has taught, if there is one.
        reports: of the samplings in the last run of a workflow.
    """

    config: Config
    variant: Variant
    lora_settings: Path | None = None
    reports: list[RequestReport] = dataclasses.field(default_factory=list)
    _prompt_id: str | None = None

    @property
    def report(self) -> str:
        """For the user to read."""
        texts = [*map(_described, self.reports)] or ["this model has not been sampled yet"]
        if len(texts) == 1:
            return f"Foveate: {texts[0]}"
        return "\n\n".join(f"Foveate, sampler {n}: {text}" for n, text in enumerate(texts, 1))

    def sample(
        self, executor: Any, guider: Any, sigmas: Tensor, extra: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Wraps a sampler. A guider's options may name another accelerator to use, or None."""
        run = functools.partial(executor, guider, sigmas, extra, *args, **kwargs)
        acting = extra["model_options"].get(KEY, self)
        if acting is None or len(sigmas) < 2:
            return run()
        sampling = _Sampling(acting, guider, extra["model_options"], noise=args[1])
        samples, report = sampling.run(run, executor.class_obj, sigmas)
        acting.add_report(report)
        return samples

    def add_report(self, report: RequestReport) -> None:
        from comfy_execution.utils import get_executing_context

        prompt_id = getattr(get_executing_context(), "prompt_id", None)
        same_run = prompt_id is not None and prompt_id == self._prompt_id
        self.reports, self._prompt_id = [*self.reports * same_run, report], prompt_id
        logging.info("Foveate: %s", _described(report))


def _described(report: RequestReport) -> str:
    if report.schedule:
        return str(report)
    return "\n".join([f"{report.seconds:.1f} s; the sampler ran unchanged", *report.unused])


class _Sampling:
    """One run of a sampler, with the model that ComfyUI has loaded for it.

    Attributes:
        no_attention: why attention is left as it is, if it is.
    """

    def __init__(
        self, accelerator: Accelerator, guider: Any, options: dict[str, Any], noise: Tensor
    ) -> None:
        self.accelerator, self.guider, self.options, self.noise = (
            accelerator,
            guider,
            options,
            noise,
        )
        self.model = families.uncompiled(guider.inner_model.diffusion_model)
        self.family = families.family_of(self.model)
        self.modules = families.attentions_of(self.model, self.family) if self.family else {}
        self.neighbours = find_neighbours(options["transformer_options"], [*self.modules.values()])
        self.facts: dict[str, object] = {"other_cache": self.neighbours.step_cache}
        self.no_attention = _attention_obstacle(bool(self.modules), self.neighbours, options)

    def _attach(self) -> tuple[Handle, Network | None, dict[str, Any]]:
        """The handle, the model's hold if its attention can gain, and the request's settings."""
        config, variant, stats = self.accelerator.config, self.accelerator.variant, Stats()
        patcher, base = self.guider.model_patcher, self.guider.inner_model
        if self.family is None or self.no_attention:
            return Handle(config, {}, stats, contextlib.ExitStack()), None, {}
        digest = functools.cache(lambda: digest_of_patcher(patcher))
        shape = families.shape_of(self.model, self.modules)
        importance = functools.partial(importance_of_patcher, patcher, self.modules.values(), shape)
        info = ModelInfo(shape, _UNPLANNED, digest, importance=functools.cache(importance))
        runners = make_runners(config, variant, {"": info}, ResidentBytes, stats)
        handle = Handle(config, runners, stats, contextlib.ExitStack())
        if file := self.accelerator.lora_settings:
            stored.load_into(handle, file.parent, file.name)

        call = describe_call(base, self.family, self.neighbours, self.noise, {})
        work = runners[""].model.workload(call, config)
        self.facts |= facts_of(config, call, work)
        self.no_attention = training.obstacle(config, work.costs)
        if self.no_attention:
            return handle, None, {}
        network = Network(
            base, self.family, self.modules, runners[""], self.neighbours, self.guider.cfg
        )
        # ComfyUI keeps offloaded models in host memory, so the cache takes none of that.
        gib = cache_bytes(patcher, self.noise, work.shape) / 2**30
        return handle, network, {"cache_gib": gib, "offload_gib": 0}

    def run(
        self, sample: Callable[[], Any], sampler: Any, sigmas: Tensor
    ) -> tuple[Any, RequestReport]:
        from comfy.patcher_extension import WrappersMP

        name, stochastic, obstacle, last_computed = describe_sampler(sampler)
        self.facts["sampler"] = name
        whole = SigmaScale(self.guider.inner_model.model_sampling).whole_schedule(sigmas)
        if obstacle or whole is None:
            return self._unchanged(sample, Reason.IRREGULAR_SAMPLER, Reason.IRREGULAR_SAMPLER)
        handle, network, settings = self._attach()
        obstacle = Reason.OTHER_CACHE if self.neighbours.step_cache else None
        if obstacle and self.no_attention:
            return self._unchanged(sample, obstacle, self.no_attention)

        # The first step must be dense to show what an unknown override does.
        guided = guidance.is_guided(self.guider) or self.neighbours.dense_kernel == UNKNOWN_KERNEL
        steps = len({*whole[1][: len(sigmas) - 1]} - {0})
        settings |= {"guided": guided, "prediction": "denoised", "stochastic": stochastic}
        with handle.request(steps, whole[1], sampler=name, **settings) as request:
            state = current_request()
            assert state is not None
            # A sampler that adds no noise of its own goes on from another's latents.
            before = 0 if self.noise.any() else whole[0]
            state.schedule = state.schedule._replace(
                obstacle=obstacle, steps_before=before, last_computed=last_computed
            )
            state.stats.facts, state.stats.explanations = self.facts, _EXPLANATIONS
            if network is not None:
                state.stats.no_attention = Reason.OUT_OF_REACH
                _add_wrapper(self.options, WrappersMP.APPLY_MODEL, network.apply_model)
            elif self.no_attention:
                state.stats.no_attention = self.no_attention
            if network is None and self.accelerator.variant.prior:
                state.stats.calibration = "used for its tolerance alone"
            predict = _Steps(request, state, self.guider, network).predict_noise
            _add_wrapper(self.guider.model_options, WrappersMP.PREDICT_NOISE, predict)
            samples = sample()
        return samples, request.report()

    def _unchanged(
        self, sample: Callable[[], Any], no_forecasts: Reason, no_attention: Reason
    ) -> tuple[Any, RequestReport]:
        """Sample as without Foveate, which has nothing left to do."""
        started, samples = time.perf_counter(), sample()
        reasons = {"forecasts": no_forecasts, "sparse attention": no_attention}
        unused = unused_lines(reasons, self.facts, _EXPLANATIONS)
        return samples, RequestReport(
            time.perf_counter() - started, 1.0, "", None, None, None, unused
        )


def _attention_obstacle(is_known: bool, neighbours: Neighbours, options: Any) -> Reason | None:
    if neighbours.is_sparse:
        return Reason.OTHER_ATTENTION
    if not is_known:
        return Reason.UNKNOWN_ATTENTION
    return Reason.SEVERAL_GPUS if "multigpu_clones" in options else None

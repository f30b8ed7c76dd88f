"""The entry point, and the hooks by which a server or an HTTP request asks for Foveate."""

import functools
import importlib.metadata
import json
import os
import pkgutil
from collections.abc import Callable
from typing import Any

from foveate.integrations.sglang.generation import add_report
from foveate.integrations.sglang.loops import around_h3_loop, around_shared_loop
from foveate.integrations.sglang.options import (
    OFF,
    OPTION,
    REPORT,
    VARIABLE,
    checked_tolerance,
    config_of,
    reports_of,
)

TESTED_VERSIONS = ("1.0.1",)
"""Most hooks are private, so no other version is trusted."""

_Original = Callable[..., Any]
_PACKAGE = "sglang.multimodal_gen."
_STAGES = "runtime.pipelines_core.stages."
_OPENAI = "runtime.entrypoints.openai."
_UNREACHED = (
    "the request ran unchanged, since Foveate knows only the denoising loops of SGLang's own Wan, "
    "LTX-2 and MiniMax-H3, and not their rollouts or their causal and DMD variants"
)


@functools.cache
def _refusal() -> str | None:
    """Why the plugin would not run. SGLang itself only logs a hook that it cannot find."""
    if (version := importlib.metadata.version("sglang")) not in TESTED_VERSIONS:
        return f"Foveate was tested with SGLang {', '.join(TESTED_VERSIONS)}, and refuses {version}"
    for name in (*_OPTIONS, *_HOOKS, *_REPLACED_METHODS):
        try:
            pkgutil.resolve_name(_PACKAGE + name)
        except (ImportError, AttributeError):
            return f"Foveate cannot run, since this SGLang has no {_PACKAGE}{name}"
    return None


def _accepted(name: str, given: object) -> float | str:
    tolerance = checked_tolerance(name, given)
    if tolerance != OFF and (refusal := _refusal()):
        raise ValueError(refusal)
    return tolerance


def _form_fields(original: _Original, form: Any, *, extra_body: Any, **options: Any) -> Any:
    """SGLang drops a form's fields that it does not know, and keeps those of a JSON body."""
    fields = original(form, extra_body=extra_body, **options)
    given = {**json.loads(extra_body or "{}"), **form}
    return fields | {name: given[name] for name in given if name == OPTION}


def _sampling_params(original: _Original, request_id: str, request: Any) -> Any:
    """SGLang answers a ValueError from here with the status 400."""
    given = (request.model_extra or {}).get(OPTION)
    tolerance = None if given is None else _accepted(OPTION, given)
    params = original(request_id, request)
    setattr(params, OPTION, tolerance)
    return params


def _request_extra(original: _Original, params: Any, request: Any) -> None:
    """The tolerance travels with the request, so all ranks have the same one."""
    original(params, request)
    if tolerance := getattr(params, OPTION, None) or os.environ.get(VARIABLE):
        request.extra[OPTION] = checked_tolerance(VARIABLE, tolerance)


def _batch_signature(original: _Original, scheduler: Any, request: Any) -> Any:
    """Requests with different tolerances may not share a batch."""
    signature = original(scheduler, request)
    return signature and (*signature, (OPTION, request.extra.get(OPTION)))


def _pipeline(original: _Original, pipeline: Any, given: Any, server_args: Any) -> Any:
    """For one request or a list of them. Any that asked for Foveate ends with a report."""
    output = original(pipeline, given, server_args)
    for batch in given if isinstance(given, list) else [given]:
        if config_of(batch) and not reports_of(batch.metrics):
            add_report(batch, _UNREACHED)
    return output


def _response(original: _Original, response: Any, request_id: str, result: Any) -> Any:
    reports = reports_of(result.metrics)
    return original(response, request_id, result) | ({REPORT: reports} if reports else {})


def _add_response_field() -> None:
    """SGLang's responses drop the fields that their class does not declare."""
    from pydantic.fields import FieldInfo
    from sglang.multimodal_gen.runtime.entrypoints.openai.protocol import VideoResponse

    field: Any = list[str] | None
    VideoResponse.model_fields[REPORT] = FieldInfo.from_annotated_attribute(field, None)
    VideoResponse.model_rebuild(force=True)


# These are hooked in any version, so that it can be refused.
_OPTIONS: dict[str, Callable[..., Any]] = {
    f"{_OPENAI}video_api._multipart_video_extras": _form_fields,
    f"{_OPENAI}video_api._build_video_sampling_params": _sampling_params,
}
_PIPELINE = "runtime.pipelines_core.composed_pipeline_base.ComposedPipelineBase"
_H3_LOOP = f"{_STAGES}model_specific_stages.minimax_h3.denoise_loop.minimax_h3_denoise_loop"
_HOOKS: dict[str, Callable[..., Any]] = {
    "configs.sample.sampling_params.SamplingParams.apply_request_extra": _request_extra,
    "runtime.managers.scheduler.Scheduler._build_dynamic_batch_signature": _batch_signature,
    f"{_PIPELINE}.forward": _pipeline,
    f"{_PIPELINE}.forward_batch": _pipeline,
    f"{_STAGES}denoising.DenoisingStage._run_denoising_loop": around_shared_loop,
    _H3_LOOP: around_h3_loop,
    f"{_OPENAI}utils.add_common_data_to_response": _response,
}
_REPLACED_METHODS = (
    f"{_STAGES}denoising.DenoisingStage._predict_noise_with_cfg",
    f"{_STAGES}denoising.DenoisingStage._predict_noise",
    f"{_STAGES}model_specific_stages.ltx_2.denoising.LTX2DenoisingStage._ltx2_call_current_model",
)


def register() -> None:
    """SGLang calls this in each of its processes."""
    from sglang.multimodal_gen.runtime.platforms.plugins import HookType, plugin_hook

    is_tested = importlib.metadata.version("sglang") in TESTED_VERSIONS
    if is_tested:
        _add_response_field()  # before the routes are imported
    try:
        _accepted(VARIABLE, os.environ.get(VARIABLE) or OFF)
    except ValueError as error:  # which SGLang would log, and then serve without Foveate
        raise SystemExit(f"error: {error}") from None
    for target, hook in (_OPTIONS | _HOOKS if is_tested else _OPTIONS).items():
        plugin_hook(_PACKAGE + target, HookType.AROUND)(hook)

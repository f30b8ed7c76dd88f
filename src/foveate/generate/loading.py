"""Loads a run, a diffusers folder or a hub id for sampling."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foveate.data import parts, runs
from foveate.data.encoders import Encoder
from foveate.devices import best_device
from foveate.generate.additions import Additions
from foveate.generate.requests import Request, request_for
from foveate.generate.samplers import Sampler, accelerated, saved_config
from foveate.generate.subjects import Subject, of_pipeline, of_sampler
from foveate.generate.whole import WholePipeline
from foveate.integrations.decoding import can_decode_fast
from foveate.pipelines import weights
from foveate.pipelines.loras import Lora
from foveate.pipelines.sources import find_pipeline, load_model
from foveate.pipelines.spec import SLOTS
from foveate.progress import is_speaker
from foveate.runtime import stored


def _additions(loras: Sequence[str | Path], options: Mapping[str, Any]) -> Additions:
    additions = Additions(lora=[*map(Lora.parse, loras)], **options)
    for lora in additions.lora:
        parts.check(lora.folder)
    return additions


def _with_settings(name: str, additions: Additions) -> list[Path]:
    folders = Path(name), *(lora.folder for lora in additions.lora)
    return [folder for folder in folders if (folder / stored.NAME).is_file()]


def load_sampler(name: str, *loras: str | Path, image: bool = False, **options: Any) -> Sampler:
    """Load a run, or a pipeline that has a `PipelineSpec`. `options` are as in `Additions`.

    The `loras` are as `Lora.parse` takes them.
    """
    additions, model = _additions(loras, options), runs.find_model(name)
    runs.verify(model)
    return _sampler(model, runs.encoder_of(model.pipeline, Path(model.name), image), additions)


def _with_own_lora(model: runs.Model, additions: Additions) -> Additions:
    own = [Lora(model.lora)] if model.lora else []
    return dataclasses.replace(additions, lora=[*own, *additions.lora])


def _sampler(model: runs.Model, encoder: Encoder, additions: Additions) -> Sampler:
    additions = _with_own_lora(model, additions)
    spec, files = encoder.spec, additions.transformer_file
    count, dtype = 1 if spec.boundary is None else 2, spec.dtype(best_device())
    additions.placed_loras(count)
    transformers = {
        SLOTS[n]: weights.from_file(spec.MODEL.model_class, files[n], model.place(n + 1), dtype)
        if files
        else load_model(spec.MODEL.model_class, *model.place(n + 1), dtype)
        for n in range(count)
    }
    encoder.decodes_fast &= additions.fast_decode
    sampler = Sampler(transformers, encoder, model.recipe)
    additions.equip(sampler.pipeline, dtype)
    sampler.fps, sampler.saved = additions.fps or sampler.fps, _with_settings(model.name, additions)
    return sampler


def own_prompts(name: str) -> list[str]:
    """Some of a run's captions. Other models have none."""
    return list(runs.Recipe.load(Path(name)).prompts) if runs.is_run(name) else []


def load_subject(
    name: str,
    prompts: Sequence[str],
    seed: int,
    video: Mapping[str, Any],
    title: str | None = None,
    **options: Any,
) -> Subject:
    """`load_requests` with the same `video` for each prompt. Seeds count up from `seed`."""
    given = [{**video, "prompt": text, "seed": number} for number, text in enumerate(prompts, seed)]
    return load_requests(name, given, title, **options)


def load_requests(
    name: str,
    given: Sequence[Mapping[str, Any]],
    title: str | None = None,
    *,
    lora: Sequence[str] = (),
    pipeline: str | None = None,
    argument: Sequence[str] = (),
    **options: Any,
) -> Subject:
    """Any model, with a case for each request, which is checked before any weights load.

    Each of `given` has fields of a `Request`. With a `title`, each denoising shows its progress.
    The keywords are the commands' options of those names.
    """
    additions, model = _additions(lora, options), runs.find_model(name)
    own = model.sampling
    if model.recipe and own.follows_spec(model.pipeline) and (pipeline or argument):
        raise ValueError("this run takes no --pipeline or --argument; give its base and --lora")
    chosen = {"pipeline": pipeline or own.pipeline, "arguments": (*own.arguments, *argument)}
    if not (sampling := own.model_copy(update=chosen)).follows_spec(model.pipeline):
        return _whole_subject(model, sampling, given, title, additions)
    with_image = any("image" in each for each in given)
    encoder = runs.encoder_of(model.pipeline, Path(model.name), with_image)
    requests = [request_for(encoder, model.recipe, **each) for each in given]
    runs.verify(model)
    return loaded_subject(_sampler(model, encoder, additions), requests, title, additions)


def _whole_subject(
    model: runs.Model,
    sampling: runs.Sampling,
    given: Sequence[Mapping[str, Any]],
    title: str | None,
    additions: Additions,
) -> Subject:
    """For a pipeline that diffusers loads whole, or a run that was distilled from one."""
    whole = WholePipeline(*find_pipeline(str(model.pipeline)), sampling.pipeline)
    requests = [sampling.request_fields() | dict(each) for each in given]
    calls = [whole.call(each, sampling.arguments, additions.fps) for each in requests]
    runs.verify(model)
    own = dataclasses.replace(
        _with_own_lora(model, additions),
        scheduler=additions.scheduler or sampling.scheduler,
        shift=additions.shift or sampling.shift,
    )
    loaded, saved = whole.load(own, requests[0], model), _with_settings(model.name, own)
    loaded.set_progress_bar_config(desc=title, disable=not (title and is_speaker()))
    fast = own.fast_decode and can_decode_fast(loaded.vae)
    subject = of_pipeline(loaded, calls, fps=whole.fps(calls[0], own.fps), fast_decode=fast)
    applying = functools.partial(accelerated, loaded, saved)
    subject = subject._replace(accelerated=applying, config=saved_config(saved))
    if (recipe := model.recipe) is None:
        return subject

    def original() -> Subject:
        teacher = runs.find_model(recipe.settings.model)
        return _whole_subject(teacher, sampling, given, title, additions)

    return subject._replace(original=original)


def loaded_subject(
    sampler: Sampler,
    requests: Sequence[Request],
    title: str | None = None,
    additions: Additions | None = None,
) -> Subject:
    """A subject for a loaded sampler. A distilled model's original gets the same `additions`."""
    subject = of_sampler(sampler, requests, title)
    if (recipe := sampler.recipe) is None or not recipe.settings.distil:
        return subject

    def original() -> Subject:
        runs.verify(model := runs.find_model(recipe.settings.model))
        teacher = _sampler(model, sampler.encoder, additions or Additions())
        teacher.pipeline.scheduler, teacher.embed = sampler.pipeline.scheduler, sampler.embed
        return of_sampler(teacher, requests, title)

    return subject._replace(original=original)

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
from foveate.pipelines import SPECS, weights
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
    """For a run or a family of `SPECS`. `options` are those of `Additions`.

    The `loras` are as `Lora.parse` takes them.
    """
    additions, model = _additions(loras, options), runs.find_model(name)
    runs.verify(model)
    return _sampler(model, runs.encoder_of(model.pipeline, Path(model.name), image), additions)


def _sampler(model: runs.Model, encoder: Encoder, additions: Additions) -> Sampler:
    if model.lora:
        additions = dataclasses.replace(additions, lora=[Lora(model.lora), *additions.lora])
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
    *,
    lora: Sequence[str] = (),
    pipeline: str | None = None,
    argument: Sequence[str] = (),
    **options: Any,
) -> Subject:
    """Any model, with a request for each prompt, which is checked before any weights load.

    `video` has fields of a `Request`, and the seeds count up from `seed`. With a `title`, each
    denoising shows its progress. The keywords are the commands' options of those names.
    """
    additions = _additions(lora, options)
    given = [{**video, "prompt": text, "seed": number} for number, text in enumerate(prompts, seed)]
    if runs.is_run(name):
        if pipeline or argument:
            raise ValueError("a run takes no --pipeline or --argument; give its base and --lora")
    elif (found := find_pipeline(name))[1].get("_class_name") not in SPECS or pipeline or argument:
        whole = WholePipeline(*found, pipeline)
        calls = [whole.call(each, argument, additions.fps) for each in given]
        loaded, saved = whole.load(additions, video), _with_settings(name, additions)
        loaded.set_progress_bar_config(desc=title, disable=not (title and is_speaker()))
        fast = additions.fast_decode and can_decode_fast(loaded.vae)
        subject = of_pipeline(
            loaded, calls, fps=whole.fps(calls[0], additions.fps), fast_decode=fast
        )
        applying = functools.partial(accelerated, loaded, saved)
        return subject._replace(accelerated=applying, config=saved_config(saved))
    model = runs.find_model(name)
    encoder = runs.encoder_of(model.pipeline, Path(model.name), "image" in video)
    requests = [request_for(encoder, model.recipe, **each) for each in given]
    runs.verify(model)
    return loaded_subject(_sampler(model, encoder, additions), requests, title, additions)


def loaded_subject(
    sampler: Sampler,
    requests: Sequence[Request],
    title: str | None = None,
    additions: Additions | None = None,
) -> Subject:
    """If it was distilled, its original loads with the same `additions`."""
    subject = of_sampler(sampler, requests, title)
    if (recipe := sampler.recipe) is None or not recipe.settings.distil:
        return subject

    def original() -> Subject:
        runs.verify(model := runs.find_model(recipe.settings.model))
        teacher = _sampler(model, sampler.encoder, additions or Additions())
        teacher.pipeline.scheduler, teacher.embed = sampler.pipeline.scheduler, sampler.embed
        return of_sampler(teacher, requests, title)

    return subject._replace(original=original)

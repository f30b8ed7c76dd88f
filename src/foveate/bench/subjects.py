"""Finds what the video benchmark is to run: a pipeline, and its requests by name."""

import pkgutil
import runpy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foveate.bench.widening import widen
from foveate.generate.subjects import Decode, Subject, of_pipeline


def load_subject(
    name: str, prompts: Sequence[str], video: Mapping[str, Any], widens: bool = False
) -> Subject:
    """`name` is a run, a folder or a hub id, or a function as `file.py:name` or `module:name`.

    Each case is known by the `label` in its `about`.
    """
    if _is_function(name):
        pipeline, requests, decode = call_function(name, prompts, video)
        subject = _labelled(of_pipeline(pipeline, [*requests.values()], decode), [*requests])
    else:
        subject = _from_model(name, prompts, video)
    if widens:
        widen(subject.pipeline)
    return subject


def _is_function(name: str) -> bool:
    source, _, function = name.rpartition(":")
    return bool(source) and function.isidentifier() and not Path(name).exists()


def call_function(
    name: str, prompts: Sequence[str], video: Mapping[str, Any]
) -> tuple[Any, dict[str, dict[str, Any]], Decode]:
    """The pipeline, the requests by name and the decoder that a function gives."""
    if not _is_function(name):
        raise ValueError(f"{name} is not a function; give one as FILE.py:NAME or MODULE:NAME")
    if prompts or set(video) - {"steps"}:
        raise ValueError(f"{name} gives its own requests; only --steps can change them")
    source, _, function = name.rpartition(":")
    if not source.endswith(".py"):
        module = vars(pkgutil.resolve_name(f"{source}:"))
    elif Path(source).is_file():
        module = runpy.run_path(source)
    else:
        raise FileNotFoundError(f"{source} does not exist")
    if not callable(module.get(function)):
        raise ValueError(f"{source} has no function {function}")
    found = module[function]()
    if not (isinstance(found, tuple) and len(found) == 3 and isinstance(found[1], Mapping)):
        raise ValueError(f"{name} must return a pipeline, its requests by name, and a decoder")
    pipeline, requests, decode = found
    steps = {"num_inference_steps": video["steps"]} if "steps" in video else {}
    return pipeline, {str(label): {**each, **steps} for label, each in requests.items()}, decode


def _from_model(name: str, prompts: Sequence[str], video: Mapping[str, Any]) -> Subject:
    from foveate.generate import loading

    if not (prompts := prompts or loading.own_prompts(name)[:4]):
        raise ValueError("give --prompt or --prompts")
    labels = [f"{seed}: {text}" for seed, text in enumerate(prompts)]
    return _labelled(loading.load_subject(name, prompts, 0, video), labels)


def _labelled(subject: Subject, labels: Sequence[str]) -> Subject:
    for case, label in zip(subject.cases, labels, strict=True):
        case.about["label"] = label
    return subject

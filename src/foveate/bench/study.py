"""Does sparse training give as good a model? Runs that differ in their attention alone."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from foveate.bench.distance import Features, frechet, load_features
from foveate.bench.selectors import selection_quality
from foveate.bench.window import attach_windows
from foveate.data import runs
from foveate.data.clips import Data, survey
from foveate.data.manifest import read_manifest
from foveate.data.video import read_video, write_video
from foveate.devices import best_device, device_name
from foveate.files import read_json, write_json
from foveate.generate.loading import load_sampler
from foveate.progress import bar, say
from foveate.train import corpus, review
from foveate.train.metrics import read_metrics
from foveate.train.presets import default_preset, hurried
from foveate.train.settings import Given, merged, resumed_job
from foveate.train.trainer import train

RESULTS = "study.json"
_FORMAT = "foveate-study", 1
_RUN_FORMAT = "foveate-study-run", 1
_BASE = "scratch-dense"
_KEEP = 0.1
_SEEDS = 1, 2
_ATTENTION: dict[str, Given] = {
    "dense": {"dispatch": "dense"},
    "foveate": {},
    "dropping": {"tail": False},
    "window": {"tail": False, "selector": "pooled"},
}
NAMES = (_BASE, "scratch-foveate", *(f"{arm}-{seed}" for arm in _ATTENTION for seed in _SEEDS))


class Scale(NamedTuple):
    """The size of a study: its training steps, validation sigmas and sampling steps."""

    scratch_steps: int | None = None
    steps: int = 500
    levels: int = 16
    sampling_steps: int = 40


def _given(name: str, out: Path, scale: Scale) -> Given:
    first, second = name.split("-")
    if first == "scratch":
        arm, given = second, hurried(default_preset(best_device()), scale.scratch_steps)
    else:
        steps = {"steps": scale.steps, "decay_steps": scale.steps // 3}
        arm, given = first, {"model": str(out / _BASE), "seed": int(second), **steps}
    shared = {"data": {"cache": str((out / "cache").resolve())}}
    quiet = {"log": {"validate_every": 0, "sample_every": 0}}
    return merged(given, shared, quiet, {"attention": {"keep": _KEEP, **_ATTENTION[arm]}})


def run_one(clips: Path, out: Path, name: str, scale: Scale) -> None:
    """Train, then measure with the attention that it was trained with."""
    run, windows = out / name, name.startswith("window")
    say(f"Run {name}")
    train(clips, run, _given(name, out, scale), attach_windows if windows else None)
    job, sampler = resumed_job(run, {}), load_sampler(str(run))
    found = corpus.prepare(read_manifest(clips), run, job, resumed=True)
    if not found.held_out:
        raise ValueError(f"no clip in {clips} is long enough to spare a window for validation")
    model, settings = sampler.pipeline.transformer, job.settings
    attention = settings.attention
    lines = read_metrics(run / runs.METRICS)
    ready = (line["step"] for line in lines if set(line.get("stage", [1])) == {2})
    result = {
        "device": device_name(sampler.device),
        "scale": scale._asdict(),
        "tokens": lines[-1]["tokens"],
        "data": settings.data.model_dump(exclude={"cache"}),
        "video": found.main_bucket,
        "held_out": len(found.held_out),
        "all_sparse_by_step": next(ready, None),
        "last_line": lines[-1],
    }
    with attach_windows(model, attention) if windows else sampler.accelerated(attention) as handle:
        with handle.validating():
            result["loss"] = review.validation_loss(model, found, settings, scale.levels)
            result["keep"] = handle.report().keep
        for number, prompt in enumerate(sampler.prompts):
            seed = 1000 * settings.seed + number
            video = sampler(sampler.request(prompt=prompt, seed=seed, steps=scale.sampling_steps))
            write_video(run / "videos" / f"{number:02}.mp4", video, sampler.fps)
    if "foveate" in name:
        held_out = found.held_out, found.encoder, settings
        batches = (batch for batch, _ in review.held_out_batches(*held_out, 2))
        result["selection"] = selection_quality(sampler, batches, _KEEP)
    write_json(run / RESULTS, *_RUN_FORMAT, result)


def _real(clips: Path, result: dict[str, Any]) -> Iterator[torch.Tensor]:
    data = Data.parse(result["data"])
    found = survey(read_manifest(clips), data)
    for piece in found.training + found.held_out:
        yield piece.read(data.fps)[: piece.bucket.frames]


def _distances(clips: Path, out: Path, results: dict[str, Any], features: Features) -> None:
    real = torch.cat([features(video) for video in _real(clips, next(iter(results.values())))])
    with bar("Features", len(results)) as advance:
        for name, result in results.items():
            files = sorted((out / name / "videos").glob("*.mp4"))
            made = [features(read_video(file, *result["video"])) for file in files]
            result["distance"] = frechet(torch.cat(made), real)
            advance()


def study(
    clips: Path, out: Path, scale: Scale, only: list[str], features: str | None
) -> dict[str, Any]:
    """Train the runs that `out` lacks, or those named in `only`, and summarise all results."""
    if unknown := sorted(set(only) - set(NAMES)):
        raise ValueError(f"unknown run {unknown[0]!r}; the runs are {', '.join(NAMES)}")
    read_manifest(clips)
    network = None if features is None else load_features(features)
    results = {}
    for name in NAMES:
        if not (out / name / RESULTS).exists() and name in (only or NAMES):
            run_one(clips, out, name, scale)
        if (out / name / RESULTS).exists():
            results[name] = read_json(out / name / RESULTS, *_RUN_FORMAT)
            if results[name]["scale"] != scale._asdict():
                raise ValueError(f"{out / name} was made with {results[name]['scale']}")
    if network is not None:
        _distances(clips, out, results, network)
    arms = {}
    for arm in _ATTENTION:
        if own := [result for name, result in results.items() if name.startswith(arm)]:
            losses = [result["loss"] for result in own]
            arms[arm] = {"loss": fmean(losses), "spread": max(losses) - min(losses)}
    summary = {"features": features, "arms": arms, "runs": results}
    write_json(out / RESULTS, *_FORMAT, summary)
    return summary

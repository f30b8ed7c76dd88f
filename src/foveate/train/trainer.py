"""The training job: start or resume a run, take its steps, and leave a model."""

import dataclasses
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

import filelock
import torch

from foveate import runs
from foveate.data.clips import encode_clips, fit_codec
from foveate.data.codec import Codec
from foveate.data.manifest import Clip, read_manifest
from foveate.devices import best_device, compute_dtype
from foveate.files import replacing
from foveate.models import wan
from foveate.models.handle import apply
from foveate.models.step import make_optimizer, train_step
from foveate.ops.backends import resolve
from foveate.progress import bar, say
from foveate.runs import Recipe, Schedule
from foveate.sparsity.config import Config
from foveate.train import checkpoint
from foveate.train.batches import Batches
from foveate.train.metrics import Metrics
from foveate.train.presets import PRESETS, find_preset

_STEPS_PER_LINE = 20
_SECONDS_PER_CHECKPOINT = 300
_WARM_UP_STEPS = 50
_PROMPTS = 16


def train(
    source: Path,
    run: Path,
    attention: Config,
    preset: str | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> None:
    """Train `preset` on the clips of `source`. An unfinished `run` is resumed."""
    device = best_device()
    preset = find_preset(preset, device)
    resolve(attention.backend, device, compute_dtype(device), PRESETS[preset].head_dim)
    clips = read_manifest(source)
    recipe = Recipe(
        preset=preset,
        seed=seed,
        schedule=_stretched(PRESETS[preset].schedule, steps),
        attention=attention,
        clips=_digest(source if source.is_dir() else source.parent, clips),
        prompts=list(dict.fromkeys(clip.caption for clip in clips))[:_PROMPTS],
    )
    run.mkdir(parents=True, exist_ok=True)
    if not (run / runs.RECIPE).exists() and any(not f.name.startswith(".") for f in run.iterdir()):
        raise FileExistsError(f"{run} holds other files and is not a run; choose another folder")
    try:
        with filelock.FileLock(run / ".lock", timeout=0):
            if (run / runs.CHECKPOINT).exists() or (run / runs.TRANSFORMER).exists():
                recipe = _resumed(run, recipe, steps)
            _train(run, recipe, clips, device)
    except filelock.Timeout:
        raise BlockingIOError(f"another process is training {run}") from None


def _stretched(schedule: Schedule, steps: int | None) -> Schedule:
    if steps is None:
        return schedule
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    short_steps = schedule.short_steps * steps // schedule.steps
    return dataclasses.replace(schedule, steps=steps, short_steps=short_steps)


def _digest(folder: Path, clips: list[Clip]) -> str:
    rows = [(Path(os.path.relpath(clip.path, folder)).as_posix(), clip.caption) for clip in clips]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _resumed(run: Path, asked: Recipe, steps: int | None) -> Recipe:
    stored = Recipe.load(run)
    if not (run / runs.CHECKPOINT).exists():
        raise FileExistsError(
            f"{run} has a model and no checkpoint to resume; choose another folder"
        )
    if stored.clips != asked.clips:
        raise ValueError(f"{run} was trained on other clips or captions; choose another folder")
    was, now = ({"model": r.preset, "seed": r.seed, **vars(r.attention)} for r in (stored, asked))
    for name in was:
        if was[name] != now[name]:
            raise ValueError(
                f"{run} was started with {name}={was[name]}, not {now[name]}; repeat its settings "
                "or choose another folder"
            )
    schedule = dataclasses.replace(stored.schedule, steps=steps or stored.schedule.steps)
    return dataclasses.replace(stored, schedule=schedule)


def _train(run: Path, recipe: Recipe, clips: list[Clip], device: torch.device) -> None:
    schedule = recipe.schedule
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(recipe.seed)
        model = PRESETS[recipe.preset].build().to(device)
    optimizer = make_optimizer(model, schedule.learning_rate)

    if (run / runs.CHECKPOINT).exists():
        done = checkpoint.load(run / runs.CHECKPOINT, model, optimizer)
        if done > schedule.steps:
            raise ValueError(f"{run} has taken {done} steps already, more than {schedule.steps}")
        say(f"{run} is at step {done} of {schedule.steps}")
        codec = Codec.load(run / runs.CODEC)
        recipe.save(run)
    else:
        done, codec = 0, fit_codec(clips, schedule.size)
        recipe.save(run)
        codec.save(run / runs.CODEC)

    if done < schedule.steps:
        batches = Batches(encode_clips(clips, schedule.size, codec), recipe.seed, device)
        if device.type == "cuda":
            wan.compile_blocks(model)
        _take_steps(run, recipe, model, optimizer, batches, done)
    with replacing(run / runs.TRANSFORMER) as draft:
        model.save_pretrained(draft)


def _rate(schedule: Schedule, step: int) -> float:
    """A short warm-up, a plateau, and a decay over the last third."""
    decay = 3 * (schedule.steps - step + 1) / schedule.steps
    return schedule.learning_rate * min(step / _WARM_UP_STEPS, 1.0, decay)


def _take_steps(
    run: Path,
    recipe: Recipe,
    model: Any,
    optimizer: torch.optim.Optimizer,
    batches: Batches,
    done: int,
) -> None:
    schedule, metrics = recipe.schedule, Metrics(run / runs.METRICS, done)
    short = min(schedule.short_steps, schedule.steps)
    phases = (
        (0, short, schedule.short_batch, schedule.short_frames, Config(dispatch="dense")),
        (short, schedule.steps, schedule.batch, schedule.frames, recipe.attention),
    )
    saved = time.monotonic()
    with bar("Training", schedule.steps, done) as advance:
        for first, last, size, frames, attention in phases:
            with apply(model, attention) as handle:
                for step in range(max(first, done) + 1, last + 1):
                    optimizer.param_groups[0]["lr"] = _rate(schedule, step)
                    batch = batches.draw(step, size, frames)
                    metrics.add(train_step(model, optimizer, *batch))
                    if step % _STEPS_PER_LINE and step != last:
                        advance()
                        continue
                    tokens = torch.Size(wan.grid_of(model, batch.clean)).numel()
                    loss = metrics.write(
                        step, tokens, "+".join(handle.report().backends) or "dense"
                    )
                    advance(f"loss {loss:.3f}, {tokens} tokens")
                    if step == schedule.steps or time.monotonic() - saved > _SECONDS_PER_CHECKPOINT:
                        _check_finite(model, step)
                        checkpoint.save(run / runs.CHECKPOINT, model, optimizer, step)
                        saved = time.monotonic()
    say(str(handle.report()))


def _check_finite(model: Any, step: int) -> None:
    if not torch.nn.utils.get_total_norm(model.parameters()).isfinite():
        raise FloatingPointError(
            f"the weights are not finite at step {step}; the last checkpoint is untouched"
        )

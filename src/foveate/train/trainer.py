"""The training job: start or resume a run, take its steps, and leave a model."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from foveate import ranks
from foveate.data import runs
from foveate.data.manifest import read_manifest
from foveate.data.runs import Recipe
from foveate.devices import best_device, compute_dtype
from foveate.distributed.transport import Transport
from foveate.files import remove_partial
from foveate.integrations.apply import apply
from foveate.ops.backends import BACKENDS, resolve
from foveate.progress import say
from foveate.train import checkpoint, corpus, weights
from foveate.train.loop import Attach, Loop
from foveate.train.objectives import objective_of
from foveate.train.settings import Given, Job, base_digest, new_job, resumed_job

_LOCK = ".lock"


def train(
    source: Path | None,
    run: Path,
    given: Given,
    attach: Attach | None = None,
    prompts: Sequence[str] = (),
) -> None:
    """Train on the clips of `source`, alone or under torchrun. A `run` that exists is resumed.

    With `prompts` it distils, and needs no clips.
    """
    if source is None and not prompts:
        raise ValueError("give a folder of clips, or --prompts to distil on")
    job = _job(run, given := {**given, "distil": True} if prompts else given)
    with ranks.launched(job.settings.timeout):
        device = best_device()
        resolve(BACKENDS[job.settings.attention.backend], device, compute_dtype(device), 128)
        clips = [] if source is None else read_manifest(source)
        attach = attach or functools.partial(apply, group=_sharing(job.settings.context))
        with _held(run):
            ranks.first(lambda: checkpoint.set_damaged_aside(run))
            job, last = _job(run, given), checkpoint.latest(run)  # it may have moved on meanwhile
            if last is not None:
                done, steps = checkpoint.read_progress(last).step, job.settings.steps
                if done > steps:
                    raise ValueError(f"{run} has taken {done} steps already, more than {steps}")
                say(f"{run} is at step {done} of {steps}")
            found = corpus.prepare(clips, run, job, last is not None, prompts)
            recipe = Recipe(
                **job._asdict(),
                video=found.main_bucket,
                prompts=found.prompts,
                base_digest=base_digest(job),
            )
            model = weights.build(job, found, device)
            objective = objective_of(job, found, device, attach)
            loop = Loop(run, recipe, found, model, attach, objective)
            ranks.first(lambda: recipe.save(run))
            loop.finish()


def _sharing(size: int) -> Any:
    """The `size` consecutive ranks that share this one's videos, or None if it is alone.

    They talk within the group of all ranks, as FSDP does. Two communicators with transfers in
    flight at once could deadlock.
    """
    if ranks.count() % size:
        raise ValueError(f"context={size} must divide the number of processes, {ranks.count()}")
    return Transport.of(ranks.everyone(), size) if size > 1 else None


def _job(run: Path, given: Given) -> Job:
    if checkpoint.latest(run) is not None:
        return resumed_job(run, given)
    begun = (run / _LOCK).exists() or (run / runs.RECIPE).exists()
    if run.is_file() or (not begun and any(run.glob("[!.]*"))):
        raise FileExistsError(f"{run} holds other files and is not a run; choose another folder")
    if any((run / name).exists() for name in (runs.TRANSFORMER, runs.LORA)):
        raise FileExistsError(
            f"{run} has a model and no checkpoint to resume; choose another folder"
        )
    return new_job(given)


@contextmanager
def _held(run: Path) -> Iterator[None]:
    """The first rank holds the run's lock. The system frees it if that process dies."""
    lock = filelock.FileLock(run / _LOCK, timeout=0)

    def take() -> None:
        run.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(f"another process is training {run}") from None
        for folder in (run, run / runs.CHECKPOINTS, run / runs.SAMPLES):
            remove_partial(folder)

    ranks.first(take)
    try:
        yield
    finally:
        lock.release()

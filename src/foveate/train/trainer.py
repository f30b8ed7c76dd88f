"""The training job: start or resume a run, take its steps, and leave a model."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveate import ranks
from foveate.data.manifest import read_manifest
from foveate.data.runs import Recipe
from foveate.devices import best_device, compute_dtype
from foveate.distributed.transport import Transport
from foveate.integrations.apply import apply
from foveate.ops.backends import BACKENDS, resolve
from foveate.pipelines import spec_for
from foveate.train import checkpoint, corpus, folders, weights
from foveate.train.export import export
from foveate.train.loop import Attach, Loop
from foveate.train.objectives import objective_of
from foveate.train.settings import Given, Job, base_digest, new_job, resumed_job
from foveate.train.trajectories import Prompt


def train(
    source: Path | None,
    run: Path,
    given: Given,
    attach: Attach | None = None,
    prompts: Sequence[str] = (),
    images: Path | None = None,
) -> None:
    """Train on the clips of `source`, alone or under torchrun. A `run` that exists is resumed.

    With `prompts`, or a folder or manifest of captioned `images`, it distils and needs no clips.
    """
    requests = [*map(Prompt, prompts), *(_with_images(images) if images else ())]
    if source is None and not requests:
        raise ValueError("give a folder of clips, or --prompts or --images to distil on")
    job = _job(run, given := {**given, "distil": True} if requests else given)
    if source is not None and not job.follows_spec:
        spec_for(job.pipeline)  # which says why, unless the reason is the following one
        raise ValueError("--pipeline and --argument are for distilling without clips")
    with ranks.launched(job.settings.timeout):
        device = best_device()
        resolve(BACKENDS[job.settings.attention.backend], device, compute_dtype(device), 128)
        if ranks.joined() and job.settings.moves_weights:
            raise ValueError(
                "under torchrun the weights are sharded over the GPUs, and cannot be stored in FP8 "
                "or on the host; leave out --fp8 and --offload all"
            )
        clips = [] if source is None else read_manifest(source)
        attach = attach or functools.partial(apply, group=_sharing(job.settings.context))
        with folders.held(run):
            job = _job(run, given)  # it may have moved on meanwhile
            folders.say_progress(run, job.settings.steps)
            found = corpus.prepare(clips, run, job, checkpoint.latest(run) is not None, requests)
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
            export(run, model, loop.handle, job.known_model().model_class, job.settings)


def _with_images(source: Path) -> list[Prompt]:
    listed = read_manifest(source)
    if videos := [clip.path for clip in listed if not clip.is_image]:
        raise ValueError(f"--images takes pictures alone, and {videos[0]} is not one")
    return [Prompt(clip.caption, clip.path) for clip in listed]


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
    folders.check_free(run)
    return new_job(given)

"""Distillation's data: a job's requests, which the dense model samples while it is recorded."""

import functools
import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from foveate.data import parts, pictures, runs
from foveate.data.cache import Cache
from foveate.data.clips import shared_out
from foveate.data.manifest import VIDEO_SUFFIXES
from foveate.devices import best_device, compute_dtype
from foveate.generate.loading import load_requests
from foveate.generate.subjects import Subject
from foveate.pipelines.sources import find_pipeline
from foveate.pipelines.spec import SLOTS
from foveate.train.recording import Recording, record
from foveate.train.settings import Job

SAMPLING = "Sampling with dense attention"
_PROMPTS_PER_HELD_OUT = 10


class Prompt(NamedTuple):
    """`image` is the first frame, for an image-to-video model."""

    text: str
    image: Path | None = None


def first_seed(seed: int) -> int:
    """The seed of a job's first video. It is far from the seeds that people compare with."""
    return 2**32 * (1 + seed % 2**30)


def held_out_count(prompts: int, most: int) -> int:
    return min(most, prompts // _PROMPTS_PER_HELD_OUT)


def requests_for(prompts: Sequence[Prompt], settings: runs.Settings) -> list[dict[str, Any]]:
    """Each prompt's videos in turn, as the fields of a `Request` that the job sets."""
    repeated = (prompt for prompt in prompts for _ in range(settings.sampling.videos))
    return [
        settings.sampling.request_fields()
        | {"prompt": text, "seed": seed}
        | ({"image": str(image)} if image else {})
        for seed, (text, image) in enumerate(repeated, first_seed(settings.seed))
    ]


def recordings(requests: Sequence[Mapping[str, Any]], job: Job, cache: Cache) -> list[Recording]:
    """A recording for each request. The pipeline loads only if the cache lacks one."""
    settings, sampling, known = job.settings, job.settings.sampling, job.known_model()
    values = (Path(each.partition("=")[2]) for each in sampling.arguments)
    # Only pictures and videos are read as files. Other values may be too long to be a path.
    files = (
        path for path in values if path.suffix.lower() in (*pictures.SUFFIXES, *VIDEO_SUFFIXES)
    )
    facts = _model_facts(job), [cache.content(file) for file in files if file.is_file()]

    @functools.cache
    def subject() -> Subject:
        options = sampling.model_dump(include={"pipeline", "scheduler", "shift"})
        options |= {"argument": sampling.arguments, "fp8": settings.fp8}
        return load_requests(settings.model, requests, **options)

    def sample(number: int) -> Mapping[str, Any]:
        model = getattr(subject().pipeline, SLOTS[settings.transformer - 1])
        denoise = subject().cases[number].run_alone
        return record(model, known, denoise, requests[number]["seed"])

    def recording(number: int) -> Recording:
        request = dict(requests[number])
        image = cache.content(Path(request.pop("image"))) if "image" in request else None
        return Recording(cache.entry((facts, request, image), functools.partial(sample, number)))

    found = shared_out(SAMPLING, [*range(len(requests))], recording)
    subject.cache_clear()
    gc.collect()  # hooks tie a pipeline's models into cycles, and training needs their memory
    return found


def _model_facts(job: Job) -> tuple[object, ...]:
    """All that a recording depends on, beside its request."""
    settings, model = job.settings, runs.find_model(job.settings.model)
    files = [*filter(None, [model.lora]), *Path(*job.start()).glob("*.safetensors")]
    if job.pipeline is not None:
        folders = (Path(job.pipeline, part) for part in find_pipeline(job.pipeline)[1])
        files += [file for folder in folders for file in folder.glob("*") if file.is_file()]
    defaults = model.recipe and (model.recipe.video, model.recipe.settings.sampling)
    # A model on the hub has no files here, and is told by its name.
    weights = parts.identity(files) or job.base
    precision = settings.fp8, compute_dtype(best_device())
    return "with outputs", weights, defaults, settings.transformer, settings.sampling, precision

"""Gathers a run's figures and videos for its page."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from foveate.data import runs
from foveate.files import prepare_output
from foveate.generate import compare, gaze
from foveate.generate.loading import load_sampler, load_subject, loaded_subject, own_prompts
from foveate.generate.requests import Request
from foveate.generate.samplers import Sampler
from foveate.generate.subjects import Subject
from foveate.report.gaze import Gaze, Point
from foveate.report.page import write_page
from foveate.runtime.model import Variant
from foveate.train.metrics import read_metrics


def write_report(
    run: Path,
    out: Path,
    compared: Path | None = None,
    points: Sequence[Point] = (),
    image: str | None = None,
    last_image: str | None = None,
) -> None:
    """`compared` is a folder from `compare`. Without one, two captions are compared."""
    if not runs.is_run(run):
        raise FileNotFoundError(f"{run} is not a run: it has no {runs.RECIPE}")
    results = None if compared is None else compare.load(compared)
    image = image if results is None else results["videos"][0].get("image")
    prepare_output(out)
    model, sampler = runs.find_model(str(run)), None
    if model.sampling.follows_spec(model.pipeline):
        sampler = load_sampler(str(run), image=image is not None)
    elif points:  # where such a pipeline's tokens lie in the picture is not known
        raise ValueError("--query is only for runs of Wan, HunyuanVideo and CogVideoX pipelines")
    if compared is None or results is None:
        subject = _two_captions(run, sampler, {"image": image, "last_image": last_image})
        compared = run / runs.COMPARISON
        results = compare.compare_subject(subject, subject.config, Variant(), compared)
    gazes: Sequence[Gaze] = ()
    if sampler is not None:
        row = results["videos"][0]
        first = sampler.request(**{f.name: row.get(f.name) for f in dataclasses.fields(Request)})
        gazes = gaze.look(sampler, first, points or gaze.default_points(first))
    videos, lines = compare.shown_videos(compared, results), read_metrics(run / runs.METRICS)
    write_page(out, run.resolve().name, results, videos, lines, gazes)


def _two_captions(run: Path, sampler: Sampler | None, pictures: dict[str, str | None]) -> Subject:
    """Requests for the run's first two captions. Without a `sampler`, this loads the run."""
    prompts = own_prompts(str(run))[:2]
    video = {name: path for name, path in pictures.items() if path is not None}
    if sampler is None:
        return load_subject(str(run), prompts, 0, video)
    requests = [sampler.request(prompt=x, seed=seed, **video) for seed, x in enumerate(prompts)]
    return loaded_subject(sampler, requests)

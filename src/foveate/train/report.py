"""Gathers a run's figures and videos for its page."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from foveate.data import runs
from foveate.files import prepare_output
from foveate.generate import compare, gaze
from foveate.generate.loading import load_sampler, load_subject, loaded_subject, own_prompts
from foveate.generate.requests import Request
from foveate.report.gaze import Point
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
    if not (model := runs.find_model(str(run))).sampling.follows_spec(model.pipeline):
        if points:
            raise ValueError(
                "--query is only for runs of Wan, HunyuanVideo and CogVideoX pipelines"
            )
        pictures = {"image": image, "last_image": last_image}
        return _write_without_gaze(run, out, compared, pictures)
    sampler = load_sampler(str(run), image=image is not None)
    if compared is None or results is None:
        prompts, compared = enumerate(sampler.prompts[:2]), run / runs.COMPARISON
        pictures = {"image": image, "last_image": last_image}
        requests = [sampler.request(prompt=text, seed=seed, **pictures) for seed, text in prompts]
        subject = loaded_subject(sampler, requests)
        results = compare.compare_subject(subject, sampler.attention, Variant(), compared)
    rows, lines = results["videos"], read_metrics(run / runs.METRICS)
    first = sampler.request(**{f.name: rows[0].get(f.name) for f in dataclasses.fields(Request)})
    videos = compare.shown_videos(compared, results)
    gazes = gaze.look(sampler, first, points or gaze.default_points(first))
    write_page(out, run.resolve().name, results, videos, lines, gazes)


def _write_without_gaze(
    run: Path, out: Path, compared: Path | None, pictures: dict[str, str | None]
) -> None:
    """For a pipeline that diffusers loads whole, whose tokens' places in pixels are not known."""
    if compared is None:
        video = {name: path for name, path in pictures.items() if path is not None}
        subject = load_subject(str(run), own_prompts(str(run))[:2], 0, video)
        compared = run / runs.COMPARISON
        compare.compare_subject(subject, subject.config, Variant(), compared)
    results, lines = compare.load(compared), read_metrics(run / runs.METRICS)
    write_page(out, run.resolve().name, results, compare.shown_videos(compared, results), lines, ())

"""The same requests with dense attention and with Foveate: time, fidelity and both videos."""

import contextlib
import dataclasses
import functools
import json
import math
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from foveate import ranks
from foveate.data.video import write_video
from foveate.devices import best_device, device_name
from foveate.fidelity import psnr, ssim
from foveate.files import check_writable, read_json, remove_partial, write_json, write_text
from foveate.generate.prompts import video_name
from foveate.generate.subjects import Case, Decode, Subject, of_pipeline
from foveate.integrations.apply import calibrated
from foveate.integrations.spec import ModelSpec
from foveate.policy.config import Config, changed
from foveate.progress import bar, say
from foveate.report.page import write_page
from foveate.runtime.calibration import Calibration
from foveate.runtime.model import Variant

RESULTS, PAGE, _PROMPTS = "compare.json", "compare.html", "prompts.json"
_SIDES = "dense", "foveate"
_MOST_SHOWN = 6
_FORMAT = "foveate-compare", 1
_MEANS = (
    *("dense_seconds", "seconds", "psnr", "ssim", "keep", "work", "predicted_error"),
    *("measured_error", "bytes_sent", "bytes_between_nodes", "dense_bytes_between_nodes"),
)


def compare(
    pipeline: object,
    requests: Sequence[Mapping[str, Any] | str],
    out: str | os.PathLike[str] = "compare",
    config: Config | str | os.PathLike[str] | None = None,
    *,
    decode: Decode | None = None,
    fps: float = 16,
    spec: ModelSpec | None = None,
    calibration: Calibration | str | os.PathLike[str] | None = None,
    fast_decode: bool = False,
    **settings: object,
) -> dict[str, Any]:
    """Make each video with the pipeline as it is and with Foveate, and return how they compare.

    Args:
        requests: prompts, or the arguments of pipeline calls. One without a generator is seeded
            with its place in the list.
        out: the folder for the figures, the videos side by side, and a page that shows them.
        decode: turns one video's latents into uint8 `[frames, height, width, 3]`, in place of the
            pipeline's own decoding.
        fast_decode: as in `apply`, but for both videos.

    The other arguments are those of `apply`. An earlier `apply` is removed.
    """
    subject = of_pipeline(pipeline, requests, decode, config, spec, fps, fast_decode)
    chosen = calibrated(
        subject.config, calibration, settings, isinstance(config, str | os.PathLike)
    )
    return compare_subject(subject, *chosen, Path(out))


def _timed(case: Case) -> tuple[Tensor, float]:
    case.prepare()
    start = time.perf_counter()
    video = case.video()
    return video, time.perf_counter() - start


def _keep(dense: Tensor, fast: Tensor, paths: Sequence[Path], fps: float) -> tuple[float, float]:
    """Write both videos, side by side and then alone. Returns their PSNR and SSIM."""
    for path, video in zip(paths, (torch.cat([dense, fast], 2), dense, fast), strict=True):
        write_video(path, video, fps)
    pair = dense.to(best_device()), fast.to(best_device())
    return psnr(*pair), ssim(*pair)


def _prepare(folder: Path) -> None:
    """VBench would take what a killed comparison left in its folders for videos."""
    check_writable(folder)
    for own in (folder, *(folder / side for side in _SIDES)):
        remove_partial(own)


def _earlier_files(folder: Path) -> set[Path]:
    """The videos that the last comparison into `folder` wrote."""
    try:
        rows, names = load(folder)["videos"], json.loads((folder / _PROMPTS).read_text("utf-8"))
        both = {folder / Path(row["video"]).name for row in rows}
    except (OSError, KeyError, TypeError, ValueError):
        return set()  # there was none, or nobody can tell its files from the user's
    return both | {folder / side / Path(name).name for side in _SIDES for name in names}


def compare_subject(
    subject: Subject, attention: Config, variant: Variant, folder: Path
) -> dict[str, Any]:
    """Write a side-by-side video for each request, dense on the left, and return the results.

    Each side also goes into a folder of its own, under the name that VBench expects.
    A distilled model's dense side is the model that it was distilled from.
    PSNR is None for videos that are the same, and its mean is over the others.
    """
    ranks.first(lambda: _prepare(folder))
    stale, device, first = _earlier_files(folder), best_device(), subject.cases[0]
    reference = subject.original() if subject.original else subject

    def baseline() -> contextlib.AbstractContextManager[Any]:
        """The untouched model, or dense attention over the same ranks."""
        if ranks.count() == 1:
            return contextlib.nullcontext()
        placement = {"cluster": attention.cluster, "split_guidance": attention.split_guidance}
        return reference.accelerated(changed(Config(dispatch="dense"), **placement), Variant())

    # Kernels compile at first use, which is no part of either time.
    say("Warming up")
    with subject.accelerated(attention, variant), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Foveate's calibration")  # which is for other steps
        first.video(min(12, first.about["steps"] or 12))
    with baseline():
        reference.cases[0].video(min(4, first.about["steps"] or 4))

    rows: list[dict[str, Any]] = []
    names: dict[str, str] = {}
    for number, case in enumerate(subject.cases, 1):
        prompt, count = case.about["prompt"], f"{number}/{len(subject.cases)}"
        with bar(f"Dense and Foveate {count}", 2) as advance:
            with baseline() as plain:
                dense, dense_seconds = _timed(reference.cases[number - 1])
            advance()
            with subject.accelerated(attention, variant) as handle:
                fast, seconds = _timed(case)
            advance()
        name = f"{number:02}.mp4"
        single = video_name(prompt, list(names.values()).count(prompt))
        names[single] = prompt
        paths = folder / name, *(folder / side / single for side in _SIDES)
        stale -= set(paths)
        keep = functools.partial(_keep, dense, fast, paths, subject.fps)
        (decibels, similarity), report = ranks.first(keep), handle.report()
        before = plain.report().bytes_between_nodes if plain else 0
        sent = ranks.tally(report.bytes_sent, report.bytes_between_nodes, before)
        errors = [block.reuse_error for block in report.blocks if block.reuse_error]
        rows.append(
            {
                **case.about,
                "video": name,
                "dense_seconds": dense_seconds,
                "seconds": seconds,
                "psnr": decibels if math.isfinite(decibels) else None,
                "ssim": similarity,
                "keep": report.keep,
                "work": report.work,
                "bytes_sent": sent[0],
                "bytes_between_nodes": sent[1],
                "dense_bytes_between_nodes": sent[2],
                "predicted_error": fmean(error[0] for error in errors) if errors else None,
                "measured_error": fmean(error[1] for error in errors) if errors else None,
                "report": dataclasses.asdict(report),
            }
        )
    mean: dict[str, float | None] = {}
    for name in _MEANS:
        values = [row[name] for row in rows if row[name] is not None]
        mean[name] = fmean(values) if values else None
    results = {
        "device": device_name(device),
        "ranks": ranks.count(),
        "attention": dataclasses.asdict(attention),
        "mean": mean,
        "videos": rows,
    }
    ranks.first(lambda: _write(folder, results, names, stale))
    return results


def _write(folder: Path, results: dict[str, Any], names: dict[str, str], stale: set[Path]) -> None:
    write_json(folder / RESULTS, *_FORMAT, results)
    write_text(folder / _PROMPTS, json.dumps(names, indent=1) + "\n")
    write_page(folder / PAGE, "Comparison", results, shown_videos(folder, results), None, ())
    for path in stale:
        path.unlink(missing_ok=True)


def shown_videos(folder: Path, results: dict[str, Any]) -> list[bytes]:
    """The content of the first few videos, which are as many as a page has room for."""
    rows = results["videos"][:_MOST_SHOWN]
    return [(folder / Path(row["video"]).name).read_bytes() for row in rows]


def load(folder: Path) -> dict[str, Any]:
    if not (folder / RESULTS).is_file():
        raise FileNotFoundError(f"{folder} has no {RESULTS}, which `foveate compare` writes")
    return read_json(folder / RESULTS, *_FORMAT)

"""The same requests with dense attention and with Foveate: time, fidelity and both videos."""

import contextlib
import dataclasses
import functools
import json
import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from foveate import ranks
from foveate.data.video import write_video
from foveate.devices import device_name
from foveate.files import check_writable, read_json, write_json, write_text
from foveate.generate.fidelity import psnr, ssim
from foveate.generate.prompts import video_name
from foveate.generate.samplers import Request, Sampler
from foveate.policy.config import Config, changed

RESULTS = "compare.json"
_FORMAT = "foveate-compare", 1
_MEANS = (
    *("dense_seconds", "seconds", "psnr", "ssim", "keep", "work", "predicted_error"),
    *("measured_error", "bytes_sent", "bytes_between_nodes", "dense_bytes_between_nodes"),
)


def _timed(sampler: Sampler, request: Request, title: str) -> tuple[Tensor, float]:
    for caption in (request.prompt, request.negative_prompt):
        sampler.embed(caption)  # which keeps it, so that neither time includes it
    start = time.perf_counter()
    video = sampler(request, title)
    return video, time.perf_counter() - start


def compare(
    sampler: Sampler, requests: list[Request], attention: Config, folder: Path
) -> dict[str, Any]:
    """Write a side-by-side video for each request, dense on the left, and return the results.

    Each side also goes into a folder of its own, under the name that VBench expects.
    PSNR is None for videos that are the same, and its mean is over the others.
    """
    ranks.first(lambda: check_writable(folder))

    def baseline() -> contextlib.AbstractContextManager[Any]:
        """The untouched model, or dense attention over the same ranks."""
        if ranks.count() == 1:
            return contextlib.nullcontext()
        placement = {"cluster": attention.cluster, "split_guidance": attention.split_guidance}
        return sampler.accelerated(changed(Config(dispatch="dense"), **placement))

    # Kernels compile at first use, which is no part of either time.
    warm_up = dataclasses.replace(requests[0], steps=min(4, requests[0].steps))
    with baseline():
        sampler(warm_up, "Warming up dense")
    with sampler.accelerated(attention):
        sampler(
            dataclasses.replace(warm_up, steps=min(12, requests[0].steps)), "Warming up Foveate"
        )

    rows: list[dict[str, Any]] = []
    names: dict[str, str] = {}
    for number, request in enumerate(requests, 1):
        count = f"{number}/{len(requests)}"
        with baseline() as plain:
            dense, dense_seconds = _timed(sampler, request, f"Dense {count}")
        with sampler.accelerated(attention) as handle:
            fast, seconds = _timed(sampler, request, f"Foveate {count}")
        name = f"{number:02}.mp4"
        both = torch.cat([dense, fast], 2)
        single = video_name(request.prompt, list(names.values()).count(request.prompt))
        names[single] = request.prompt
        for path, video in ((name, both), (f"dense/{single}", dense), (f"foveate/{single}", fast)):
            ranks.first(functools.partial(write_video, folder / path, video, sampler.fps))
        pair = dense.to(sampler.device), fast.to(sampler.device)
        decibels, report = psnr(*pair), handle.report()
        before = plain.report().bytes_between_nodes if plain else 0
        sent = ranks.tally(report.bytes_sent, report.bytes_between_nodes, before)
        errors = [block.reuse_error for block in report.blocks if block.reuse_error]
        rows.append(
            {
                **dataclasses.asdict(request),
                "video": name,
                "dense_seconds": dense_seconds,
                "seconds": seconds,
                "psnr": decibels if math.isfinite(decibels) else None,
                "ssim": ssim(*pair),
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
        "device": device_name(sampler.device),
        "ranks": ranks.count(),
        "attention": dataclasses.asdict(attention),
        "mean": mean,
        "videos": rows,
    }
    ranks.first(lambda: write_json(folder / RESULTS, *_FORMAT, results))
    ranks.first(lambda: write_text(folder / "prompts.json", json.dumps(names, indent=1) + "\n"))
    return results


def load(folder: Path) -> dict[str, Any]:
    if not (folder / RESULTS).is_file():
        raise FileNotFoundError(f"{folder} has no {RESULTS}, which `foveate compare` writes")
    return read_json(folder / RESULTS, *_FORMAT)

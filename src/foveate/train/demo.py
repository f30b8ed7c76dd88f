"""The demo: train a small model, generate a video, compare with dense attention, and report."""

import time
from pathlib import Path
from statistics import median
from typing import Any

from foveate.data import runs
from foveate.data.encoders import Builtin
from foveate.data.manifest import CAPTIONS
from foveate.data.synthetic import render_clips
from foveate.data.video import write_video
from foveate.devices import best_device
from foveate.files import write_json
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_sampler
from foveate.generate.subjects import of_sampler
from foveate.policy.config import changed
from foveate.runtime.model import Variant
from foveate.train.metrics import read_metrics
from foveate.train.presets import default_preset, hurried
from foveate.train.report import write_report
from foveate.train.settings import Given, merged, new_job
from foveate.train.trainer import train

REPORT = "report.html"
SUMMARY = "demo.json"
SAMPLE = "sample.mp4"
_FORMAT = "foveate-demo", 1


def demo(clips: Path | None, out: Path, attention: Given, steps: int | None) -> dict[str, Any]:
    """Fill `out` with a run, a sample, a comparison and a report, and return a summary."""
    start, device, run = time.perf_counter(), best_device(), out / "run"
    preset = default_preset(device)
    # Sparse from its first long step, however few steps it is given.
    given = merged(hurried(preset, steps), {"attention": {**attention, "selector": "pooled"}})
    data = new_job(given).settings.data
    if clips is None:
        clips = out / "clips"
        if not (clips / CAPTIONS).exists():
            render_clips(
                clips, data.clip_frames or data.frames[-1], *data.sizes[0], Builtin.spec.usual().fps
            )
    train(clips, run, given)

    sampler = load_sampler(str(run))
    prompts = sampler.prompts[: 6 if device.type == "cuda" else 2]
    requests = [sampler.request(prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts)]
    with sampler.accelerated(sampler.attention):
        write_video(out / SAMPLE, sampler(requests[0]), sampler.fps)
    # Training forced sparse attention. At this size the policy may find dense faster.
    fastest = changed(sampler.attention, dispatch="auto", reuse=True)
    comparison = compare_subject(of_sampler(sampler, requests), fastest, Variant(), out / "compare")
    write_report(run, out / REPORT, out / "compare")

    lines = read_metrics(run / runs.METRICS)
    long = [line for line in lines if line["tokens"] == lines[-1]["tokens"]]
    training = {
        "preset": preset,
        "steps": lines[-1]["step"],
        "tokens": lines[-1]["tokens"],
        "attention": lines[-1]["attention"],
        "first_loss": lines[0]["loss"],
        "last_loss": median(line["loss"] for line in long[-5:]),
        "seconds_per_step": median(line["seconds_per_step"] for line in long),
    }
    report = {"seconds": time.perf_counter() - start, "training": training, "compare": comparison}
    write_json(out / SUMMARY, *_FORMAT, report)
    return report

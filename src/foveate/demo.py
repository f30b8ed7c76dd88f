"""The demo: train a small model, generate a video, and compare with dense attention."""

import time
from pathlib import Path
from statistics import median
from typing import Any

from foveate import runs
from foveate.data.synthetic import render_clips
from foveate.data.video import write_video
from foveate.devices import best_device
from foveate.files import write_json
from foveate.generate.compare import compare
from foveate.generate.samplers import load_sampler
from foveate.models.handle import apply
from foveate.sparsity.config import Config
from foveate.train.metrics import read_metrics
from foveate.train.presets import PRESETS, find_preset
from foveate.train.trainer import train

REPORT = "report.json"
SAMPLE = "sample.mp4"
_FORMAT = "foveate-demo", 1


def demo(clips: Path | None, out: Path, attention: Config, steps: int | None) -> dict[str, Any]:
    """Fill `out` with a run, a sample and a comparison, and return what its report holds."""
    start, device, run = time.perf_counter(), best_device(), out / "run"
    preset = find_preset(None, device)
    if clips is None:
        clips, size = out / "clips", PRESETS[preset].schedule
        if not (clips / "metadata.csv").exists():
            render_clips(clips, size.clip_frames, size.height, size.width, size.fps)
    train(clips, run, attention, preset, steps)

    sampler = load_sampler(str(run))
    prompts = sampler.prompts[: 6 if device.type == "cuda" else 2]
    requests = [sampler.request(prompt=prompt, seed=seed) for seed, prompt in enumerate(prompts)]
    with apply(sampler.pipeline, sampler.attention):
        write_video(out / SAMPLE, sampler(requests[0]), sampler.fps)
    comparison = compare(sampler, requests, sampler.attention, out / "compare")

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
    write_json(out / REPORT, *_FORMAT, report)
    return report

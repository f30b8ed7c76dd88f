"""The denoising loop of a Wan-shaped model at 720p, with reuse beside compiled dense attention.

    python tools/reuse_speed.py Wan-1.3B --schedule docs/curves.json
    python tools/reuse_speed.py Wan-14B --steps AAAFF

The weights are random, so the planner's decisions are replaced: by those that it made for the
trained model's first prompt, its blocks taken in turn, or by `--steps`. All else runs as usual.
"""

import argparse
import contextlib
import itertools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from diffusers import WanTransformer3DModel

import foveate
from foveate.bench.projection import find_shape
from foveate.devices import best_device, compute_dtype, device_name
from foveate.models import wan, weights
from foveate.models.kits import kit_for
from foveate.ops.dense import fastest_dense
from foveate.reuse.planner import Action, Decision, Track

_SAMPLING_STEPS = 40


class _Enough(Exception):
    pass


def step_seconds(pipeline: Any, size: Sequence[int], steps: int) -> list[float]:
    """Of the first `steps` guided steps."""
    device, clock = best_device(), []
    texts = torch.randn(2, 1, 512, 4096, device=device, dtype=compute_dtype(device))

    def tick(*_: object) -> dict[str, Any]:
        torch.zeros((), device=device).item()
        clock.append(time.perf_counter())
        if len(clock) > steps:
            raise _Enough
        return {}

    tick()
    request = dict(zip(("num_frames", "height", "width"), size, strict=True))
    request |= {"prompt_embeds": texts[0], "negative_prompt_embeds": texts[1]}
    with contextlib.suppress(_Enough), fastest_dense():
        pipeline(**request, num_inference_steps=_SAMPLING_STEPS, callback_on_step_end=tick)
    return [end - start for start, end in itertools.pairwise(clock)]


def replaying(
    pipeline: Any, size: Sequence[int], schedules: Sequence[str]
) -> tuple[list[float], Any]:
    blocks, real = len(pipeline.transformer.blocks), Track.decide
    steps = range(1, len(schedules[0]))
    marks = (schedules[block % len(schedules)][step] for step in steps for block in range(blocks))

    def decide(*arguments: Any) -> Decision:
        return real(*arguments)._replace(action=Action(next(marks)))

    with mock.patch.object(Track, "decide", decide), foveate.apply(pipeline) as handle:
        return step_seconds(pipeline, size, len(schedules[0])), handle.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--schedule", type=Path, help="results of reuse_curves.py")
    parser.add_argument("--steps", default="AAAF", help="A, F or . for each step")
    parser.add_argument("--dense-steps", type=int, default=3)
    parser.add_argument("--blocks", type=int)
    parser.add_argument("--size", type=int, nargs=3, default=(81, 720, 1280))
    given = parser.parse_args()
    schedules, shape, device = [given.steps], find_shape(given.model), best_device()
    if given.schedule:
        rows = json.loads(given.schedule.read_text())["rows"]
        schedules = next(row["schedule"] for row in rows if row["setting"] == "balanced")

    torch.set_default_dtype(compute_dtype(device))
    with device:
        sizes = {"num_attention_heads": shape.heads, "ffn_dim": shape.ffn_dim}
        model = WanTransformer3DModel(num_layers=given.blocks or shape.blocks, **sizes).eval()
    torch.set_default_dtype(torch.float32)
    pipeline = kit_for(None).denoiser({"transformer": model}, compute_dtype(device))
    pipeline.set_progress_bar_config(disable=True)
    if device.type == "cuda":
        weights.compile_blocks(wan.blocks(model))

    # One block is enough to compile everything.
    with mock.patch.dict(model._modules, blocks=model.blocks[:1]):
        step_seconds(pipeline, given.size, 1)
        replaying(pipeline, given.size, ["AAAF."])
    dense = fmean(step_seconds(pipeline, given.size, given.dense_steps))
    seconds, report = replaying(pipeline, given.size, schedules)
    print(f"{shape.name} on {device_name(device)}: a dense step takes {dense:.2f} s")
    print(f"With reuse, {report.work:.1%} of the work:", *(f"{each:.2f}" for each in seconds))
    print(f"In all {sum(seconds):.1f} s, {dense / fmean(seconds):.2f}×;", end=" ")
    print(f"the last step {dense / seconds[-1]:.2f}×. Cache: {report.cache}")
    if device.type == "cuda":
        print(f"Peak memory {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()

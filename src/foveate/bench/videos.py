"""The video benchmark: time, fidelity and memory, all from the same videos."""

import dataclasses
import datetime
import fnmatch
import functools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import ranks
from foveate.bench import curves
from foveate.bench.methods import (
    DISTILLED,
    EXACT,
    FOVEATE,
    PEERS,
    STEP_CACHES,
    Method,
    foveate_with,
    transformers_of,
)
from foveate.bench.other_attention import Excluded
from foveate.bench.suite import versions
from foveate.devices import best_device, device_name, synchronized_time
from foveate.fidelity import psnr, ssim
from foveate.files import prepare_output, write_json
from foveate.generate.subjects import Case, Subject
from foveate.ops.dense import fastest_dense
from foveate.pipelines.weights import compile_blocks
from foveate.policy.config import Config
from foveate.progress import say
from foveate.runtime.report import Report

_WARM_UP_STEPS = 4


def chosen_methods(patterns: Sequence[str], methods: Sequence[Method]) -> list[Method]:
    """Those whose names and settings match any of the `patterns`, or all."""
    for pattern in patterns:
        if not fnmatch.filter(map(str, methods), pattern):
            raise ValueError(
                f"no method matches {pattern!r}; they are {'; '.join(map(str, methods))}"
            )
    return [m for m in methods if any(fnmatch.fnmatch(str(m), p) for p in patterns or ["*"])]


class Made(NamedTuple):
    """A video on the CPU, the `latents` that it was decoded from, and its denoising's figures."""

    video: Tensor
    latents: Tensor
    figures: dict[str, Any]


class Bench:
    """Makes and measures videos. Every method gets the same compiled blocks, and cuDNN."""

    def __init__(self, subject: Subject, compiles: bool) -> None:
        self.pipeline, self.device = subject.pipeline, best_device()
        self.blocks_run = 0
        self._warm: list[object] = []
        for model in transformers_of(self.pipeline):
            kinds = model._repeated_blocks or model._no_split_modules
            blocks = [each for each in model.modules() if type(each).__name__ in kinds]
            if compiles:
                compile_blocks(blocks)
            for block in blocks:
                block.forward = self._counted(block.forward)

    def _counted(self, forward: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(forward)
        def counted(*args: object, **kwargs: object) -> object:
            self.blocks_run += 1
            return forward(*args, **kwargs)

        return counted

    def warm_up(self, case: Case, method: Method | None) -> None:
        """Compile what a method needs at this size, which is no part of its time."""
        ours = method is not None and method.name.startswith(FOVEATE)
        size = [case.about[side] for side in ("frames", "height", "width")]
        kind = FOVEATE if ours else method and method.name
        # With a distilled LoRA each tolerance is warmed up, since they may run different kernels.
        if (key := (size, str(method) if kind == DISTILLED else kind)) in self._warm:
            return
        self._warm.append(key)
        methods = [method]
        if ours:  # so that every kernel runs, however few the steps
            configs = Config(tolerance=1.0), Config(dispatch="sparse", reuse=True, tolerance=1.0)
            methods = [foveate_with(FOVEATE, "", config) for config in configs]
        for each in methods:
            self.make(case, each, _WARM_UP_STEPS)

    def make(self, case: Case, method: Method | None, steps: int | None = None) -> Made:
        """A video, which is dense if there is no `method`."""
        if method is not None and method.steps < 1 and steps is None:
            if not case.about.get("steps"):
                raise ValueError("the request does not say how many steps it takes")
            steps = max(1, round(method.steps * case.about["steps"]))
        on_gpu = self.device.type == "cuda"
        enabled = method.enabled(self.pipeline) if method else nullcontext()
        case.prepare()
        with enabled as active, fastest_dense():
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            self.blocks_run, start = 0, synchronized_time()
            latents = case.denoise(steps)
            figures: dict[str, Any] = {"seconds": synchronized_time() - start}
        figures["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
        figures["blocks_run"] = self.blocks_run
        if isinstance(active, Excluded):
            figures["excluded_seconds"] = active.seconds
            figures["seconds"] -= active.seconds
        elif active is not None:
            figures |= self.reported(active.report())
        return Made(case.decode(latents).cpu(), torch.as_tensor(latents).float().cpu(), figures)

    def reported(self, report: Report) -> dict[str, Any]:
        if report.request is None:
            return {}
        request = dataclasses.asdict(report.request)
        return {"work": report.work, "cache": report.cache, "request": request}

    def row(self, case: Case, method: Method, dense: Made) -> dict[str, Any]:
        try:
            self.warm_up(case, method)
            video, latents, figures = self.make(case, method)
        except Exception as error:
            if method.name not in (*PEERS, EXACT):
                raise
            return {"not_applicable": f"{type(error).__name__}: {error}"[:200]}
        if method.name in STEP_CACHES and figures["blocks_run"] == dense.figures["blocks_run"]:
            return {"not_applicable": "it skipped nothing"}
        pair = dense.video.to(self.device), video.to(self.device)
        decibels = psnr(*pair)
        figures |= {f"dense_{name}": value for name, value in dense.figures.items()}
        return {
            "psnr": decibels if math.isfinite(decibels) else None,
            "ssim": ssim(*pair),
            "error": float(latents.dist(dense.latents) / dense.latents.norm()),
            **figures,
        }


def run(
    load: Callable[[], Subject],
    about: dict[str, Any],
    methods: Sequence[Method],
    out: Path,
    make_bench: Callable[[Subject, bool], Bench] = Bench,
) -> dict[str, Any]:
    """Add the rows that `out` lacks, and write it after each. `about` says what is measured.

    A request's dense video is made again on resuming, so each ratio is of one run.
    """
    ranks.first(lambda: prepare_output(out))
    about = {**about, "device": device_name(best_device())}
    results = curves.load(out) if out.exists() else {**about, "rows": []}
    if other := [name for name in about if results.get(name) != about[name]]:
        raise ValueError(f"{out} was made with another {other[0]}; give another --out")
    results |= {"date": datetime.date.today().isoformat()}
    results["software"] = versions("triton", "diffusers", "cache-dit", "comfy-kitchen")
    done = {(row["method"], row["setting"], row["prompt"]) for row in results["rows"]}
    subject = load()
    bench = make_bench(subject, about["compiled"])
    for case in subject.cases:
        prompt = case.about["label"]
        if not (left := [each for each in methods if (*each[:2], prompt) not in done]):
            continue
        bench.warm_up(case, None)
        dense = bench.make(case, None)
        say(f"{prompt}, dense: {dense.figures['seconds']:.2f} s")
        for method in left:
            row = {"method": method.name, "setting": method.setting, "prompt": prompt}
            results["rows"].append(row := row | bench.row(case, method, dense))
            ranks.first(lambda: write_json(out, *curves.FORMAT, results))
            (point,) = curves.points([row])
            say(f"{prompt}, {method}: {point}")
    return results

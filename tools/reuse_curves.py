"""Fidelity against work in generation: Foveate's presets, and four simpler ways to do less.

    python tools/reuse_curves.py MODEL --prompts 10 11 12 13 14 15 --out curves.json
    python tools/reuse_curves.py --show curves.json --plot curves.png

Prompts are numbers of the run's captions. For sparsity alone the dispatcher's table of speeds is
set aside, as if the model were wide enough for selection at every step to pay. It is also set
aside for the rows with a smaller cache.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import foveate
from foveate.devices import device_name
from foveate.files import read_json, write_json
from foveate.generate.fidelity import psnr, ssim
from foveate.generate.samplers import Request, Sampler, load_sampler
from foveate.ops.dense import dense_attention, dense_state
from foveate.ops.order import cube_order
from foveate.ops.state import State, merge
from foveate.sparsity import table

_FORMAT = "foveate-curves", 1
_PARTS, _OLDEST = 8, 8
_SMALLER = "Foveate with a smaller cache"
Way = Callable[[Sampler, Request], tuple[Tensor, dict[str, Any]]]


def with_foveate(**settings: Any) -> Way:
    def run(sampler: Sampler, request: Request) -> tuple[Tensor, dict[str, Any]]:
        anywhere = mock.patch.object(table, "costs", lambda _: table.Costs(0.7))
        speeds = anywhere if settings.get("reuse") is False else contextlib.nullcontext()
        with speeds, foveate.apply(sampler.pipeline, **settings) as handle:
            video = sampler(request)
        blocks = (report := handle.report()).blocks
        errors = [block.reuse_error for block in blocks if block.reuse_error]
        return video, {
            "work": report.work,
            "cache": report.cache,
            "schedule": [block.schedule for block in blocks],
            "stretch": blocks[0].stretch,
            "errors": [fmean(each) for each in zip(*errors, strict=True)],
        }

    return run


def fewer_steps(steps: int) -> Way:
    return lambda sampler, request: (
        sampler(dataclasses.replace(request, steps=steps)),
        {"work": steps / request.steps},
    )


Attend = Callable[[dict[Any, Any], int, float, Tensor, Tensor, Tensor], tuple[Tensor, float]]
"""From a block's cache for a branch, the step, its noise level, q, k and v: output and work."""


def replacing_attention(attend: Attend) -> Way:
    def run(sampler: Sampler, request: Request) -> tuple[Tensor, dict[str, Any]]:
        works: list[float] = []

        def call(caches: Iterator[tuple[int, dict[Any, Any]]], *inputs: Tensor) -> Tensor:
            number, cache = next(caches)
            noise = float(sampler.pipeline.scheduler.sigmas[number // 2])
            out, work = attend(cache, number // 2, noise, *inputs)
            works.append(work)
            return out.to(inputs[0].dtype).flatten(2)

        with foveate.apply(sampler.pipeline, dispatch="dense") as handle:
            for processor in handle._patches[""].engine.processors:
                processor.attend = functools.partial(call, enumerate(itertools.cycle([{}, {}])))
            return sampler(request), {"work": fmean(works)}

    return run


def extrapolation(first: int, period: int) -> Way:
    """Dense in the `first` steps and then at every `period`; between, linear in the noise level."""

    def attend(cache: Any, step: int, noise: float, *inputs: Tensor) -> tuple[Tensor, float]:
        if step < first or (step - first + 1) % period == 0:
            cache["older"], cache["last"] = cache.get("last"), (noise, dense_attention(*inputs))
            return cache["last"][1], 1.0
        (then, older), (since, last) = cache["older"], cache["last"]
        return older.float().lerp(last.float(), (noise - then) / (since - then)), 0.0

    return replacing_attention(attend)


def ditango(grid: tuple[int, int, int], first: int, tolerance: float) -> Way:
    """Eight partitions, each its own group, decided from the present step's local drift.

    They are cut from the token order that suits these models, which halves the frame first.
    """
    order = cube_order(grid, 16)

    def attend(cache: Any, step: int, noise: float, *inputs: Tensor) -> tuple[Tensor, float]:
        rows = cache.setdefault("rows", order).to(inputs[0].device)
        cache["rows"], parts = rows, torch.arange(_PARTS, device=rows.device)
        q, k, v = (x[0, rows].unflatten(0, (_PARTS, -1)) for x in inputs)
        local, due = dense_state(q, k, v), list(range(1, _PARTS))
        if step >= first:
            drifts = torch.stack([(local.out - cache[far][1]).norm() for far in due])
            errors = (cache["weights"] * drifts / local.out.norm()).tolist()
            due = [f for f in due if errors[f - 1] > tolerance or step - cache[f][2] >= _OLDEST]
        for far in due:
            cache[far] = dense_state(q, k[parts ^ far], v[parts ^ far]), local.out, step
        states = [cache[far][0] for far in range(1, _PARTS)]
        out, lse = merge(State(local.out.float(), local.lse), *states)
        if len(due) == _PARTS - 1:
            shares = [((each.lse - lse).exp()[..., None] * each.out).norm() for each in states]
            cache["weights"] = torch.stack(shares) / out.norm()
        whole = torch.empty_like(out.flatten(0, 1)).index_copy_(0, rows, out.flatten(0, 1))
        return whole[None], (1 + len(due)) / _PARTS

    return replacing_attention(attend)


def all_ways(grid: tuple[int, int, int]) -> dict[tuple[str, str], Way]:
    ways = {
        ("Foveate", name): with_foveate(tolerance=name) for name in ("careful", "balanced", "fast")
    }
    for name, gib in (
        ("8 bits", 0.4),
        ("8 bits, part on the host", 0.25),
        ("no extrapolation", 0.2),
    ):
        ways[_SMALLER, name] = with_foveate(
            dispatch="sparse", reuse=True, cache_gib=gib, offload_gib=gib * ("host" in name)
        )
    for first, period in ((3, 8), (5, 8), (7, 12), (5, 6), (5, 4), (5, 3)):
        ways["extrapolation", f"{first} first, then every {period}"] = extrapolation(first, period)
    for first, tolerance in ((2, 0.2), (3, 0.06), (3, 0.02)):
        ways["DiTango alone", f"{first} first, {tolerance}"] = ditango(grid, first, tolerance)
    for tolerance in (0.035, 0.07, 0.2):
        ways["sparsity alone", f"{tolerance}"] = with_foveate(reuse=False, tolerance=tolerance)
    ways["sparsity alone", "every step"] = with_foveate(dispatch="sparse", keep=0.1)
    for steps in (8, 12, 18):
        ways["fewer steps", f"{steps}"] = fewer_steps(steps)
    return ways


def measure(sampler: Sampler, prompt: int, only: str) -> Iterator[dict[str, Any]]:
    request = sampler.request(prompt=sampler.prompts[prompt], seed=prompt)
    _, *sizes = sampler.encoder.latents.shape(request.frames, request.height, request.width)
    grid, dense = (sizes[0], sizes[1] // 2, sizes[2] // 2), sampler(request).to(sampler.device)
    for (method, setting), way in all_ways(grid).items():
        if not method.startswith(only):
            continue
        video, found = way(sampler, request)
        pair = dense, video.to(sampler.device)
        row = {"method": method, "setting": setting, "prompt": prompt, "grid": grid}
        yield row | {"psnr": psnr(*pair), "ssim": ssim(*pair), **found}


def means(rows: list[dict[str, Any]]) -> dict[tuple[str, str], dict[str, float]]:
    found = {}
    for key in dict.fromkeys((row["method"], row["setting"]) for row in rows):
        own = [row for row in rows if (row["method"], row["setting"]) == key]
        found[key] = {name: fmean(row[name] for row in own) for name in ("work", "psnr", "ssim")}
        found[key]["lowest"] = min(row["psnr"] for row in own)
    return found


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    """Each method's best settings: those that no other of its settings beats on both counts."""
    from matplotlib.figure import Figure

    figure, found = Figure((7, 4.2), layout="constrained"), means(rows)
    axes = figure.subplots()
    for method in dict.fromkeys(method for method, _ in found if method != _SMALLER):
        points = sorted(
            (100 * x["work"], x["psnr"], s) for (m, s), x in found.items() if m == method
        )
        best = [p for i, p in enumerate(points) if all(p[1] > q[1] for q in points[:i])]
        ours = method == "Foveate"
        axes.plot(*list(zip(*best, strict=True))[:2], "o-", label=method, linewidth=1 + 2 * ours)
        for work, decibels, setting in best if ours else ():
            axes.annotate(
                setting, (work, decibels), (-6, 6), textcoords="offset points", ha="right"
            )
    axes.set(
        xlabel="attention's work, % of dense", ylabel="PSNR to the dense video, dB", xlim=(5, 60)
    )
    axes.margins(y=0.1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--prompts", type=int, nargs="+", default=range(10, 16))
    parser.add_argument("--only", default="", help="the methods whose names start so")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--show", type=Path, nargs="+", help="stored results, instead of a model")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    if given.show:
        stored = [read_json(path, *_FORMAT) for path in given.show]
        results = {**stored[0], "rows": [row for each in stored for row in each["rows"]]}
    else:
        sampler = load_sampler(given.model)
        rows = [row for prompt in given.prompts for row in measure(sampler, prompt, given.only)]
        results = {"device": device_name(sampler.device), "rows": rows}
    if given.out:
        write_json(given.out, *_FORMAT, results)
    if given.plot:
        draw(results["rows"], given.plot)
    for (method, setting), mean in means(results["rows"]).items():
        figures = "{work:6.1%} {psnr:5.1f} dB (lowest {lowest:.1f}), SSIM {ssim:.4f}".format(**mean)
        print(f"{method:30} {setting:24} {figures}")


if __name__ == "__main__":
    main()

"""Which cases a benchmark runs, and the file that stores its results."""

import datetime
import importlib.metadata
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from foveate.bench import timing
from foveate.bench.contenders import Inputs
from foveate.bench.operator import add_stages, run_case
from foveate.devices import best_device, compute_dtype, device_name, milliseconds
from foveate.files import prepare_output, read_json, write_json
from foveate.kernels import GROUP
from foveate.ops.attention import check_share
from foveate.ops.order import Grid
from foveate.progress import bar, say
from foveate.version import __version__

if TYPE_CHECKING:
    from foveate.generate.samplers import Sampler

_FORMAT = "foveate-bench", 1
WAN_720P = (21, 45, 80)


class Job(NamedTuple):
    grid: Grid
    keeps: tuple[float, ...] = (0.1,)
    heads: int = 12
    head_dim: int = 128
    trained: bool = False


def sweep(trained: bool) -> list[Job]:
    """Lengths from 16k to 520k tokens, keep ratios from 0.02 to 0.3, and two head sizes."""
    jobs = [
        Job(WAN_720P, (0.1, 0.02, 0.05, 0.3)),
        Job(WAN_720P, head_dim=64),
        Job((32, 16, 32)),
        Job((21, 30, 52)),
        Job((41, 45, 80)),
        Job((65, 80, 100), (0.05,)),
    ]
    if trained:
        jobs[1:1] = [Job(WAN_720P, trained=True), Job((32, 16, 32), trained=True)]
    return jobs


def run(
    jobs: list[Job], step: Job | None, peers: bool, sampler: "Sampler | None", out: Path
) -> dict[str, Any]:
    """Run `jobs`, and a training step at the grid of `step`. `out` is rewritten after each."""
    for job in jobs:
        if math.prod(job.grid) < GROUP:
            raise ValueError(f"a grid needs at least {GROUP} tokens, and {job.grid} has fewer")
        for keep in job.keeps:
            check_share("keep", keep)
    prepare_output(out)
    device = best_device()
    results: dict[str, Any] = {
        "date": datetime.date.today().isoformat(),
        "device": device_name(device),
        "dtype": str(compute_dtype(device)).removeprefix("torch."),
        "software": versions("triton", "fastvideo-kernel"),
        "cases": [],
        "steps": [],
    }
    with bar("Benchmark", len(jobs) + (step is not None)) as advance:
        for job in jobs:
            results["cases"].append(_case(job, peers, _inputs(job, sampler, device)))
            write_json(out, *_FORMAT, results)
            advance()
        # After the cases, since it takes far more memory, which a busy GPU may not have.
        if step is not None:
            from foveate.bench.step import SMALL, WAN_1_3B, run_step

            say("A training step")
            shape = WAN_1_3B if device.type == "cuda" else SMALL
            results["steps"] = [run_step(step.grid, keep, shape, device) for keep in step.keeps]
            write_json(out, *_FORMAT, results)
            advance()
    if device.type == "cuda":
        for job, case in zip(jobs, results["cases"], strict=True):
            _profile(job, case, _inputs(job, sampler, device))
        write_json(out, *_FORMAT, results)
    return results


def load(path: Path) -> dict[str, Any]:
    return read_json(path, *_FORMAT)


def _inputs(job: Job, sampler: "Sampler | None", device: torch.device) -> Inputs:
    torch.manual_seed(0)
    if job.trained and sampler is not None:
        from foveate.bench.trained import trained_inputs

        return trained_inputs(sampler, job.grid, job.heads)
    shape = (3, 1, math.prod(job.grid), job.heads, job.head_dim)
    q, k, v = torch.randn(shape, dtype=compute_dtype(device), device=device)
    return q, k, v


def _case(job: Job, peers: bool, inputs: Inputs) -> dict[str, Any]:
    from foveate.bench.selectors import selections

    (q, k, _), tokens = inputs, math.prod(job.grid)
    rows = run_case(
        inputs,
        job.grid,
        job.keeps,
        peers,
        job.trained,
        lambda what: say(f"{tokens} tokens: {what}"),
    )
    calls = selections(q, k, job.grid, job.keeps[0])
    return {
        "grid": job.grid,
        "tokens": tokens,
        "heads": job.heads,
        "head_dim": q.shape[-1],
        "inputs": "trained" if job.trained else "random",
        "rows": rows,
        "selection": {name: {"ms": milliseconds(call, q.device)} for name, call in calls.items()},
    }


def _profile(job: Job, case: dict[str, Any], inputs: Inputs) -> None:
    """Add the GPU's own times to a `case`. They leave out any wait for kernel launches."""
    from foveate.bench.selectors import selections

    add_stages(case["rows"], inputs, job.grid)
    for name, call in selections(*inputs[:2], job.grid, job.keeps[0]).items():
        case["selection"][name]["gpu_ms"] = sum(timing.stages(call, 10).values())


def versions(*packages: str) -> dict[str, str]:
    found = {"foveate": __version__, "torch": str(torch.__version__)}
    if torch.cuda.is_available():
        found["cudnn"] = str(torch.backends.cudnn.version())
    for name in packages:
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found

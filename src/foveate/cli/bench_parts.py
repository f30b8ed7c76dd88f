"""The modes of `foveate bench` that print a table and store nothing."""

import math
from pathlib import Path
from typing import Any

from foveate.cli import options
from foveate.cli.tables import print_table


def _gpu_name(flag: str, detail: str = "") -> str:
    """It raises if there is no GPU. `detail` continues that message."""
    from foveate.devices import best_device, device_name

    if (device := best_device()).type != "cuda":
        raise ValueError(f"{flag} needs a GPU{detail}")
    return device_name(device)


def fit_in_comfyui(folder: Path, cap_gib: int = 16) -> None:
    gpu = _gpu_name("--fit", f", with {cap_gib} GiB for --comfyui")
    from foveate.bench.comfyui import host, steps

    host.start(folder)
    for name, template in steps.TEMPLATES.items():
        blocks, runs = steps.measure(template, cap_gib)
        print_table(
            f"{name}: {blocks} blocks in {cap_gib} GiB of {gpu}",
            ("", f"seconds for {steps.STEPS} steps", "for a later step", "peak GiB"),
            [[kind, *(f"{figure:.3f}" for figure in run[:3])] for kind, run in runs.items()],
        )


def balance(cases: list[tuple[int, int]]) -> None:
    from foveate.bench import planning
    from foveate.bench.balance import imbalances

    print(f"Planning a step of 60 blocks of 40 heads took {planning.step_milliseconds():.1f} ms")
    print(f"Planning 128 ranks and 42 blocks took {planning.layout_seconds():.2f} s")
    for heads, tokens in cases or ((40, 75_600), (24, 118_800), (12, 75_600)):
        for planned, by_index in imbalances(heads, tokens):
            print(
                f"{heads} heads, {tokens} tokens: the slowest rank is {planned:.1%} over the mean "
                f"as planned, and {by_index:.1%} by index"
            )


def fit() -> None:
    gpu = _gpu_name("--fit", ", with 80 GB for the largest case")
    from foveate.bench import fitting

    for name, gib in fitting.CASES:
        row = fitting.measure(fitting.MODELS[name], gib)
        plain, ours, decoding = row["diffusers"], row["foveate"], row["decoding"]
        steps = ", ".join(f"{kind} {seconds:.2f}" for kind, seconds in ours["step_seconds"].items())
        cells: list[Any] = [
            ["prompt", row["prompt"], f"{row['prompt']['seconds']:.1f}"],
            ["a step of diffusers", plain, f"{plain['step_seconds']:.2f}"],
            ["steps of Foveate", ours, steps],
            ["decoding" + " in tiles" * decoding["tiles"], decoding, f"{decoding['seconds']:.1f}"],
        ]
        print_table(
            f"{name} in {gib} GiB of {gpu}, --offload {row['offload']}",
            ("", "peak GiB", "seconds"),
            [[stage, f"{found['peak_gib']:.1f}", seconds] for stage, found, seconds in cells],
        )
        print(f"Cache: {ours['cache']}")


def large_training() -> None:
    gpu = _gpu_name("--train", ", with 141 GB for all blocks of the 2.7B model")
    from foveate.bench import large_training as job

    for case in map(job.with_blocks_that_fit, job.CASES):
        rows = list(job.measure(case))
        (dense,) = (row for row in rows if row.name == "dense")
        learns = f"a LoRA in {case.cap_gib} GiB" if case.cap_gib else "all weights"
        print_table(
            f"{case.shape.blocks} blocks of {case.shape.name}{' in FP8' * case.fp8} at "
            f"{math.prod(case.grid):,} tokens, training {learns} on {gpu}",
            ("step", "speed", "seconds", "peak GiB", "projected seconds", "projected GiB"),
            [
                [
                    row.name,
                    f"{dense.seconds / row.seconds:.2f}×",
                    *("-" if figure is None else f"{figure:.1f}" for figure in row[1:]),
                ]
                for row in rows
            ],
        )


def decode() -> None:
    gpu = _gpu_name("--decode")
    from foveate.bench import decoding

    for name, job in decoding.JOBS.items():
        first, *_ = rows = decoding.measure(job)
        cells = [
            [
                x.name,
                f"{x.seconds:.2f}",
                f"{first.seconds / x.seconds:.2f}×",
                f"{x.error:.4f}",
                f"{x.peak_gib:.1f}",
            ]
            for x in rows
        ]
        print_table(f"{name}, on {gpu}", ("", "seconds", "speed", "error", "peak GiB"), cells)


def requests() -> None:
    gpu = _gpu_name("--request")
    from foveate.bench.requests import CASES, measure

    for number, (name, (model, counts)) in enumerate(CASES.items()):
        for row in measure(model, counts, with_first=number == 0):
            runs = {
                "diffusers": row.diffusers,
                "Foveate": row.foveate,
                "Foveate, first request": row.first,
            }
            print_table(
                f"{name}, 81 frames of 480p on {gpu}, with the forced steps {row.schedule}",
                ("seconds", "prompt and denoising", "decoding", "total", "speed"),
                [
                    [
                        kind,
                        *(f"{x:.2f}" for x in (*run, run.total)),
                        f"{row.diffusers.total / run.total:.2f}×",
                    ]
                    for kind, run in runs.items()
                    if run is not None
                ],
            )


def consumer(pipeline: str | None, texts: list[str], video: options.Flags, widens: bool) -> None:
    gpu = _gpu_name("--consumer")
    import torch

    from foveate.bench import consumer as job
    from foveate.bench import subjects, trained
    from foveate.kernels.rows import hold_to_consumer_limits

    hold_to_consumer_limits()
    if pipeline is None:
        q, k, v = torch.randn(3, 1, 32_760, 12, 128, dtype=torch.bfloat16, device="cuda")
        rows = job.measure((q, k, v), (21, 30, 52))
    else:
        subject = subjects.load_subject(pipeline, texts, video, widens)
        rows = job.measure(*trained.inputs_of(subject, heads=12))
    print_table(
        f"One attention call on {gpu}, whose kernels have no wgmma in their machine code",
        ("", "keep, or tau", "error", "forward ms", "backward ms"),
        [
            [
                name,
                f"{setting:g}",
                f"{error:.3f}",
                *("-" if ms is None else f"{ms:.2f}" for ms in times),
            ]
            for name, setting, error, *times in rows
        ],
    )
    if speed := job.speed_over_sol(rows):
        print(f"At an error of {job.COMPARED_ERROR}, Foveate is {speed:.2f} times as fast as Sol.")
    if cost := job.time_for_a_key(rows):
        print(f"Foveate's time per key is {cost:.2f} times that of {job.DENSE_INT8} kernel.")

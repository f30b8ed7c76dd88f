"""`foveate bench PIPELINE`: runs the video benchmark, and prints its results."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveate.cli import options
from foveate.cli.tables import print_table


def compare(
    pipeline: str,
    texts: list[str],
    only: Sequence[str],
    further_tolerances: Sequence[float],
    calibration: Path | None,
    lora: Path | None,
    cluster: Path | None,
    compiles: bool | None,
    widens: bool,
    video: options.Flags,
    out: Path,
) -> dict[str, Any]:
    from foveate import ranks
    from foveate.bench import distilled, methods, subjects, traffic, videos
    from foveate.devices import best_device
    from foveate.policy.config import PRESETS

    adds_methods = further_tolerances or calibration or lora
    if (cluster is None) != (ranks.count() == 1) or (cluster and adds_methods):
        raise ValueError(
            "--cluster needs several ranks under torchrun, and several ranks need --cluster; it "
            "cannot be combined with --tolerance, --calibration or --distilled"
        )
    compiles = best_device().type == "cuda" and not cluster if compiles is None else compiles
    about = {"pipeline": pipeline, "video": video, "compiled": compiles}
    about |= {"widened": True} if widens else {}
    load = functools.partial(subjects.load_subject, pipeline, texts, video, widens)
    if cluster is not None:
        chosen = videos.chosen_methods(only, traffic.all_methods(cluster))
        counting = functools.partial(traffic.Traffic, cluster)
        return videos.run(load, about | {"ranks": ranks.count()}, chosen, out, counting)
    tolerances: list[float | str] = [*PRESETS, *dict.fromkeys(further_tolerances)]
    offered = methods.all_methods(tolerances)
    offered += [methods.with_calibration(calibration)] if calibration else []
    offered += distilled.methods_of(lora, widens, tolerances) if lora else []
    return videos.run(load, about, videos.chosen_methods(only, offered), out)


def compare_in_comfyui(
    folder: Path,
    pipeline: str,
    texts: list[str],
    only: Sequence[str],
    video: options.Flags,
    out: Path,
) -> dict[str, Any]:
    from foveate.bench import subjects, videos
    from foveate.bench.comfyui import host
    from foveate.bench.comfyui import videos as in_comfyui

    about = {"pipeline": pipeline, "video": video, "compiled": False, "comfyui": host.start(folder)}
    return videos.run(
        lambda: in_comfyui.subject_of(*subjects.call_function(pipeline, texts, video)),
        about,
        videos.chosen_methods(only, in_comfyui.all_methods()),
        out,
        in_comfyui.ComfyBench,
    )


def print_curves(results: dict[str, Any]) -> None:
    from foveate.bench import curves
    from foveate.bench.methods import DISTILLED, FOVEATE, PEERS, WITHOUT

    found, cells = curves.points(results["rows"]), []
    peers, own = (curves.frontier(found, methods) for methods in (PEERS, [FOVEATE]))
    for point in found:
        baseline = own if point.method in (WITHOUT, DISTILLED) else peers
        against = [] if point.method in PEERS else baseline
        figures = *point[3:], curves.lead(point, against)
        forms = "{:.2f}×", "{:.1f}", "{:.1f}", "{:.4f}", "{:.1%}", "{:.1f}", "{:+.1f}"
        shown = ["-" if x is None else f.format(x) for x, f in zip(figures, forms, strict=True)]
        cells.append([f"{point.method} {point.setting}", *shown])
    gain = "fewer bytes" if "ranks" in results else "speed"
    columns = "", gain, "PSNR dB", "lowest", "SSIM", "work", "peak GiB", "lead dB"
    print_table(f"Denoising beside dense attention on {results['device']}", columns, cells)
    print(
        "The lead is the PSNR that a row gains over the best other tool at the same cost. The "
        f"rows '{WITHOUT}' and '{DISTILLED}' are compared with {FOVEATE}'s presets instead."
    )
    # A distilled model's estimate covers only its forecasts, and not its distance from the
    # original model, so it cannot be compared with the true error.
    for method in dict.fromkeys(point.method for point in found if point.method != DISTILLED):
        if ratios := sorted(curves.estimate_ratios(results["rows"], method)):
            listed = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            print(f"{method}, each video's true error over its estimate: {listed}")
    for point in found:
        if point.not_applicable:
            options.tell(f"{point.method} {point.setting} is {point}")

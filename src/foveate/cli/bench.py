import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.cli import options
from foveate.cli.tables import print_table


def _videos(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="With a PIPELINE")


@options.grouped(video=options.VIDEO)
def bench(
    pipeline: Annotated[
        str | None,
        Argument(help="Compare whole videos: a run, a folder, a hub id, or FILE.py:FUNCTION."),
    ] = None,
    prompt: Annotated[list[str] | None, _videos("May be repeated.")] = None,
    prompts: Annotated[Path | None, _videos("A file with a prompt on each line.")] = None,
    only: Annotated[
        list[str] | None, _videos("The methods to run, such as 'SeaCache *'; may be repeated.")
    ] = None,
    calibration: Annotated[Path | None, _videos("Also run Foveate with this file.")] = None,
    cluster: Annotated[
        Path | None, _videos("Under torchrun: count the bytes between this file's nodes instead.")
    ] = None,
    compile: Annotated[
        bool | None, _videos("The blocks; by default on a GPU.", "--compile/--no-compile")
    ] = None,
    comfyui: Annotated[
        Path | None,
        Option(help="ComfyUI's folder: measure the node there, with PIPELINE or --fit."),
    ] = None,
    balance: Annotated[
        bool, Option("--balance", help="Time each of 8 ranks' share of skewed heads instead.")
    ] = False,
    fit: Annotated[
        bool,
        Option("--fit", help="Run models of published shapes in smaller GPUs' memory instead."),
    ] = False,
    grid: Annotated[
        list[str] | None, Option(help="TxHxW in tokens; may be repeated. 21x45x80 on a GPU.")
    ] = None,
    keep: Annotated[list[float] | None, Option(help="May be repeated. 0.1 by default.")] = None,
    heads: Annotated[int | None, Option(min=1, help="12 on a GPU.")] = None,
    head_dim: Annotated[int, Option(min=1, help="Head size of random inputs.")] = 128,
    sweep: Annotated[
        bool, Option("--sweep", help="The full set of lengths, shares and head sizes instead.")
    ] = False,
    model: Annotated[
        str | None, Option(help="Also take q, k and v from this run, folder or hub id.")
    ] = None,
    peers: Annotated[bool, Option(help="Time FlashAttention-2, FlexAttention and VSA.")] = True,
    step: Annotated[bool, Option(help="Time a training step at the first grid.")] = True,
    out: Annotated[Path, Option(help="Where the results are stored.")] = Path("bench.json"),
    show: Annotated[Path | None, Option(help="Show these stored results, and run nothing.")] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png or .svg.")] = None,
    *,
    video: options.Flags,
) -> None:
    """Time whole videos beside other caches; with no PIPELINE, the operator and a training step."""
    grids: list[Any] = [options.numbers("--grid", text, "21x45x80") for text in grid or []]
    if sweep and (grid or keep or heads or head_dim != 128):
        raise ValueError("--sweep chooses the grids, shares and heads itself")
    if pipeline is None and (prompt or prompts or only or calibration or cluster or video):
        raise ValueError("these options are for whole videos; give a PIPELINE")
    from foveate.bench import plots, suite
    from foveate.devices import best_device
    from foveate.files import format_of

    if comfyui and (not (fit or pipeline) or calibration or cluster or compile):
        raise ValueError("--comfyui takes --fit, or a PIPELINE with --steps and --only")
    if fit:
        return _fit_in_comfyui(comfyui) if comfyui else _fit()
    if balance:
        return _balance([(heads or 12, math.prod(size)) for size in grids])
    if pipeline is not None or (show is not None and format_of(show) == "foveate-curves"):
        from foveate import ranks
        from foveate.bench import curves
        from foveate.generate.prompts import read_prompts

        if show is not None:
            results = curves.load(show)
        elif comfyui is not None:
            texts = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
            results = _compare_in_comfyui(comfyui, str(pipeline), texts, only or (), video, out)
        else:
            with ranks.launched():
                texts = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
                asked = only or (), calibration, cluster, compile
                results = _compare(str(pipeline), texts, *asked, video, out)
                if ranks.rank():
                    return None
        _print_curves(results)
        return None if plot is None else curves.draw(results, plot)

    if show is not None:
        results = suite.load(show)
    else:
        sampler = None
        if model is not None:
            from foveate.generate.loading import load_sampler

            sampler = load_sampler(model)
        on_gpu = best_device().type == "cuda"
        jobs = [
            suite.Job(size, tuple(keep or [0.1]), heads or (12 if on_gpu else 2), head_dim, trained)
            for size in grids or [suite.WAN_720P if on_gpu else (8, 16, 32)]
            for trained in ([False, True] if sampler else [False])
        ]
        first = suite.Job(suite.WAN_720P) if sweep else jobs[0]
        jobs = suite.sweep(sampler is not None) if sweep else jobs
        results = suite.run(jobs, first if step else None, peers, sampler, out)
    _print(results)
    if plot is not None:
        plots.draw(results, plot)
    if show is None:
        print(f"The results are in {out}")


def _compare(
    pipeline: str,
    texts: list[str],
    only: Sequence[str],
    calibration: Path | None,
    cluster: Path | None,
    compiles: bool | None,
    video: options.Flags,
    out: Path,
) -> dict[str, Any]:
    from foveate import ranks
    from foveate.bench import methods, subjects, traffic, videos
    from foveate.devices import best_device

    if (cluster is None) != (ranks.count() == 1) or (cluster and calibration):
        raise ValueError("--cluster and several ranks go together, and without --calibration")
    compiles = best_device().type == "cuda" and not cluster if compiles is None else compiles
    about = {"pipeline": pipeline, "video": video, "compiled": compiles}
    load = functools.partial(subjects.load_subject, pipeline, texts, video)
    if cluster is not None:
        chosen = videos.chosen_methods(only, traffic.all_methods(cluster))
        counting = functools.partial(traffic.Traffic, cluster)
        return videos.run(load, about | {"ranks": ranks.count()}, chosen, out, counting)
    calibrated = [methods.with_calibration(calibration)] if calibration else []
    return videos.run(
        load, about, videos.chosen_methods(only, methods.all_methods() + calibrated), out
    )


def _compare_in_comfyui(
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


def _fit_in_comfyui(folder: Path, cap_gib: int = 16) -> None:
    from foveate.bench.comfyui import host, steps
    from foveate.devices import best_device, device_name

    if (device := best_device()).type != "cuda":
        raise ValueError(f"--fit needs a GPU, with {cap_gib} GiB for --comfyui")
    host.start(folder)
    for name, template in steps.TEMPLATES.items():
        blocks, runs = steps.measure(template, cap_gib)
        print_table(
            f"{name}: {blocks} blocks in {cap_gib} GiB of {device_name(device)}",
            ("", f"seconds for {steps.STEPS} steps", "for a later step", "peak GiB"),
            [[kind, *(f"{figure:.3f}" for figure in run[:3])] for kind, run in runs.items()],
        )


def _print_curves(results: dict[str, Any]) -> None:
    from foveate.bench import curves
    from foveate.bench.methods import FOVEATE, PEERS, WITHOUT

    found, cells = curves.points(results["rows"]), []
    peers, own = (curves.frontier(found, methods) for methods in (PEERS, [FOVEATE]))
    for point in found:
        against = [] if point.method in PEERS else own if point.method == WITHOUT else peers
        figures = *point[3:], curves.lead(point, against)
        forms = "{:.2f}×", "{:.1f}", "{:.1f}", "{:.4f}", "{:.1%}", "{:.1f}", "{:+.1f}"
        shown = ["-" if x is None else f.format(x) for x, f in zip(figures, forms, strict=True)]
        cells.append([f"{point.method} {point.setting}", *shown])
    gain = "fewer bytes" if "ranks" in results else "speed"
    columns = "", gain, "PSNR dB", "lowest", "SSIM", "work", "peak GiB", "lead dB"
    print_table(f"Denoising beside dense attention on {results['device']}", columns, cells)
    print(f"The lead is at equal cost: over the best peer, or for '{WITHOUT}' over {FOVEATE}.")
    for point in found:
        if point.not_applicable:
            options.tell(f"{point.method} {point.setting} is {point}")


def _balance(cases: list[tuple[int, int]]) -> None:
    from foveate.bench import balance, planning

    print(f"Planning a step of 60 blocks of 40 heads took {planning.step_milliseconds():.1f} ms")
    print(f"Planning 128 ranks and 42 blocks took {planning.layout_seconds():.2f} s")
    for heads, tokens in cases or ((40, 75_600), (24, 118_800), (12, 75_600)):
        for planned, by_index in balance.imbalances(heads, tokens):
            print(
                f"{heads} heads, {tokens} tokens: the slowest rank is {planned:.1%} over the mean "
                f"as planned, and {by_index:.1%} by index"
            )


def _fit() -> None:
    from foveate.bench import fitting
    from foveate.devices import best_device, device_name

    if (device := best_device()).type != "cuda":
        raise ValueError("--fit needs a GPU, with 80 GB for the largest case")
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
            f"{name} in {gib} GiB of {device_name(device)}, --offload {row['offload']}",
            ("", "peak GiB", "seconds"),
            [[stage, f"{found['peak_gib']:.1f}", seconds] for stage, found, seconds in cells],
        )
        print(f"Cache: {ours['cache']}")


_COLUMNS = {
    "share": ("keys", "{:.1%}"),
    "error": ("error", "{:.3f}"),
    "forward_ms": ("fwd ms", "{:.2f}"),
    "backward_ms": ("bwd ms", "{:.2f}"),
    "host_ms": ("host ms", "{:.2f}"),
    "forward_tflops": ("fwd TF/s", "{:.0f}"),
    "backward_tflops": ("bwd TF/s", "{:.0f}"),
    "forward_ratio": ("fwd", "{:.2f}×"),
    "both_ratio": ("both", "{:.2f}×"),
    "peak_gib": ("GiB", "{:.1f}"),
}


def _print(results: dict[str, Any]) -> None:
    for case in results["cases"]:
        title = (
            f"{results['device']}, {results['dtype']}, grid {'×'.join(map(str, case['grid']))}, "
            f"{case['heads']} heads of {case['head_dim']}, {case['inputs']} inputs"
        )
        cells = [
            [row["name"]]
            + [
                "-" if row.get(k) is None else form.format(row[k])
                for k, (_, form) in _COLUMNS.items()
            ]
            for row in case["rows"]
        ]
        print_table(title, ["", *(name for name, _ in _COLUMNS.values())], cells)
        for row in case["rows"]:
            if "failed" in row:
                print(f"{row['name']} failed: {row['failed']}")
            for direction, stages in row.get("stages", {}).items():
                parts = ", ".join(f"{stage} {ms:.2f}" for stage, ms in stages.items())
                print(f"{row['name']}, keep {row['keep']:g}, {direction} ms: {parts}")
        for name, times in case.get("selection", {}).items():
            parts = ", ".join(f"{ms:.2f} {unit.replace('_', ' ')}" for unit, ms in times.items())
            print(f"Selecting with {name} scores: {parts}")
    for step in results["steps"]:
        print(
            "\nA training step of {blocks} blocks, {heads} heads of {head_dim}, {tokens} tokens, "
            "keep {keep:g}: dense {dense_ms:.0f} ms, Foveate ({backend}) {ms:.0f} ms, "
            "{ratio:.2f}×; the gradient differs from dense by {gradient_error:.3f}".format(**step)
        )
        for stage, ms in enumerate(step.get("stages_ms", []), 1):
            ratio = step["dense_ms"] / ms
            print(f"With learned predictors, in stage {stage}: {ms:.0f} ms, {ratio:.3f}×")
        if ms := step.get("distilling_ms"):
            print(f"Distilling, with the dense teacher: {ms:.0f} ms, {step['dense_ms'] / ms:.2f}×")

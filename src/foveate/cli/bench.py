import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.cli import bench_operator, bench_parts, bench_videos, options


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
    widen: Annotated[
        bool, _videos("Widen a small Wan to Wan 1.3B's width, keeping its output.", "--widen")
    ] = False,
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
    decode: Annotated[
        bool, Option("--decode", help="Time the decoders of published VAEs instead.")
    ] = False,
    request: Annotated[
        bool, Option("--request", help="Time Wan from the prompt to the frames instead.")
    ] = False,
    consumer: Annotated[
        bool,
        Option(
            "--consumer",
            help="Instead, time attention within the limits of a consumer GPU. "
            "With a PIPELINE, the inputs are that model's q, k and v.",
        ),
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
    if pipeline is None and (prompt or prompts or only or calibration or cluster or video or widen):
        raise ValueError("these options are for whole videos; give a PIPELINE")
    from foveate.bench import plots, suite
    from foveate.devices import best_device
    from foveate.files import format_of
    from foveate.generate.prompts import read_prompts

    if comfyui and (not (fit or pipeline) or calibration or cluster or compile or widen):
        raise ValueError("--comfyui takes --fit, or a PIPELINE with --steps and --only")
    if sum([fit, balance, decode, request, consumer, sweep]) > 1:
        raise ValueError(
            "give one of --fit, --balance, --decode, --request, --consumer and --sweep"
        )
    texts = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
    if decode or request:
        return bench_parts.decode() if decode else bench_parts.requests()
    if consumer:
        return bench_parts.consumer(pipeline, texts, video, widen)
    if fit:
        return bench_parts.fit_in_comfyui(comfyui) if comfyui else bench_parts.fit()
    if balance:
        return bench_parts.balance([(heads or 12, math.prod(size)) for size in grids])
    if pipeline is not None or (show is not None and format_of(show) == "foveate-curves"):
        from foveate import ranks
        from foveate.bench import curves

        if show is not None:
            results = curves.load(show)
        elif comfyui is not None:
            results = bench_videos.compare_in_comfyui(
                comfyui, str(pipeline), texts, only or (), video, out
            )
        else:
            with ranks.launched():
                asked = only or (), calibration, cluster, compile, widen
                results = bench_videos.compare(str(pipeline), texts, *asked, video, out)
                if ranks.rank():
                    return None
        bench_videos.print_curves(results)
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
    bench_operator.print_results(results)
    if plot is not None:
        plots.draw(results, plot)
    if show is None:
        print(f"The results are in {out}")

import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.cli import bench_operator, bench_parts, bench_videos, options


def _videos(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Whole videos, with a PIPELINE")


def _operator(help: str, **keywords: Any) -> Any:
    return Option(help=help, rich_help_panel="The operator, without a PIPELINE", **keywords)


def _instead(name: str, help: str) -> Any:
    return Option(name, help=help, rich_help_panel="Other benchmarks; choose one")


@options.grouped(video=options.VIDEO)
def bench(
    pipeline: Annotated[
        str | None,
        Argument(
            help="The model whose videos are compared: a run, a diffusers folder, a hub id, or "
            "FILE.py:FUNCTION."
        ),
    ] = None,
    prompt: Annotated[list[str] | None, _videos("A prompt. May be repeated.")] = None,
    prompts: Annotated[Path | None, _videos("A file with a prompt on each line.")] = None,
    only: Annotated[
        list[str] | None,
        _videos("Run only the methods that match, such as 'SeaCache *'. May be repeated."),
    ] = None,
    tolerance: Annotated[
        list[float] | None,
        _videos("Also run Foveate at this tolerance, beside its presets. May be repeated."),
    ] = None,
    calibration: Annotated[
        Path | None, _videos("Also run Foveate with this file from `foveate calibrate`.")
    ] = None,
    distilled: Annotated[
        Path | None,
        _videos(
            "Also run Foveate with the LoRA in this folder, which must have been distilled from "
            "PIPELINE. Its videos are compared with those of the model without the LoRA."
        ),
    ] = None,
    cluster: Annotated[
        Path | None,
        _videos("Under torchrun, count the bytes that are sent between this cluster file's nodes."),
    ] = None,
    compile: Annotated[
        bool | None,
        _videos("Compile the blocks, which is the default on a GPU.", "--compile/--no-compile"),
    ] = None,
    widen: Annotated[
        bool, _videos("Widen a small Wan to Wan 1.3B's width, keeping its output.", "--widen")
    ] = False,
    comfyui: Annotated[
        Path | None,
        Option(help="Measure the node in the ComfyUI in this folder. Needs a PIPELINE or --fit."),
    ] = None,
    balance: Annotated[
        bool, _instead("--balance", "Time how evenly 8 ranks share heads of uneven sparsity.")
    ] = False,
    fit: Annotated[
        bool, _instead("--fit", "Generate with models of published shapes, under memory caps.")
    ] = False,
    train: Annotated[
        bool, _instead("--train", "Time training steps of large models, and their peak memory.")
    ] = False,
    decode: Annotated[bool, _instead("--decode", "Time the decoders of published VAEs.")] = False,
    request: Annotated[
        bool, _instead("--request", "Time whole Wan requests, from the prompt to the frames.")
    ] = False,
    consumer: Annotated[
        bool,
        _instead(
            "--consumer",
            "Time attention within the limits of a consumer GPU. With a PIPELINE, the inputs are "
            "that model's q, k and v.",
        ),
    ] = False,
    grid: Annotated[
        list[str] | None,
        _operator(
            "The video's size in tokens, as TxHxW. May be repeated. On a GPU it is 21x45x80."
        ),
    ] = None,
    keep: Annotated[
        list[float] | None, _operator("The keep ratio, 0.1 by default. May be repeated.")
    ] = None,
    heads: Annotated[
        int | None, _operator("The number of heads. On a GPU the default is 12.", min=1)
    ] = None,
    head_dim: Annotated[int, _operator("The head size of random inputs.", min=1)] = 128,
    sweep: Annotated[
        bool, _instead("--sweep", "Time the operator at many lengths, keep ratios and head sizes.")
    ] = False,
    model: Annotated[
        str | None, _operator("Also use the q, k and v of this run, diffusers folder or hub id.")
    ] = None,
    peers: Annotated[bool, _operator("Also time FlashAttention-2, FlexAttention and VSA.")] = True,
    step: Annotated[bool, _operator("Also time a training step, at the first grid.")] = True,
    out: Annotated[Path, Option(help="The file for the results.")] = Path("bench.json"),
    show: Annotated[
        Path | None, Option(help="Print the results in this file, and run nothing.")
    ] = None,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png or .svg file.")] = None,
    *,
    video: options.Flags,
) -> None:
    """Measure Foveate beside other tools: on whole videos, or on the attention operator alone."""
    grids: list[Any] = [options.numbers("--grid", text, "21x45x80") for text in grid or []]
    if sweep and (grid or keep or heads or head_dim != 128):
        raise ValueError("--sweep chooses the grids, keep ratios and heads itself")
    needs_diffusers = tolerance or calibration or distilled or cluster or widen
    if pipeline is None and (prompt or prompts or only or video or needs_diffusers):
        raise ValueError("these options are for whole videos; give a PIPELINE")
    from foveate.bench import plots, suite
    from foveate.devices import best_device
    from foveate.files import format_of
    from foveate.generate.prompts import read_prompts

    if comfyui and (not (fit or pipeline) or compile or needs_diffusers):
        raise ValueError("--comfyui takes --fit, or a PIPELINE with --steps and --only")
    if sum([fit, train, balance, decode, request, consumer, sweep]) > 1:
        raise ValueError(
            "give one of --fit, --train, --balance, --decode, --request, --consumer and --sweep"
        )
    texts = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
    if decode or request:
        return bench_parts.decode() if decode else bench_parts.requests()
    if train:
        return bench_parts.large_training()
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
                asked = only or (), tolerance or (), calibration, distilled, cluster, compile, widen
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

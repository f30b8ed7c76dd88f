from pathlib import Path
from typing import Annotated, Any

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table


def bench(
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
) -> None:
    """Time the operator and a training step beside dense attention and the peers installed."""
    grids: list[Any] = [options.numbers("--grid", text, "21x45x80") for text in grid or []]
    if sweep and (grid or keep or heads or head_dim != 128):
        raise ValueError("--sweep chooses the grids, shares and heads itself")
    from foveate.bench import plots, suite
    from foveate.devices import best_device

    if show is not None:
        results = suite.load(show)
    else:
        sampler = None
        if model is not None:
            from foveate.generate.samplers import load_sampler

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


_COLUMNS = {
    "share": ("keys", "{:.1%}"),
    "error": ("error", "{:.3f}"),
    "forward_ms": ("fwd ms", "{:.2f}"),
    "backward_ms": ("bwd ms", "{:.2f}"),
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

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table


def study(
    clips: options.Clips,
    out: Annotated[Path, Option(help="The folder for the runs and the results.")] = Path("study"),
    features: Annotated[
        str | None,
        Option(
            help="Also measure a Fréchet distance, on the features of this network: an image model "
            "such as facebook/dinov2-small, or I3D as an .onnx file."
        ),
    ] = None,
    steps: Annotated[
        int, Option(min=1, help="The training steps of each run that starts from the dense model.")
    ] = 500,
    scratch_steps: Annotated[
        int | None, Option(min=1, help="The training steps of each run from scratch.")
    ] = None,
    only: Annotated[
        list[str] | None, Option(help="Train only the run with this name. May be repeated.")
    ] = None,
) -> None:
    """Train small models dense and sparse, and compare their held-out loss and their videos."""
    from foveate.bench import study as job

    results = job.study(clips, out, job.Scale(scratch_steps, steps), only or [], features)
    _print(results)
    print(f"The results are in {out / job.RESULTS}")


def _print(results: dict[str, Any]) -> None:
    runs, rows = results["runs"], []
    for name, run in runs.items():
        dense = runs.get("scratch-dense" if "scratch" in name else f"dense-{name.split('-')[1]}")
        rows.append(
            (
                name,
                f"{run['keep']:.1%}",
                f"{run['loss']:.4f}",
                f"{run['loss'] / dense['loss'] - 1:+.2%}" if dense else "-",
                f"{run['distance']:.1f}" if "distance" in run else "-",
            )
        )
    title = f"Fréchet distance on {results['features']}" if results["features"] else "Runs"
    print_table(title, ("run", "keys", "held-out loss", "over dense", "distance"), rows)
    for name, run in runs.items():
        for selector, found in run.get("selection", {}).items():
            print(
                f"{name}, {selector} selection: {found['recall']:.1%} of the best mass (lowest "
                f"block, {min(found['recalls']):.1%}), output error {found['error']:.3f}"
            )

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from foveate.cli import options
from foveate.cli.compare import print_comparison


def demo(
    clips: Annotated[
        Path | None,
        Argument(
            help="A folder of captioned clips. Without one, clips of moving shapes are drawn."
        ),
    ] = None,
    out: Annotated[Path, Option(help="The folder for the run, the videos and the report.")] = Path(
        "demo"
    ),
    steps: Annotated[int | None, Option(min=1, help="The number of training steps.")] = None,
    keep: options.Keep = None,
    backend: options.Backend = None,
) -> None:
    """Train a small model, generate with it, compare with dense attention, and write a report."""
    from foveate.train import demo as job

    report = job.demo(clips, out, {"keep": keep, "backend": backend}, steps)
    print_comparison(report["compare"])
    print(
        "Trained {steps} steps, the last at {tokens} tokens with {attention} attention in "
        "{seconds_per_step:.3f} s each; the loss went from {first_loss:.3f} to "
        "{last_loss:.3f}.".format(**report["training"])
    )
    if (mean := report["compare"]["mean"])["seconds"] > mean["dense_seconds"]:
        print("A model this small is faster dense. `foveate bench` on a GPU times real sizes.")
    print(f"A video: {out / job.SAMPLE}\nOpen the report: {(out / job.REPORT).resolve()}")

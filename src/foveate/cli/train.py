from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


def train(
    clips: options.Clips,
    out: Annotated[Path, Option(help="The run's folder.")],
    model: options.Preset = None,
    steps: Annotated[int | None, Option(min=1, help="Steps in all; more extend a run.")] = None,
    seed: options.Seed = 0,
    keep: options.Keep = None,
    mass: options.Mass = None,
    tail: options.Tail = None,
    dispatch: options.Dispatch = None,
    tolerance: options.Tolerance = None,
    backend: options.Backend = None,
) -> None:
    """Train a model on clips, with sparse attention. The same command resumes."""
    attention = options.training_config(
        keep=keep, mass=mass, tail=tail, dispatch=dispatch, tolerance=tolerance, backend=backend
    )
    from foveate.train import trainer

    trainer.train(clips, out, attention, model, steps, seed)
    print(f"The run is in {out}")

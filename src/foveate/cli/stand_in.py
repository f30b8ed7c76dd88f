import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


def stand_in(
    clips: options.Clips,
    out: Annotated[Path, Option(help="The folder for the scenes and the run.")] = Path("stand-in"),
    scenes: Annotated[int, Option(min=1, help="How many scenes to render from the clips.")] = 256,
    steps: Annotated[
        int | None, Option(min=1, help="The number of training steps, 3000 by default.")
    ] = None,
    size: options.Sizes = None,
    frames: options.Lengths = None,
) -> None:
    """Train a small Wan on your clips, on which `foveate bench` can measure speed and fidelity."""
    given = options.training_settings(None, size, frames, None, steps=steps)
    from foveate.train.stand_in import train_stand_in

    run = train_stand_in(clips, out, scenes, given)
    options.tell(f"Measure it with: foveate bench {shlex.quote(str(run))} --widen")

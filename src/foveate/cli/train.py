from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from foveate.cli import options


@options.grouped(attention=options.ATTENTION)
def train(
    clips: options.Clips,
    out: Annotated[Path, Option(help="The run's folder.")],
    model: options.Start = None,
    tune: Annotated[
        str | None, Option(help="What learns: full (the default), lora, or predictors alone.")
    ] = None,
    transformer: Annotated[
        int | None, Option(min=1, max=2, help="Of Wan 2.2's two: 1 for high noise, 2 for low.")
    ] = None,
    steps: Annotated[int | None, Option(min=1, help="Steps in all; more extend a run.")] = None,
    seed: Annotated[
        int | None, Option(help="Seed of the weights, the order and the noise.")
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="Under torchrun: the ranks that share each video.")
    ] = None,
    config: options.Toml = None,
    size: options.Sizes = None,
    frames: options.Lengths = None,
    fps: options.Fps = None,
    timeout: options.Timeout = None,
    *,
    attention: options.Flags,
) -> None:
    """Train or fine-tune a model on clips, with sparse attention. The same command resumes."""
    given = options.training_settings(
        config,
        size,
        frames,
        fps,
        model=model,
        tune=tune,
        transformer=transformer,
        steps=steps,
        seed=seed,
        context=context,
        timeout=timeout,
        attention=attention,
    )
    from foveate.progress import say
    from foveate.train import loop, trainer

    try:
        trainer.train(clips, out, given)
    except loop.Stopped as stop:
        say(str(stop))
        raise Exit(stop.status) from None
    options.tell(f"The run is in {out}")

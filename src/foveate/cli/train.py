from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from foveate.cli import options


def _distilling(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Distilling")


def _memory(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Saving GPU memory")


@options.grouped(attention=options.ATTENTION)
def train(
    out: Annotated[Path, Option(help="The run's folder.")],
    clips: Annotated[
        Path | None, Argument(help="A folder of captioned clips, or its manifest.")
    ] = None,
    model: options.Start = None,
    tune: Annotated[
        str | None,
        Option(help="What learns: full (the default), lora (when distilling), or predictors."),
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
    distil: Annotated[
        bool | None, _distilling("Match the model's own dense output, not the clips.", "--distil")
    ] = None,
    prompts: Annotated[
        Path | None, _distilling("Distil on the dense model's own steps for these prompts.")
    ] = None,
    images: Annotated[
        Path | None,
        _distilling(
            "The same for image-to-video: a folder of captioned pictures, or its manifest."
        ),
    ] = None,
    sampling_steps: Annotated[
        int | None, _distilling("The number of denoising steps that you will generate with.")
    ] = None,
    guidance: Annotated[
        float | None, _distilling("The CFG scale that you will generate with. 1 turns CFG off.")
    ] = None,
    pipeline: Annotated[
        str | None,
        _distilling("The diffusers class to sample with, such as LTX2ImageToVideoPipeline."),
    ] = None,
    argument: Annotated[
        list[str] | None,
        _distilling("NAME=VALUE for the pipeline's call, as in `generate`. May be repeated."),
    ] = None,
    fp8: Annotated[
        bool | None, _memory("Store the frozen weights in FP8, at half their size.", "--fp8")
    ] = None,
    offload: Annotated[
        str | None,
        _memory(
            "What waits in host memory: none (the default), activations, or all, which is the "
            "activations and the frozen weights."
        ),
    ] = None,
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
        distil=distil,
        sampling={
            "steps": sampling_steps,
            "guidance": guidance,
            "pipeline": pipeline,
            "arguments": argument or None,
        },
        fp8=fp8,
        offload=offload,
        transformer=transformer,
        steps=steps,
        seed=seed,
        context=context,
        timeout=timeout,
        attention=attention,
    )
    from foveate.generate.prompts import read_prompts
    from foveate.progress import say
    from foveate.train import loop, trainer

    try:
        texts = read_prompts(prompts) if prompts else ()
        trainer.train(clips, out, given, prompts=texts, images=images)
    except loop.Stopped as stop:
        say(str(stop))
        raise Exit(stop.status) from None
    options.tell(f"The run is in {out}")

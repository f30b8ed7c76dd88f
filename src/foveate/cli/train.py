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
    out: Annotated[Path, Option(help="The folder for the run: its weights, checkpoints and logs.")],
    clips: Annotated[
        Path | None, Argument(help="A folder of captioned clips, or its manifest.")
    ] = None,
    model: options.Start = None,
    tune: Annotated[
        str | None,
        Option(
            help="What is trained: full (all weights, the default), lora (the default when "
            "distilling), or predictors (only Foveate's selection of keys)."
        ),
    ] = None,
    transformer: Annotated[
        int | None,
        Option(
            min=1,
            max=2,
            help="Which of Wan 2.2's transformers to train: 1 for high noise, or 2 for low noise.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            min=1,
            help="The total number of training steps. A larger number extends an existing run.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        Option(help="The seed of new weights, of the order of the data, and of the noise."),
    ] = None,
    context: Annotated[
        int | None,
        Option(min=1, help="Under torchrun, how many ranks divide each video's tokens among them."),
    ] = None,
    config: options.Toml = None,
    size: options.Sizes = None,
    frames: options.Lengths = None,
    fps: options.Fps = None,
    distil: Annotated[
        bool | None,
        _distilling(
            "Train the sparse model to match its own dense output on the clips.", "--distil"
        ),
    ] = None,
    prompts: Annotated[
        Path | None,
        _distilling(
            "Distil without clips, on videos that the model generates for the prompts in this file."
        ),
    ] = None,
    images: Annotated[
        Path | None,
        _distilling(
            "Distil an image-to-video model on the captioned pictures in this folder or manifest."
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
            "What to keep in CPU memory to save GPU memory: none (the default), activations, or "
            "all. With all, both the activations and the frozen weights are kept there."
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

"""Options that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.progress import is_speaker, printable

PROMPTS = (
    "A dog runs along a beach at sunset, and waves break behind it.",
    "A woman laughs in a crowded market, as the camera circles her.",
    "A red train crosses a stone bridge in falling snow.",
)


def number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _attention(*names: str, **keywords: Any) -> Any:
    return Option(*names, **keywords, rich_help_panel="Attention")


def _ranks(*names: str, **keywords: Any) -> Any:
    return Option(*names, **keywords, rich_help_panel="Under torchrun")


def _data(help: str) -> Any:
    return Option(help=help, rich_help_panel="Data (by default, the model's own)")


def _model(help: str, *names: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Model")


def _video(help: str) -> Any:
    return Option(help=help, rich_help_panel="Video (by default, the model's own)")


Clips = Annotated[Path, Argument(help="A folder of captioned clips, or its manifest.")]
Start = Annotated[
    str | None,
    Option(
        help="A run, a diffusers folder, a hub id, or a preset: tiny (the default on a CPU), small "
        "(on a GPU), 0.8B, 2.7B or 30B."
    ),
]
Toml = Annotated[Path | None, Option(help="A TOML file of settings, which flags override.")]
Model = Annotated[str, Argument(help="A run, a diffusers folder or a hub id.")]
Calibration = Annotated[Path | None, _attention(help="A file from `foveate calibrate`.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]

Timeout = Annotated[float | None, _ranks(min=1, help="Seconds to wait for other ranks; 1800.")]

Sizes = Annotated[list[str] | None, _data("A bucket's HEIGHTxWIDTH; may be repeated.")]
Lengths = Annotated[list[int] | None, _data("A bucket's frames; may be repeated.")]
Fps = Annotated[float | None, _data("Resample the clips to this frame rate.")]

Keep = Annotated[
    float | None, _attention(help="The share of the video that a token attends exactly, as 0.1.")
]
Backend = Annotated[
    str | None,
    _attention(
        help="The sparse kernels: auto, hopper, ampere, triton, kitchen, or a slow reference."
    ),
]
ATTENTION = {
    "tolerance": Annotated[
        str | None,
        _attention(
            help="How far the video may be from the exact one: careful, balanced (the default), "
            "fast, or a relative error. The other options here are rarely needed.",
            parser=number_or_name,
            metavar="TEXT",
        ),
    ],
    "keep": Keep,
    "mass": Annotated[
        float | None, _attention(help="Instead of --keep, the share of attention's weight to hold.")
    ],
    "tail": Annotated[
        bool | None, _attention("--tail/--no-tail", help="Estimate the rest, or else drop it.")
    ],
    "selector": Annotated[
        str | None, _attention(help="How tokens are chosen: pooled, or learned in training.")
    ],
    "dispatch": Annotated[
        str | None,
        _attention(
            help="auto is sparse only where that pays, and sparse and dense force their attention. "
            "trained is like sparse, and also forecasts steps."
        ),
    ],
    "backend": Backend,
    "costs": Annotated[str | None, _attention(help="A file from `foveate doctor --out`.")],
    "layout": Annotated[
        str | None, _ranks(help="What GPUs exchange: auto, heads, sequence, heads:N or sequence:N.")
    ],
    "cluster": Annotated[str | None, _ranks(help="A file that describes the nodes and links.")],
    "remote_keys": Annotated[float | None, _ranks(help="Cap on the share of remote keys fetched.")],
}
SAMPLING = ATTENTION | {
    "reuse": Annotated[
        bool | None, _attention("--reuse/--no-reuse", help="Take results from earlier steps.")
    ],
    "cache_gib": Annotated[float | None, _attention(help="GPU memory for those results.")],
    "offload_gib": Annotated[float | None, _attention(help="Host memory for more of them.")],
    "split_guidance": Annotated[
        bool | None, _ranks("--split-guidance", help="Half of the ranks for each guidance branch.")
    ],
}
VIDEO = {
    "negative_prompt": Annotated[str | None, Option(help="What guidance steers away from.")],
    "image": Annotated[str | None, Option(help="The first frame, for an image-to-video model.")],
    "last_image": Annotated[str | None, Option(help="The last frame, for a model that takes one.")],
    "frames": Annotated[int | None, _video("Number of frames.")],
    "height": Annotated[int | None, _video("In pixels.")],
    "width": Annotated[int | None, _video("In pixels.")],
    "steps": Annotated[int | None, _video("Denoising steps.")],
    "guidance": Annotated[float | None, _video("Guidance scale; 1 turns it off.")],
    "guidance_2": Annotated[float | None, _video("The same for Wan 2.2's second transformer.")],
}
LOADING = {
    "lora": Annotated[
        list[str] | None,
        _model(
            "A run, a folder or a .safetensors file; may be repeated. Add :0.8 for a strength, and "
            ":high, :low or :both for Wan 2.2's transformers."
        ),
    ],
    "transformer_file": Annotated[
        list[Path] | None,
        _model("Its weights as one .safetensors or .gguf file; twice for Wan 2.2."),
    ],
    "fp8": Annotated[
        bool | None, _model("Store the weights in 8 bits, at half the size.", "--fp8")
    ],
    "scheduler": Annotated[
        str | None, _model("A class of diffusers, in place of the model's own.")
    ],
    "shift": Annotated[float | None, _model("Larger spends more steps at high noise.")],
    "attention_backend": Annotated[
        str | None, _model("diffusers' kernel for dense attention, such as sage.")
    ],
    "compile": Annotated[bool | None, _model("Compile the blocks first.", "--compile")],
    "fast_decode": Annotated[
        bool | None,
        _model(
            "Decode with Wan's VAE in 16 bits (the default), or in float32 as diffusers does.",
            "--fast-decode/--no-fast-decode",
        ),
    ],
    "offload": Annotated[
        str | None,
        _model("Keep weights in host memory: none, model or group. By default, as the GPU needs."),
    ],
    "pipeline": Annotated[
        str | None, _model("A class of diffusers for these weights, like LTXImageToVideoPipeline.")
    ],
    "argument": Annotated[
        list[str] | None,
        _model("NAME=VALUE for the pipeline's call: JSON, a file or text. May be repeated."),
    ],
    "fps": Annotated[float | None, _video("The frame rate of the file.")],
}
Flags = dict[str, Any]
_Command = Callable[..., None]


def grouped(**groups: Flags) -> Callable[[_Command], _Command]:
    """Give a command each group's flags, which reach it as one dictionary of those that are set."""

    def decorate(command: _Command) -> _Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            for group, flags in groups.items():
                values = {name: given.pop(name) for name in flags}
                given[group] = {name: value for name, value in values.items() if value is not None}
            command(**given)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        own += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for flags in groups.values()
            for name, kind in flags.items()
        ]
        # The help's panels come in this order, and these belong to the rarest.
        own.sort(key=lambda parameter: parameter.name in ("calibration", "timeout"))
        own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]
        vars(run)["__signature__"] = inspect.Signature(own)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
        return run

    return decorate


def numbers(flag: str, text: str, example: str) -> tuple[int, ...]:
    """`text`, which should look like `example`, such as 21x45x80."""
    parts = re.split("[x×,]", text.lower())
    if len(parts) != len(example.split("x")) or not all(part.isdecimal() for part in parts):
        raise ValueError(f"{flag} must look like {example}, not {text!r}")
    return tuple(map(int, parts))


def training_settings(
    toml: Path | None, sizes: list[str] | None, frames: Any, fps: Any, **flags: Any
) -> dict[str, Any]:
    pairs = [numbers("--size", text, "480x832") for text in sizes or []]
    from foveate.train.settings import merged, read_toml

    data = {"sizes": pairs or None, "frames": frames or None, "fps": fps}
    return merged(read_toml(toml) if toml else {}, {**flags, "data": data})


def tell(text: str) -> None:
    """Print a command's result, once however many ranks there are."""
    if is_speaker():
        print(printable(text))

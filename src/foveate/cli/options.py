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
        help="The model to start from: a run, a diffusers folder or a hub id. To train from "
        "scratch, name a preset: tiny (the default on a CPU), small (the default on a GPU), 0.8B, "
        "2.7B or 30B."
    ),
]
Toml = Annotated[Path | None, Option(help="A TOML file of training settings. Flags override it.")]
Model = Annotated[
    str, Argument(help="A run from `foveate train`, a diffusers folder, or a Hugging Face hub id.")
]
Calibration = Annotated[Path | None, _attention(help="A file from `foveate calibrate`.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The seed of the noise.")]

Timeout = Annotated[
    float | None,
    _ranks(min=1, help="How many seconds to wait for other ranks. The default is 1800."),
]

Sizes = Annotated[list[str] | None, _data("A size to train at, as HEIGHTxWIDTH. May be repeated.")]
Lengths = Annotated[list[int] | None, _data("A length to train at, in frames. May be repeated.")]
Fps = Annotated[float | None, _data("Resample the clips to this frame rate.")]

Keep = Annotated[
    float | None,
    _attention(
        help="The keep ratio: the share of the video's keys that each query attends to "
        "exactly, such as 0.1."
    ),
]
Backend = Annotated[
    str | None,
    _attention(
        help="Which sparse kernels to use: auto (the default), hopper, ampere, triton, "
        "kitchen, or reference, which is slow."
    ),
]


def _tolerance(help: str) -> Any:
    return Annotated[str | None, _attention(help=help, parser=number_or_name, metavar="TEXT")]


ATTENTION = {
    "tolerance": _tolerance(
        "With --dispatch auto, the error that a block's attention may have in training: careful, "
        "balanced (the default), fast, or a relative error."
    ),
    "keep": Keep,
    "mass": Annotated[
        float | None,
        _attention(
            help="In place of --keep, the share of the attention weights that the selected keys "
            "must cover."
        ),
    ],
    "tail": Annotated[
        bool | None,
        _attention(
            "--tail/--no-tail",
            help="Estimate what the keys that are not selected would add (the default), or drop "
            "them.",
        ),
    ],
    "selector": Annotated[
        str | None,
        _attention(
            help="How keys are selected: pooled needs no training, and learned uses the "
            "predictors that a run has trained."
        ),
    ],
    "dispatch": Annotated[
        str | None,
        _attention(
            help="When attention is sparse. With auto, only where that is faster and accurate "
            "enough. With sparse always, and with dense never. trained is like sparse, and also "
            "forecasts steps."
        ),
    ],
    "backend": Backend,
    "costs": Annotated[
        str | None,
        _attention(help="A file from `foveate doctor --out`, with this GPU's kernel times."),
    ],
    "layout": Annotated[
        str | None,
        _ranks(
            help="How the GPUs divide attention: auto, heads (Ulysses), sequence (ring), "
            "heads:N or sequence:N."
        ),
    ],
    "cluster": Annotated[
        str | None,
        _ranks(
            help="A file that describes the nodes and their links, as `foveate cluster` writes it."
        ),
    ],
    "remote_keys": Annotated[
        float | None, _ranks(help="The largest share of other ranks' keys that a rank may fetch.")
    ],
}
SAMPLING = ATTENTION | {
    "tolerance": _tolerance(
        "How much the video may differ from the one without Foveate: careful, balanced (the "
        "default), fast, or a relative error such as 0.1. The other options in this group are "
        "rarely needed."
    ),
    "reuse": Annotated[
        bool | None,
        _attention(
            "--reuse/--no-reuse",
            help="Allow forecasts of steps, and reuse of attention from earlier steps.",
        ),
    ],
    "cache_gib": Annotated[
        float | None, _attention(help="How many GiB of GPU memory the attention cache may take.")
    ],
    "offload_gib": Annotated[
        float | None, _attention(help="How many GiB of CPU memory that cache may also take.")
    ],
    "split_guidance": Annotated[
        bool | None, _ranks("--split-guidance", help="Run each CFG branch on half of the ranks.")
    ],
}
VIDEO = {
    "negative_prompt": Annotated[str | None, Option(help="The negative prompt for CFG.")],
    "image": Annotated[str | None, Option(help="The first frame, for an image-to-video model.")],
    "last_image": Annotated[str | None, Option(help="The last frame, for a model that takes one.")],
    "frames": Annotated[int | None, _video("The number of frames.")],
    "height": Annotated[int | None, _video("The height in pixels.")],
    "width": Annotated[int | None, _video("The width in pixels.")],
    "steps": Annotated[int | None, _video("The number of denoising steps.")],
    "guidance": Annotated[float | None, _video("The CFG scale. 1 turns CFG off.")],
    "guidance_2": Annotated[float | None, _video("The CFG scale of Wan 2.2's second transformer.")],
}
LOADING = {
    "lora": Annotated[
        list[str] | None,
        _model(
            "A LoRA to load: a run, a folder or a .safetensors file. May be repeated. Append :0.8 "
            "to set its strength, and :high, :low or :both to choose Wan 2.2's transformers."
        ),
    ],
    "transformer_file": Annotated[
        list[Path] | None,
        _model(
            "Load the transformer from this .safetensors or .gguf file. For Wan 2.2, give "
            "it twice, with the high-noise one first."
        ),
    ],
    "fp8": Annotated[
        bool | None, _model("Store the transformer's weights in FP8, at half their size.", "--fp8")
    ],
    "scheduler": Annotated[
        str | None, _model("A scheduler class of diffusers to use in place of the model's own.")
    ],
    "shift": Annotated[
        float | None,
        _model("The scheduler's shift. A larger one spends more steps at high sigmas."),
    ],
    "attention_backend": Annotated[
        str | None, _model("The diffusers backend for dense attention, such as sage.")
    ],
    "compile": Annotated[
        bool | None, _model("Compile the transformer's blocks with torch.compile.", "--compile")
    ],
    "fast_decode": Annotated[
        bool | None,
        _model(
            "Decode with Wan's VAE in 16 bits (the default), or in float32 as diffusers does.",
            "--fast-decode/--no-fast-decode",
        ),
    ],
    "offload": Annotated[
        str | None,
        _model(
            "How weights are offloaded to host memory: none, model or group. The default is "
            "the fastest that fits the GPU."
        ),
    ],
    "pipeline": Annotated[
        str | None,
        _model(
            "Another pipeline class of diffusers for the same weights, such as "
            "LTXImageToVideoPipeline."
        ),
    ],
    "argument": Annotated[
        list[str] | None,
        _model(
            "NAME=VALUE: a further argument of the pipeline's call. The value is JSON, "
            "text, or the path of a picture or video. May be repeated."
        ),
    ],
    "fps": Annotated[float | None, _video("The frame rate of the video.")],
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

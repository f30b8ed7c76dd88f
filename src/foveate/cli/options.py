"""Options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from foveate.progress import is_speaker, printable

if TYPE_CHECKING:
    from foveate.sparsity.config import Config


def _attention(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Attention")


def _data(help: str) -> Any:
    return Option(help=help, rich_help_panel="Data (by default, the model's own)")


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
Lora = Annotated[Path | None, Option(help="A LoRA: a run, a folder or a .safetensors file.")]
Model = Annotated[str, Argument(help="A run, a diffusers folder or a hub id.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
NegativePrompt = Annotated[str, Option(help="What guidance steers away from.")]

Keep = Annotated[float | None, _attention(help="Share of keys attended exactly.")]
Mass = Annotated[float | None, _attention(help="Instead of --keep, share of attention to hold.")]
Tail = Annotated[bool | None, _attention("--tail/--no-tail", help="Estimate the other keys.")]
Selector = Annotated[str | None, _attention(help="pooled or learned.")]
Dispatch = Annotated[str | None, _attention(help="auto, sparse or dense.")]
Tolerance = Annotated[float | None, _attention(help="Error of a block that auto allows.")]
Backend = Annotated[str | None, _attention(help="auto, reference, triton or hopper.")]

Sizes = Annotated[list[str] | None, _data("A bucket's HEIGHTxWIDTH; may be repeated.")]
Lengths = Annotated[list[int] | None, _data("A bucket's frames; may be repeated.")]
Fps = Annotated[float | None, _data("Resample the clips to this frame rate.")]

Frames = Annotated[int | None, _video("Number of frames.")]
Height = Annotated[int | None, _video("In pixels.")]
Width = Annotated[int | None, _video("In pixels.")]
Steps = Annotated[int | None, _video("Denoising steps.")]
Guidance = Annotated[float | None, _video("Guidance scale; 1 turns it off.")]


def attention_config(base: "Config", **given: Any) -> "Config":
    """`base`, with the options that were given."""
    from foveate.sparsity.config import changed

    return changed(base, **{name: value for name, value in given.items() if value is not None})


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

"""Options that several commands share."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from foveate.sparsity.config import Config


def _attention(*names: str, help: str) -> Any:
    return Option(*names, help=help, rich_help_panel="Attention")


def _video(help: str) -> Any:
    return Option(help=help, rich_help_panel="Video (by default, the model's own)")


Clips = Annotated[Path, Argument(help="A folder of captioned clips, or its manifest.")]
Preset = Annotated[
    str | None, Option(help="A preset: tiny (the default on a CPU) or small (on a GPU).")
]
Model = Annotated[str, Argument(help="A run, a diffusers folder or a hub id.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="Seed of the random numbers.")]
NegativePrompt = Annotated[str, Option(help="What guidance steers away from.")]

Keep = Annotated[float | None, _attention(help="Share of keys attended exactly.")]
Mass = Annotated[float | None, _attention(help="Instead of --keep, share of attention to hold.")]
Tail = Annotated[bool | None, _attention("--tail/--no-tail", help="Estimate the other keys.")]
Dispatch = Annotated[str | None, _attention(help="auto, sparse or dense.")]
Tolerance = Annotated[float | None, _attention(help="Error of a block that auto allows.")]
Backend = Annotated[str | None, _attention(help="auto, reference, triton or hopper.")]

Frames = Annotated[int | None, _video("Number of frames.")]
Height = Annotated[int | None, _video("In pixels.")]
Width = Annotated[int | None, _video("In pixels.")]
Steps = Annotated[int | None, _video("Denoising steps.")]
Guidance = Annotated[float | None, _video("Guidance scale; 1 turns it off.")]


def attention_config(base: "Config | None" = None, **given: Any) -> "Config":
    """`base`, with the options that were given. `keep` and `mass` replace each other."""
    from foveate.sparsity.config import Config

    given = {name: value for name, value in given.items() if value is not None}
    if given.keys() & {"keep", "mass"}:
        given = {"keep": None, "mass": None, **given}
    return dataclasses.replace(base or Config(), **given)


def training_config(**given: Any) -> "Config":
    """Training is sparse unless told otherwise, and its share of keys is stored with the run."""
    from foveate.ops.attention import DEFAULT_KEEP
    from foveate.sparsity.config import Config

    return attention_config(Config(keep=DEFAULT_KEEP, dispatch="sparse"), **given)

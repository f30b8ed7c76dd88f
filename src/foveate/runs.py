"""A run's folder: the recipe that made a model, and where its parts lie."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from foveate.data.clips import Size
from foveate.files import read_json, write_json
from foveate.kernels import CENTRES, CUBE, GROUP
from foveate.sparsity.config import Config

RECIPE = "run.json"
TRANSFORMER = "transformer"
CODEC = "codec.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"

_FORMAT = "foveate-run", 1
_SHAPES = {"order": "bisection", "group": GROUP, "cube": CUBE, "centres": CENTRES}


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The videos that a model is trained on, and for how long.

    The first `short_steps` take batches of short windows, with dense attention: they teach what
    the scenes look like, cheaply. Later steps take `batch` windows of `frames` frames, from the
    first `clip_frames` of each clip.
    """

    height: int
    width: int
    frames: int
    clip_frames: int
    fps: int
    batch: int
    steps: int
    short_frames: int
    short_batch: int
    short_steps: int
    learning_rate: float

    @property
    def size(self) -> Size:
        return Size(self.frames, self.clip_frames, self.height, self.width)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Everything that a run's weights depend on. `clips` is a digest of names and captions."""

    preset: str
    seed: int
    schedule: Schedule
    attention: Config
    clips: str
    prompts: list[str]

    def save(self, run: Path) -> None:
        write_json(run / RECIPE, *_FORMAT, {**dataclasses.asdict(self), "shapes": _SHAPES})

    @classmethod
    def load(cls, run: Path) -> Self:
        stored: dict[str, Any] = read_json(run / RECIPE, *_FORMAT)
        try:
            if (shapes := stored.pop("shapes")) != _SHAPES:
                raise ValueError(f"it was trained with the shapes {shapes}, not {_SHAPES}")
            stored["schedule"] = Schedule(**stored["schedule"])
            stored["attention"] = Config(**stored["attention"])
            return cls(**stored)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{run / RECIPE} cannot be used: {error!r}") from None

"""The file that goes beside a model's weights: Foveate's settings, and what training taught."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from torch import Tensor

from foveate.files import read_metadata, read_tensors, write_tensors
from foveate.kernels import CENTRES, CUBE, GROUP
from foveate.policy.config import Config, portable

NAME = "foveate.safetensors"
_FORMAT = "foveate-attention", 1
_SHAPES = {"order": "bisection", "group": GROUP, "cube": CUBE, "centres": CENTRES}


def write(folder: Path, config: Config, state: dict[str, Tensor]) -> None:
    settings = json.dumps(dataclasses.asdict(portable(config)), default=float)
    write_tensors(folder / NAME, *_FORMAT, state, settings=settings, shapes=json.dumps(_SHAPES))


def read_config(folder: Path, name: str = NAME) -> Config:
    if not (folder / name).is_file():
        raise FileNotFoundError(f"{folder} has no {name}, which handle.save() and training write")
    metadata = read_metadata(folder / name, *_FORMAT)
    try:
        if (shapes := json.loads(metadata["shapes"])) != _SHAPES:
            raise ValueError(f"it was made with the shapes {shapes}, not {_SHAPES}")
        return Config(**json.loads(metadata["settings"]))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{folder / name} cannot be used: {error!r}") from None


def read_state(folder: Path, name: str = NAME) -> dict[str, Tensor]:
    return read_tensors(folder / name, *_FORMAT)


class HasState(Protocol):
    """A `Handle`."""

    @property
    def config(self) -> Config: ...

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None: ...


def load_into(handle: HasState, folder: Path, name: str = NAME) -> None:
    """The state in a folder, if it has the handle's selector. It may be for one model of two."""
    if read_config(folder, name).selector != handle.config.selector:
        return
    state, own, second = read_state(folder, name), handle.state_dict(), "transformer_2."
    held = {key.startswith(second) for key in state if key != "version"}
    if len(held) == 1 and any(key.startswith(second) for key in own):
        state = {key: x for key, x in own.items() if key.startswith(second) not in held} | state
    elif held == {True}:
        state = {key.removeprefix(second): x for key, x in state.items()}
    try:
        handle.load_state_dict(state)
    except ValueError as error:
        raise ValueError(f"{folder / name}: {error}") from None

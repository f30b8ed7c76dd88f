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
FOR_REFERENCES = "transformer_ref"
"""The name of MiniMax-H3's second transformer, which replaces the first if there are references."""

_SECOND_PREFIXES = "transformer_2.", f"{FOR_REFERENCES}."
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
    state = _matched(read_state(folder, name), handle.state_dict())
    try:
        handle.load_state_dict(state)
    except ValueError as error:
        raise ValueError(f"{folder / name}: {error}") from None


def _prefix(key: str) -> str:
    """What a state's key begins with to name its transformer. The first one has no prefix."""
    return next((prefix for prefix in _SECOND_PREFIXES if key.startswith(prefix)), "")


def _matched(state: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adapt a stored `state` to the transformers of a handle, whose present state is `own`.

    A transformer for which nothing was stored keeps its present state.
    """
    held, loaded = ({_prefix(key) for key in each if key != "version"} for each in (state, own))
    if held == {"", f"{FOR_REFERENCES}."}:
        return {key: x for key, x in state.items() if key == "version" or _prefix(key) in loaded}
    if len(held) != 1:
        return state
    # The stored state is of one transformer. If that is a second one, it gets the prefix of this
    # handle's second transformer, or no prefix if the handle has only one.
    (before,) = held
    second = next((prefix for prefix in _SECOND_PREFIXES if prefix in loaded), "")
    after = second if before else ""
    renamed = {
        key if key == "version" else after + key.removeprefix(before): x for key, x in state.items()
    }
    return {key: x for key, x in own.items() if _prefix(key) != after} | renamed

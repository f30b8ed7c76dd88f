"""Writing files so that a crash leaves the old one or the new one, and versioned formats."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

_PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    workshop = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=path.parent))
    try:
        draft = workshop / path.name
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            flush(file)
        if draft.is_dir() and path.exists():
            path.rename(workshop / f"{path.name}.old")
        draft.replace(path)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_name(name: str) -> str:
    return _PARTIAL + name


def remove_partial(folder: Path) -> None:
    """Remove what killed writers left in `folder`. No other process may be writing there."""
    for leftover in folder.glob(partial_name("*")):
        shutil.rmtree(leftover, ignore_errors=True)


def check_writable(folder: Path) -> None:
    """Make `folder`, and fail now, not after a long job, if files cannot be written in it."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    document = {"format": kind, "version": version, **content}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    return document if isinstance(document, dict) else {}


def format_of(path: Path) -> object:
    """The kind that a JSON file names."""
    return _document(path).get("format")


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """What `write_json` was given, from a file of this `kind` and `version`."""
    _check_format(path, document := _document(path), kind, version)
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def write_tensors(
    path: Path, kind: str, version: int, tensors: dict[str, Tensor], **metadata: str
) -> None:
    stored = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    with replacing(path) as draft:
        try:
            save_file(stored, draft, {"format": kind, "version": str(version), **metadata})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


@contextmanager
def opened_tensors(path: Path, kind: str, version: int) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            _check_format(path, file.metadata() or {}, kind, version)
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def read_tensors(path: Path, kind: str, version: int) -> dict[str, Tensor]:
    with opened_tensors(path, kind, version) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_metadata(path: Path, kind: str, version: int) -> dict[str, str]:
    with opened_tensors(path, kind, version) as file:
        return file.metadata()


def _check_format(path: Path, header: dict[str, Any], kind: str, version: int) -> None:
    if header.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if str(header.get("version")) != str(version):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this Foveate reads version "
            f"{version}; upgrade Foveate"
        )

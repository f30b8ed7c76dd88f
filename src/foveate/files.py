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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file, or a folder of files, that then takes the place of `path`.

    A folder's files are moved one by one, each whole.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    workshop = Path(tempfile.mkdtemp(prefix=".partial-", dir=path.parent))
    try:
        draft = workshop / path.name
        yield draft
        moves = [(draft, path)]
        if draft.is_dir():
            path.mkdir(exist_ok=True)
            moves = [(file, path / file.name) for file in draft.iterdir()]
        for file, _ in moves:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        for file, target in moves:
            file.replace(target)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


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


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    """What `write_json` was given, from a file of this `kind` and `version`."""
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    _check_format(path, document if isinstance(document, dict) else {}, kind, version)
    return {key: value for key, value in document.items() if key not in ("format", "version")}


def write_tensors(path: Path, kind: str, version: int, tensors: dict[str, Tensor]) -> None:
    stored = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
    with replacing(path) as draft:
        try:
            save_file(stored, draft, {"format": kind, "version": str(version)})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def read_tensors(path: Path, kind: str, version: int) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            _check_format(path, file.metadata() or {}, kind, version)
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _check_format(path: Path, header: dict[str, Any], kind: str, version: int) -> None:
    if header.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if str(header.get("version")) != str(version):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this Foveate reads version "
            f"{version}; upgrade Foveate"
        )

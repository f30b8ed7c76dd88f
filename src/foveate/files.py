"""Writing files so that a crash leaves the old one or the new one, and versioned formats."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

_PARTIAL = ".partial-"
_DIGEST = "crc32"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    workshop = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=path.parent))
    try:
        draft = workshop / path.name
        yield draft
        settle(draft)
        if draft.is_dir() and path.exists():
            path.rename(workshop / f"{path.name}.old")
        draft.replace(path)
    finally:
        shutil.rmtree(workshop, ignore_errors=True)


def settle(draft: Path) -> None:
    """Put a file or a folder on the disk, with the modes of the umask; safetensors sets its own."""
    (usual := draft.with_name(partial_name(f"{draft.name}.mode"))).touch()
    mode = usual.stat().st_mode
    usual.unlink()
    for path in [*draft.rglob("*"), draft] if draft.is_dir() else [draft]:
        if path.is_file():
            path.chmod(mode)
        flush(path)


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


def prepare_output(path: Path) -> None:
    """Check that a file can be written, and remove what killed writers of it have left."""
    check_writable(path.parent)
    for leftover in path.parent.glob(partial_name("*")):
        if (leftover / path.name).exists():
            shutil.rmtree(leftover, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    document = {"format": kind, "version": version, **content}
    write_text(path, json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def _document(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except (RecursionError, ValueError) as error:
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
            header = {"format": kind, "version": str(version), **metadata}
            save_file(stored, draft, {**header, _DIGEST: _digest(stored, header)})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from None


def _digest(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    digest = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name, x in sorted(tensors.items()):
        digest = zlib.crc32(f"{name} {x.dtype} {list(x.shape)}".encode(), digest)
        digest = zlib.crc32(x.reshape(-1).view(torch.uint8).numpy().data, digest)
    return f"{digest:08x}"


def _read(path: Path, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The first release wrote no digest, so a file may have none."""
    try:
        with safe_open(path, "pt") as file:
            _check_format(path, metadata := dict(file.metadata() or {}), kind, version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if (digest := metadata.pop(_DIGEST, None)) and digest != _digest(tensors, metadata):
        raise ValueError(f"{path} is damaged: it does not match its digest")
    return tensors, metadata


def read_tensors(path: Path, kind: str, version: int) -> dict[str, Tensor]:
    return _read(path, kind, version)[0]


def read_metadata(path: Path, kind: str, version: int) -> dict[str, str]:
    return _read(path, kind, version)[1]


def _check_format(path: Path, header: dict[str, Any], kind: str, version: int) -> None:
    if header.get("format") != kind:
        raise ValueError(f"{path} is not a {kind} file")
    if str(header.get("version")) != str(version):
        raise ValueError(
            f"{path} has format version {header.get('version')}, and this Foveate reads version "
            f"{version}; upgrade Foveate"
        )

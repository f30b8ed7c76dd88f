"""The list of a folder's parts and their digests, for files whose format has no room for one."""

import zlib
from collections.abc import Iterable
from pathlib import Path

from foveate.files import read_json, write_json

NAME = "parts.json"
COMFYUI_LORA = "comfyui/lora.safetensors"
_FORMAT = "foveate-parts", 1
_BLOCK = 2**24
_SAMPLES, _SAMPLE = 256, 2**12


def _digest(path: Path) -> str:
    digest = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest = zlib.crc32(block, digest)
    return f"{digest:08x}"


def record(folder: Path) -> None:
    """List every file that `folder` has now."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    digests = {path.relative_to(folder).as_posix(): _digest(path) for path in found}
    write_json(folder / NAME, *_FORMAT, {"crc32": digests})


def check(folder: Path) -> None:
    """Raise a ValueError for a part that is missing or damaged. The first release listed none."""
    if not (folder / NAME).is_file():
        return
    if not isinstance(listed := read_json(folder / NAME, *_FORMAT).get("crc32"), dict):
        raise ValueError(f"{folder / NAME} is damaged")
    for name, digest in listed.items():
        if not (folder / name).is_file():
            if name == COMFYUI_LORA:
                continue  # users move it into ComfyUI, and Foveate never reads it
            raise ValueError(f"{folder / name} is missing")
        if _digest(folder / name) != digest:
            raise ValueError(f"{folder / name} is damaged: it does not match its digest")


def identity(files: Iterable[Path]) -> str | None:
    """A digest of samples from all over some large files, which tells one model from another."""
    digest = None
    for path in sorted(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(0, size, max(_SAMPLE, size // _SAMPLES)):
                file.seek(place)
                digest = zlib.crc32(file.read(_SAMPLE), digest or 0)
    return None if digest is None else f"{digest:08x}"

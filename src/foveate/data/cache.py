"""Latents, text embeddings and recorded calls on disk, named by what they were made from.

A changed clip, caption, size or encoder gives another name, so no entry is ever stale.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from foveate import files
from foveate.data.clips import Bucket, Piece, shared_out
from foveate.data.encoders import Encoder
from foveate.data.manifest import Clip
from foveate.data.video import READER, Facts, inspect_video
from foveate.pipelines.spec import Tensors

_NOTE = "foveate-clip", 1
_ENTRY = "foveate-cache", 1


class Item(NamedTuple):
    """A piece of a clip, encoded."""

    bucket: Bucket
    latents: Path
    text: Path


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def load(entry: Path) -> dict[str, Tensor]:
    return files.read_tensors(entry, *_ENTRY)


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, name: str, suffix: str) -> Path:
        return self.folder / name[:2] / (name + suffix)

    def _noted(self, clip: Path, question: object, answer: Callable[[], Any]) -> Any:
        """`answer()`, or what it gave before if the file has not been touched since."""
        try:
            stat = clip.stat()
        except OSError as error:
            raise ValueError(error.strerror) from None
        marks = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        path = self._path(_digest(str(clip.resolve()), marks, question), ".json")
        try:
            return files.read_json(path, *_NOTE)["answer"]
        except (FileNotFoundError, ValueError, KeyError):
            files.write_json(path, *_NOTE, {"answer": (found := answer())})
            return found

    def inspect(self, clip: Path, most: int, fps: float | None) -> Facts:
        return Facts(
            *self._noted(clip, (most, fps, READER), lambda: inspect_video(clip, most, fps))
        )

    def content(self, clip: Path) -> str:
        """A digest of a file's bytes."""

        def digest() -> str:
            with clip.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        return self._noted(clip, "sha256", digest)

    def entry(self, facts: tuple[object, ...], make: Callable[[], Tensors]) -> Path:
        """The file for these `facts`. If it is missing or damaged, `make` gives its content."""
        path = self._path(_digest(*facts), ".safetensors")
        try:
            load(path)
        except (FileNotFoundError, ValueError):
            files.write_tensors(path, *_ENTRY, dict(make()))
        return path

    def marks(self, clips: list[Clip], prompts: Iterable[str]) -> list[str]:
        """A short digest of each clip's bytes and caption, and of each prompt."""
        found = shared_out("Checking clips", clips, lambda c: (self.content(c.path), c.caption))
        return [_digest(*each)[:12] for each in (*found, *zip(prompts))]

    def texts(self, encoder: Encoder, captions: Iterable[str]) -> dict[str, Path]:
        def embed(caption: str) -> Path:
            return self.entry((encoder.fingerprint, caption), lambda: encoder.embed(caption))

        distinct = list(dict.fromkeys(captions))
        entries = shared_out("Encoding captions", distinct, embed)
        encoder.release()
        return dict(zip(distinct, entries, strict=True))

    def items(
        self, encoder: Encoder, pieces: list[Piece], fps: float | None, texts: dict[str, Path]
    ) -> list[Item]:
        """An item for each piece. One piece is in memory at a time."""

        def tensors(video: Tensor) -> Tensors:
            found = {"value": encoder.encode(video), **encoder.conditions(video)}
            return {name: x.half() for name, x in found.items()}

        def encode(piece: Piece) -> Item:
            cut = piece.start, piece.frames, piece.bucket[1:], fps, READER
            facts = encoder.fingerprint, self.content(piece.clip.path), cut
            path = self.entry(facts, lambda: tensors(piece.read(fps)))
            return Item(piece.bucket, path, texts[piece.clip.caption])

        found = shared_out("Encoding clips", pieces, encode)
        encoder.release()
        return found

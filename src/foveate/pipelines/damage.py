"""Finds the damaged file behind a checkpoint's failure to load, which loaders rarely name."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from diffusers import DiffusionPipeline
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open


def _read_gguf(path: Path) -> object:
    import gguf

    return gguf.GGUFReader(path)


def _read_sentencepiece(path: Path) -> object:
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(str(path))


_READERS: dict[str, Callable[[Path], object]] = {
    "*.safetensors": lambda path: safe_open(path, "pt"),
    "*.json": lambda path: json.loads(path.read_bytes()),
    "*.gguf": _read_gguf,
    "spiece.model": _read_sentencepiece,
}


def _files_of(place: str | Path) -> list[Path]:
    """A file itself, or those of a folder or a cached hub id and of its subfolders."""
    if not (path := Path(place)).exists():
        index = try_to_load_from_cache(str(place), DiffusionPipeline.config_name)
        return _files_of(Path(index).parent) if isinstance(index, str) else []
    return [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("*/*")])


def _damage_of(file: Path) -> str | None:
    try:
        for pattern, read in _READERS.items():
            if file.match(pattern) and file.is_file():
                read(file)
    except ImportError:
        return None
    except Exception as error:  # each format's reader has exceptions of its own
        return f"{file} is damaged or incomplete, so download it again: {error}"
    return None


@contextmanager
def naming_damage(place: str | Path) -> Iterator[None]:
    """If loading from `place` fails and one of its files cannot be read, name that file."""
    try:
        yield
    except Exception as error:
        if damage := next(filter(None, map(_damage_of, _files_of(place))), None):
            raise ValueError(damage) from error
        raise

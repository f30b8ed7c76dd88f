"""Files of prompts, and the names under which VBench looks for their videos."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from foveate.data import tables

_COLUMNS = "prompt_en", *tables.CAPTION_COLUMNS  # the first is VBench's
_LONGEST_NAME = 230  # bytes, which leaves room for a number and a draft's prefix


def read_prompts(path: Path) -> list[str]:
    """One to a line, or a table as a manifest is, or a JSON list of texts."""
    if not path.is_file():
        raise FileNotFoundError(f"the file of prompts {path} does not exist")
    if path.suffix.lower() not in tables.SUFFIXES:
        prompts = [line.strip() for line in tables.read_text(path).split("\n") if line.strip()]
    elif (records := tables.read_records(path, _has_prompts)) is None:
        raise ValueError(f"{path} needs a header row or keys with one of {', '.join(_COLUMNS)}")
    else:
        prompts = tables.each_of(records, _prompt_of)
    if not prompts:
        raise ValueError(f"{path} has no prompts")
    return prompts


def _has_prompts(names: Collection[str]) -> bool:
    return any(name in names for name in _COLUMNS)


def _prompt_of(record: tables.Record) -> str:
    if not isinstance(prompt := record.first(_COLUMNS), str) or not prompt.strip():
        raise ValueError("a prompt is needed, as text")
    return prompt.strip()


def video_name(prompt: str, sample: int) -> str:
    """A prompt that cannot be a file's name gets one from its start and a digest."""
    raw = prompt.encode(errors="replace")
    if re.search(r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^[.-]|^$", prompt) or len(raw) > _LONGEST_NAME:
        start = re.sub(r"[^A-Za-z0-9]+", " ", prompt)[:80].strip()
        prompt = f"{start} {hashlib.sha256(raw).hexdigest()[:8]}".strip()
    return f"{prompt}-{sample}.mp4"

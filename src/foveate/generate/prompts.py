"""Files of prompts, and the names under which VBench looks for their videos."""

import hashlib
import json
import re
from pathlib import Path

from foveate.data.tables import read_text

_LONGEST_NAME = 230  # bytes, which leaves room for a number and a draft's prefix


def read_prompts(path: Path) -> list[str]:
    """One to a line, or JSON: a list of texts, or VBench's list of entries with `prompt_en`."""
    if not path.is_file():
        raise FileNotFoundError(f"the file of prompts {path} does not exist")
    text = read_text(path)
    found = re.split(r"\r\n|\r|\n", text)
    if path.suffix.lower() == ".json":
        try:
            listed = json.loads(text)
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        entries = listed if isinstance(listed, list) else [None]
        found = [entry.get("prompt_en") if isinstance(entry, dict) else entry for entry in entries]
        if not all(isinstance(prompt, str) for prompt in found):
            raise ValueError(f"{path} must be a list of prompts, or of entries with prompt_en")
    if not (prompts := [prompt.strip() for prompt in found if prompt.strip()]):
        raise ValueError(f"{path} has no prompts")
    return prompts


def video_name(prompt: str, sample: int) -> str:
    """A prompt that cannot be a file's name gets one from its start and a digest."""
    raw = prompt.encode(errors="replace")
    if re.search(r"[/\\\x00-\x1f\x7f\ud800-\udfff]|^[.-]|^$", prompt) or len(raw) > _LONGEST_NAME:
        start = re.sub(r"[^A-Za-z0-9]+", " ", prompt)[:80].strip()
        prompt = f"{start} {hashlib.sha256(raw).hexdigest()[:8]}".strip()
    return f"{prompt}-{sample}.mp4"

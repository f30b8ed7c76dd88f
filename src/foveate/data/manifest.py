"""A folder's clips and their captions, from its `metadata.csv`."""

import codecs
import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

_PATH_COLUMNS = ("file_name", "filename", "video", "video_path", "path")
_CAPTION_COLUMNS = ("caption", "prompt", "text")
_LARGEST_BYTES = 256 * 2**20


class Clip(NamedTuple):
    path: Path
    caption: str


def read_manifest(folder: Path) -> list[Clip]:
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder of clips")
    manifest = next((f for f in folder.iterdir() if f.name.lower() == "metadata.csv"), None)
    if manifest is None:
        raise FileNotFoundError(
            f"{folder} has no metadata.csv; it needs the columns file_name and caption"
        )
    text = _decode(manifest)
    for delimiter in ",;\t|":
        if (clips := _read_table(manifest, text, delimiter)) is not None:
            if not clips:
                raise ValueError(f"{manifest} lists no clips")
            return clips
    raise ValueError(
        f"{manifest} needs a header row with one of {', '.join(_PATH_COLUMNS)} and one of "
        f"{', '.join(_CAPTION_COLUMNS)}"
    )


def _decode(path: Path) -> str:
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{path} is larger than {_LARGEST_BYTES // 2**20} MiB")
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8") from None


def _read_table(path: Path, text: str, delimiter: str) -> list[Clip] | None:
    """The rows below the header, or None if no row is a header with this delimiter."""
    lines = io.StringIO(text, newline="")
    above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # Strict, so that a quote left open does not swallow the rows after it.
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    clips = []
    try:
        for header in above:
            names = [re.sub(r"[\s_-]+", "_", cell.strip().lower()) for cell in header]
            file, caption = (
                next((names.index(name) for name in wanted if name in names), -1)
                for wanted in (_PATH_COLUMNS, _CAPTION_COLUMNS)
            )
            if file >= 0 and caption >= 0:
                break
        else:
            return None
        for row in rows:
            cells = [cell.strip() for cell in row]
            if not any(cells) or row == header:
                continue
            if any(cells[len(header) :]):
                raise csv.Error("more cells than the header has; quote the caption")
            if len(cells) <= max(file, caption) or not cells[file]:
                raise csv.Error("a file name and a caption are needed")
            clips.append(Clip(path.parent / cells[file].replace("\\", "/"), cells[caption]))
    except csv.Error as error:
        raise ValueError(f"{path}, line {above.line_num + rows.line_num}: {error}") from None
    return clips

"""Text, CSV and JSON files as people save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from foveate.progress import some_of

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
CAPTION_COLUMNS = ("caption", "prompt", "text", "cap")
TEXT_ALONE = "text"
"""The column of an entry of JSON that is no object."""

_LARGEST_BYTES = 256 * 2**20
_Value = TypeVar("_Value")


class Record(NamedTuple):
    """A row or an object, by column names in lower case. `where` names it in a message."""

    where: str
    fields: dict[str, Any]

    def first(self, names: Sequence[str]) -> Any:
        """The value of the first of these columns that is not empty, or a list's first entry."""
        values = [self.fields[name] for name in names if name in self.fields]
        value = next((value for value in values if value), values[0] if values else None)
        return value[0] if isinstance(value, list) and value else value


def each_of(records: Sequence[Record], read: Callable[[Record], _Value]) -> list[_Value]:
    """Apply `read` to every record. All of its ValueErrors are raised together, as one."""
    values, faults = [], []
    for record in records:
        try:
            values.append(read(record))
        except ValueError as error:
            faults.append(f"{record.where}: {error}")
    if faults:
        raise ValueError("; ".join(some_of(faults, 3)))
    return values


def read_text(path: Path) -> str:
    """The file's text, with every line ending as `\\n`."""
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{path} is larger than {_LARGEST_BYTES // 2**20} MiB")
    raw = path.read_bytes()
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text; save the file as UTF-8")
    return re.sub(r"\r+\n?", "\n", text) if "\r\n" in text else text.replace("\r", "\n")


def _column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_records(path: Path, is_header: Callable[[Collection[str]], bool]) -> list[Record] | None:
    """The records of a CSV, JSON or JSON Lines file, or None if it lacks the columns wanted."""
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl"):
        records = _objects(path, text)
        return records if not records or any(is_header(r.fields) for r in records) else None
    tables = (_rows(path, text, delimiter, is_header) for delimiter in ",;\t|")
    return next((table for table in tables if table is not None), None)


def _objects(path: Path, text: str) -> list[Record]:
    """Takes a list of objects, or objects one after another, whatever the file's suffix."""
    records: list[Record] = []
    decoder, space, end = json.JSONDecoder(), re.compile(r"\s*"), 0
    while (start := space.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"{path}, line {error.lineno}, is not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise ValueError(
                f"{path} is nested too deeply, or has a number with too many digits"
            ) from None
        for entry in value if isinstance(value, list) else [value]:
            pairs = entry.items() if isinstance(entry, dict) else [(TEXT_ALONE, entry)]
            where = f"{path}, entry {len(records) + 1}"
            records.append(Record(where, {_column(name): field for name, field in pairs}))
    return records


def _rows(
    path: Path, text: str, delimiter: str, is_header: Callable[[Collection[str]], bool]
) -> list[Record] | None:
    lines = io.StringIO(text)
    above = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    # Strict, so that a quote left open does not swallow the rows after it.
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)

    def where() -> str:
        return f"{path}, line {above.line_num + rows.line_num}"

    try:
        header = next((row for row in above if is_header([*map(_column, row)])), None)
        if header is None:
            return None
        records, names = [], [*map(_column, header)]
        named = 1 + max(at for at, name in enumerate(names) if name)
        for row in rows:
            if any(cell.strip() for cell in row[named:]):
                raise csv.Error("more cells than the header has; quote the caption")
            if row != header and any(cell.strip() for cell in row):
                records.append(Record(where(), dict(zip(names, row, strict=False))))
    except csv.Error as error:
        raise ValueError(f"{where()}: {error}") from None
    return records

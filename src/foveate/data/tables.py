"""Text, CSV and JSON files as people save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

_LARGEST_BYTES = 256 * 2**20


class Record(NamedTuple):
    """A row or an object, by column names in lower case. `where` names it in a message."""

    where: str
    fields: dict[str, Any]


def read_text(path: Path) -> str:
    """The file's text, with every line ending as `\\n`."""
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{path} is larger than {_LARGEST_BYTES // 2**20} MiB")
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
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
        for entry in value if isinstance(value, list) else [value]:
            pairs = entry.items() if isinstance(entry, dict) else ()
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
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error("more cells than the header has; quote the caption")
            if row != header and any(cell.strip() for cell in row):
                records.append(Record(where(), dict(zip(names, row, strict=False))))
    except csv.Error as error:
        raise ValueError(f"{where()}: {error}") from None
    return records

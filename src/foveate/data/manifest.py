"""A data set's clips and captions, in whichever of the common layouts it has."""

import csv
import io
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from foveate.data import pictures
from foveate.data.tables import CAPTION_COLUMNS, Record, each_of, read_records, read_text
from foveate.data.tables import SUFFIXES as _TABLE_SUFFIXES
from foveate.files import write_text
from foveate.progress import say, some_of

_PATH_COLUMNS = ("file_name", "filename", "video_path", "video", "path", "image_path", "image")
_WEBVID_COLUMNS = {"videoid", "page_dir", "name"}
_CAPTION_LISTS = ("prompts.txt", "prompt.txt", "captions.txt")
_EMPTY = "the caption is empty, so this clip is trained without one"
CAPTIONS = "metadata.csv"
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v", ".gif")


class Clip(NamedTuple):
    path: Path
    caption: str

    @property
    def is_image(self) -> bool:
        return self.path.suffix.lower() in pictures.SUFFIXES


def read_manifest(source: Path) -> list[Clip]:
    """The clips of a folder, or of one manifest in it. A listed clip need not exist."""
    if not source.exists():
        raise FileNotFoundError(f"{source} is not a folder of clips or a manifest")
    clips = _from_folder(source) if source.is_dir() else _from_file(source)
    if not clips:
        raise ValueError(f"{source} lists no clips")
    return clips


def write_captions(folder: Path, captions: Mapping[str, str]) -> None:
    """Write the folder's `CAPTIONS`, from each clip's file name and caption."""
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([("file_name", "caption"), *captions.items()])
    write_text(folder / CAPTIONS, table.getvalue())


def _files(folder: Path) -> dict[str, Path]:
    """A folder's files by lower-case name, without hidden ones such as macOS adds to zips."""
    found = (file for file in sorted(folder.iterdir()) if file.is_file() and file.name[0] != ".")
    return {file.name.lower(): file for file in found}


def _from_folder(folder: Path) -> list[Clip]:
    files = _files(folder)
    tables = [file for file in files.values() if file.suffix.lower() in _TABLE_SUFFIXES]
    manifests = [file for file in tables if file.stem.lower() in ("metadata", "videos2caption")]
    manifests += [files["videos.txt"]] if "videos.txt" in files else []
    parsed: dict[Path, list[Record]] = {}
    if not manifests:
        # Downloaders leave a JSON file beside each video, which describes that video alone.
        stems = {file.stem for file in files.values() if file.suffix.lower() in VIDEO_SUFFIXES}
        tables = [file for file in tables if file.stem not in stems]
        parsed = {file: found for file in tables if (found := read_records(file, _is_header))}
        manifests = list(parsed)
    if len(manifests) > 1:
        names = ", ".join(file.name for file in manifests[:5])
        raise ValueError(f"{folder} has several manifests ({names}); give the path of one")
    if parsed:
        return _from_records(parsed[manifests[0]], folder)
    if manifests:
        return _from_file(manifests[0])
    if clips := _from_sidecars(folder):
        return clips
    if tables:
        return _from_file(tables[0])  # which says what the table lacks
    raise FileNotFoundError(
        f"{folder} has no metadata.csv with the columns file_name and caption, no other manifest, "
        "and no videos with a .txt caption beside them"
    )


def _from_file(path: Path) -> list[Clip]:
    if path.suffix.lower() == ".txt":
        return _from_lines(path)
    records = read_records(path, _is_header)
    if records is None:
        raise ValueError(
            f"{path} needs a header row or keys with one of {', '.join(_PATH_COLUMNS)} and one of "
            f"{', '.join(CAPTION_COLUMNS)}"
        )
    return _from_records(records, path.parent)


def _is_header(names: Collection[str]) -> bool:
    plain = all(
        any(name in names for name in wanted) for wanted in (_PATH_COLUMNS, CAPTION_COLUMNS)
    )
    return plain or set(names) >= _WEBVID_COLUMNS


def _tell(lines: list[str]) -> None:
    for line in some_of(lines):
        say(line)


def _from_records(records: list[Record], folder: Path) -> list[Clip]:
    clips = each_of(records, lambda record: _clip_of(record, folder))
    pairs = zip(records, clips, strict=True)
    _tell([f"{record.where}: {_EMPTY}" for record, clip in pairs if not clip.caption])
    return clips


def _clip_of(record: Record, folder: Path) -> Clip:
    name, caption = record.first(_PATH_COLUMNS), record.first(CAPTION_COLUMNS)
    if name is None and record.fields.keys() >= _WEBVID_COLUMNS:
        page, video = (str(record.fields[key]).strip() for key in ("page_dir", "videoid"))
        name, caption = f"{page}/{video}.mp4", record.fields["name"]
    if not isinstance(name, str) or not name.strip() or not isinstance(caption, str):
        raise ValueError("a file name and a caption are needed, as text")
    return Clip(_locate(folder, name), caption.strip())


def _locate(folder: Path, name: str) -> Path:
    name = name.strip().replace("\\", "/")
    places = [folder / name, folder / "videos" / name, folder / "video" / name]
    return next((place for place in places if place.is_file()), places[0])


def _from_lines(videos: Path) -> list[Clip]:
    files = _files(videos.parent)
    captions = next((files[name] for name in _CAPTION_LISTS if name in files), None)
    if captions is None:
        raise FileNotFoundError(f"{videos} needs one of {', '.join(_CAPTION_LISTS)} beside it")
    names, texts = (
        [line.strip() for line in read_text(file).split("\n") if line.strip()]
        for file in (videos, captions)
    )
    if len(names) != len(texts):
        raise ValueError(f"{videos} has {len(names)} lines, and {captions.name} has {len(texts)}")
    return [Clip(_locate(videos.parent, n), t) for n, t in zip(names, texts, strict=True)]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files at any depth that are not hidden. Links are followed, to each folder once."""
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name[0] != "." and not entry.is_dir():
            yield entry
        elif entry.name[0] != "." and entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _from_sidecars(folder: Path) -> list[Clip]:
    """Videos and images at any depth, each with its caption in a .txt file of the same name."""
    visible = list(_walk(folder, set(folder.resolve().parents)))
    captions = {file.with_suffix(""): file for file in visible if file.suffix.lower() == ".txt"}
    videos = {
        file: captions.get(file.with_suffix(""))
        for file in visible
        if file.suffix.lower() in VIDEO_SUFFIXES
    }
    # An image with a video's name is its thumbnail, and one with no caption is no clip.
    taken = {file.with_suffix("") for file in videos}
    for file in visible:
        stem = file.with_suffix("")
        if file.suffix.lower() in pictures.SUFFIXES and stem in captions and stem not in taken:
            videos[file] = captions[stem]
    if not any(videos.values()):
        return []
    _tell([f"Skipped {x}: it has no {x.stem}.txt" for x, caption in videos.items() if not caption])
    clips = [Clip(x, read_text(caption).strip()) for x, caption in videos.items() if caption]
    _tell([f"{videos[clip.path]}: {_EMPTY}" for clip in clips if not clip.caption])
    return clips

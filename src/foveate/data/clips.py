"""What training takes from each clip of a data set, and why any is skipped."""

import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field
from torch import Tensor

from foveate import ranks
from foveate.data.manifest import Clip
from foveate.data.pictures import LARGEST_SIDE
from foveate.data.video import Facts, inspect_video, read_video
from foveate.progress import bar, say, some_of
from foveate.schema import Section, Whole

_Side = Annotated[int, Field(ge=1, le=LARGEST_SIDE)]
Frames = Annotated[int, Field(ge=1, le=1024)]
_Task = TypeVar("_Task")
_Result = TypeVar("_Result")
_CLIPS_PER_HELD_OUT = 50
_LIKE_SHAPES = 0.1  # in the logarithm of the aspect ratio


class Data(Section):
    """The `[data]` table of a training config, which the manual describes."""

    sizes: Annotated[tuple[tuple[_Side, _Side], ...], Field(min_length=1)]
    frames: Annotated[tuple[Frames, ...], Field(min_length=1)]
    clip_frames: Frames | None = None
    fps: Annotated[float, Field(ge=0.1, le=240)] | None = None
    held_out: Whole = 16
    cache: str | None = None


class Bucket(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Piece(NamedTuple):
    """`frames` frames of a clip from `start`. Windows of the bucket's length are cut from it."""

    clip: Clip
    bucket: Bucket
    start: int
    frames: int
    trimmed: bool

    def read(self, fps: float | None) -> Tensor:
        try:
            video = read_video(self.clip.path, self.frames, *self.bucket[1:], fps, self.start)
        except ValueError as error:
            raise ValueError(f"{self.clip.path} can no longer be read: {error}") from None
        if len(video) < self.frames:
            raise ValueError(f"{self.clip.path} changed while it was read; repeat the command")
        return video


class Survey(NamedTuple):
    training: list[Piece]
    held_out: list[Piece]
    skipped: list[tuple[Clip, str]]

    @property
    def main_bucket(self) -> Bucket:
        """The most common bucket. Those of videos come before those of single pictures."""
        counts = Counter(piece.bucket for piece in self.training)
        return max(counts, key=lambda bucket: (bucket.frames > 1, counts[bucket]))


def _size(facts: Facts, sizes: tuple[tuple[int, int], ...]) -> tuple[int, int]:
    """Of the sizes most like the clip in shape, the largest that it fills, or else the smallest."""
    shape = facts.width / facts.height
    unlike = {size: abs(math.log(size[1] / size[0] / shape)) for size in sizes}
    like = [size for size in sizes if unlike[size] <= min(unlike.values()) + _LIKE_SHAPES]
    filled = [size for size in like if math.prod(size) <= facts.height * facts.width]
    return max(filled, key=math.prod) if filled else min(like, key=math.prod)


def _piece(clip: Clip, facts: Facts, data: Data) -> Piece:
    lengths = [1] if clip.is_image else [n for n in data.frames if n <= facts.frames]
    if not lengths:
        rate = "" if data.fps is None else f" at {data.fps:g} a second"
        raise ValueError(f"it has {facts.frames} of the {min(data.frames)} frames needed{rate}")
    bucket = Bucket(max(lengths), *_size(facts, data.sizes))
    frames = min(facts.frames, max(bucket.frames, data.clip_frames or 0))
    return Piece(clip, bucket, 0, frames, facts.frames > frames)


def shared_out(title: str, tasks: list[_Task], do: Callable[[_Task], _Result]) -> list[_Result]:
    """Divide the tasks among the ranks, and give every rank all results in order."""

    def own_share() -> list[_Result]:
        share, results = tasks[ranks.rank() :: ranks.count()], []
        with bar(title if tasks else None, len(share)) as advance:
            for task in share:
                results.append(do(task))
                advance()
        return results

    shares = ranks.each(own_share)
    return [shares[index % len(shares)][index // len(shares)] for index in range(len(tasks))]


def survey(
    clips: list[Clip],
    data: Data,
    inspect: Callable[[Path, int, float | None], Facts] = inspect_video,
) -> Survey:
    """Choose a bucket for each clip. Skipped clips are named, and it raises if none is left."""
    most = max(data.clip_frames or 0, *data.frames) + max(data.frames)

    def look(clip: Clip) -> tuple[Piece, int] | str:
        try:
            facts = inspect(clip.path, most, data.fps)
            return _piece(clip, facts, data), facts.frames
        except ValueError as error:
            return str(error)

    result, spare = Survey([], [], []), []
    for clip, outcome in zip(clips, shared_out("Reading clips", clips, look), strict=True):
        if isinstance(outcome, str):
            result.skipped.append((clip, outcome))
            continue
        piece, frames = outcome
        result.training.append(piece)
        if frames >= piece.frames + piece.bucket.frames:
            spare.append(piece._replace(start=piece.frames, frames=piece.bucket.frames))
    for line in some_of([f"Skipped {clip.path}: {why}" for clip, why in result.skipped]):
        say(line)
    if not (kept := len(result.training)):
        raise ValueError(
            f"none of the {len(clips)} clips can be used; {clips[0].path}: {result.skipped[0][1]}"
        )
    trimmed = sum(piece.trimmed for piece in result.training)

    count = min(data.held_out, len(spare) or kept // _CLIPS_PER_HELD_OUT)
    for index in reversed(range(count)):
        place = index * (len(spare) or kept) // count
        result.held_out.insert(0, spare[place] if spare else result.training.pop(place))
    kind = "later windows" if spare else "clips"
    say(f"Kept {kept} of {len(clips)} clips, {trimmed} trimmed; {count} {kind} are held out")
    return result

"""Which of a data set's clips are usable, and their latents."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from foveate.data.codec import Codec
from foveate.data.manifest import Clip
from foveate.data.video import read_video
from foveate.progress import bar, say


class Size(NamedTuple):
    """Clips need `frames` frames, and are trimmed to `most_frames`."""

    frames: int
    most_frames: int
    height: int
    width: int


class Reading(NamedTuple):
    clip: Clip
    video: Tensor
    trimmed: bool


def read_clips(clips: list[Clip], size: Size, title: str) -> Iterator[Reading]:
    """The usable clips, one at a time. The others are named, and having none is an error."""
    usable = trimmed = 0
    with bar(title, len(clips)) as advance:
        for clip in clips:
            advance()
            try:
                video = read_video(clip.path, size.most_frames + 1, size.height, size.width)
            except ValueError as error:
                say(f"Skipped {clip.path}: {error}")
                continue
            if len(video) < size.frames:
                say(f"Skipped {clip.path}: it has {len(video)} of the {size.frames} frames needed")
                continue
            reading = Reading(clip, video[: size.most_frames], len(video) > size.most_frames)
            usable, trimmed = usable + 1, trimmed + reading.trimmed
            yield reading
    if not usable:
        raise ValueError(f"none of the {len(clips)} clips can be read and has {size.frames} frames")
    say(f"Kept {usable} of {len(clips)} clips, {trimmed} trimmed to {size.most_frames} frames")


def fit_codec(clips: list[Clip], size: Size) -> Codec:
    return Codec.fit(reading.video for reading in read_clips(clips, size, "Fitting the codec"))


def encode_clips(clips: list[Clip], size: Size, codec: Codec) -> list[tuple[Clip, Tensor]]:
    """Each usable clip with its latents, in float16."""
    return [(r.clip, codec.encode(r.video).half()) for r in read_clips(clips, size, "Encoding")]

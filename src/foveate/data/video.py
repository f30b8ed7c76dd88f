"""Reading and writing videos, as uint8 `[frames, height, width, 3]`. An image is one frame."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from foveate.files import replacing

if TYPE_CHECKING:
    import av  # loaded only for files, so that making videos does not need it

LARGEST_SIDE = 8192


class Facts(NamedTuple):
    """How many frames were counted, and the size of the picture as it is shown."""

    frames: int
    height: int
    width: int


@contextmanager
def _decoding(path: Path, fps: float | None) -> Iterator[tuple[Iterator["av.VideoFrame"], float]]:
    """Yields the frames, and the width of a pixel over its height."""
    import av

    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    try:
        # Opened here so that FFmpeg never takes a name from a manifest for a URL.
        with path.open("rb") as file, av.open(file, mode="r") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise ValueError("its codec is unknown")
            if max(stream.codec_context.width, stream.codec_context.height) > LARGEST_SIDE:
                raise ValueError(f"a side is longer than {LARGEST_SIDE} pixels")
            frames: Any = container.decode(stream)
            if fps is not None:
                frames = _resampled(frames, float(stream.average_rate or fps), fps)
            yield frames, float(stream.sample_aspect_ratio or 1)
    except (av.FFmpegError, OSError) as error:
        raise ValueError(error.strerror or str(error)) from None


def _resampled(frames: Iterable["av.VideoFrame"], usual: float, fps: float) -> Iterator[Any]:
    """The frame nearest to each tick of `fps`, by timestamps, since a phone's rate varies."""
    last, last_time, origin, tick = None, 0.0, None, 0
    for frame in frames:
        if last is None:
            origin, time = frame.time, 0.0
        elif origin is None or frame.time is None or frame.time - origin < last_time:
            time = last_time + 1 / usual
        else:
            time = frame.time - origin
        while tick / fps < (last_time + time) / 2 - 1e-6:
            yield last
            tick += 1
        last, last_time = frame, time
    while last is not None and (tick == 0 or 0 < tick / fps < last_time + 0.499 / usual):
        yield last
        tick += 1
        if last_time == 0:  # an image
            return


def _turns(frame: "av.VideoFrame") -> int:
    return round(frame.rotation / 90) % 4


def inspect_video(path: Path, most: int, fps: float | None = None) -> Facts:
    """Decodes up to `most` frames, so that a damaged file shows itself."""
    with _decoding(path, fps) as (frames, stretch):
        if (frame := next(frames, None)) is None:
            raise ValueError("it has no frames")
        size = frame.height, round(frame.width * stretch)
        count = 1 + sum(1 for _ in islice(frames, most - 1))
        return Facts(count, *(size[::-1] if _turns(frame) % 2 else size))


def read_video(
    path: Path, frames: int, height: int, width: int, fps: float | None = None, start: int = 0
) -> Tensor:
    """Up to `frames` frames from `start`, upright, scaled to cover the size, cut to its middle."""
    with _decoding(path, fps) as (decoded, stretch):
        wanted = islice(decoded, start, start + frames)
        pictures = [_fit(frame, stretch, height, width) for frame in wanted]
    if not pictures:
        raise ValueError("it has no frames")
    return torch.stack(pictures)


def _fit(frame: "av.VideoFrame", stretch: float, height: int, width: int) -> Tensor:
    turns, shown = _turns(frame), frame.width * stretch
    rows, columns = (width, height) if turns % 2 else (height, width)
    scale = max(rows / frame.height, columns / shown)
    size = max(columns, round(shown * scale)), max(rows, round(frame.height * scale))
    picture = torch.from_numpy(frame.reformat(*size, "rgb24", interpolation="AREA").to_ndarray())
    top, left = (size[1] - rows) // 2, (size[0] - columns) // 2
    return picture[top : top + rows, left : left + columns].rot90(turns)


def write_video(path: Path, video: Tensor, fps: float) -> None:
    """An H.264 mp4 that browsers play."""
    import av

    with (
        replacing(path) as draft,
        av.open(str(draft.resolve()), "w", "mp4", options={"movflags": "faststart"}) as container,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "16"})
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.height, stream.codec_context.width = video.shape[1:3]
        stream.codec_context.pix_fmt = "yuv420p"
        for picture in video.cpu().contiguous().numpy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())

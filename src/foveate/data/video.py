"""Reading and writing videos, as uint8 `[frames, height, width, 3]`. An image is one frame."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveate.data import pictures
from foveate.data.pictures import LARGEST_SIDE
from foveate.files import replacing

if TYPE_CHECKING:
    import av  # loaded only for files, so that making videos does not need it

READER = 2
"""Rises when a file may come out otherwise than before, so that cached latents are made again."""

# FFmpeg's numbers for a colour matrix and for transfer functions.
_BT709, _UNTAGGED, _HDR = 1, 2, (16, 18)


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
    # PyAV 19 has no such argument. Earlier ones refuse a title that is not UTF-8.
    lenient: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        # Opened here so that FFmpeg never takes a name from a manifest for a URL.
        with path.open("rb") as file, av.open(file, "r", **lenient) as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise ValueError("its codec is unknown")
            if max(stream.codec_context.width, stream.codec_context.height) > LARGEST_SIDE:
                raise ValueError(f"a side is longer than {LARGEST_SIDE} pixels")
            if stream.codec_context.color_trc in _HDR:
                raise ValueError("it is HDR; convert it to SDR first")
            frames: Any = container.decode(stream)
            if fps is not None:
                frames = _resampled(frames, stream, fps)
            yield frames, float(stream.sample_aspect_ratio or 1)
    except (av.FFmpegError, OSError) as error:
        raise ValueError(error.strerror or str(error)) from None


def _in_order(
    frames: Iterable["av.VideoFrame"], stream: "av.VideoStream", fps: float
) -> Iterator["av.VideoFrame"]:
    """The frames with rising timestamps. A raw stream has none, and joined files restart."""
    usual, last = 1 / (stream.guessed_rate or Fraction(fps)), None
    ticks = round(usual / (stream.time_base or usual))
    for frame in frames:
        if frame.pts is None or (last is not None and frame.pts < last):
            frame.pts = 0 if last is None else last + ticks
        last, frame.duration = frame.pts, frame.duration or ticks
        yield frame


def _resampled(
    frames: Iterable["av.VideoFrame"], stream: "av.VideoStream", fps: float
) -> Iterator[Any]:
    """The frame nearest to each tick of `fps`. Timestamps decide, since phones vary the rate."""
    import av

    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(template=stream),
        graph.add("settb", "AVTB"),
        # `fps` takes the frame on show. That is the nearest, if each comes halfway after the last.
        graph.add("setpts", expr="if(N, (PTS+PREV_INPTS)/2-STARTPTS-1, 0)"),
        graph.add("fps", fps=str(fps), round="up"),
        graph.add("buffersink"),
    ).configure()
    for frame in chain(_in_order(frames, stream, fps), [None]):
        graph.push(frame)
        with suppress(av.BlockingIOError, av.EOFError):
            while True:
                yield graph.pull()


def _turns(frame: "av.VideoFrame") -> int:
    return round(frame.rotation / 90) % 4


def inspect_video(path: Path, most: int, fps: float | None = None) -> Facts:
    """Decodes up to `most` frames, so that a damaged file shows itself."""
    if path.suffix.lower() in pictures.SUFFIXES:
        return Facts(1, *pictures.read_picture(path).size[::-1])
    with _decoding(path, fps) as (frames, stretch):
        if (frame := next(frames, None)) is None:
            raise ValueError("it has no frames")
        size = frame.height, round(frame.width * stretch)
        count = 1 + sum(1 for _ in islice(frames, most - 1))
        return Facts(count, *(size[::-1] if _turns(frame) % 2 else size))


def read_video(
    path: Path, frames: int, height: int, width: int, fps: float | None = None, start: int = 0
) -> Tensor:
    """Up to `frames` frames from `start`, upright, scaled to cover the size and cropped."""
    if path.suffix.lower() in pictures.SUFFIXES:
        picture = pictures.fitted(pictures.read_picture(path), height, width)
        return torch.from_numpy(np.array(picture))[None]
    with _decoding(path, fps) as (decoded, stretch):
        wanted = islice(decoded, start, start + frames)
        fitted = [_fit(frame, stretch, height, width) for frame in wanted]
    if not fitted:
        raise ValueError("it has no frames")
    return torch.stack(fitted)


def _fit(frame: "av.VideoFrame", stretch: float, height: int, width: int) -> Tensor:
    turns, shown = _turns(frame), frame.width * stretch
    rows, columns = (width, height) if turns % 2 else (height, width)
    scale = max(rows / frame.height, columns / shown)
    size = max(columns, round(shown * scale)), max(rows, round(frame.height * scale))
    picture = torch.from_numpy(_colours(frame, size))
    top, left = (size[1] - rows) // 2, (size[0] - columns) // 2
    picture = picture[top : top + rows, left : left + columns]
    return (picture.flip(0) if _is_mirrored(frame) else picture).rot90(turns)


def _is_mirrored(frame: "av.VideoFrame") -> bool:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False
    return bool(np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0)


def _colours(frame: "av.VideoFrame", size: tuple[int, int]) -> np.ndarray:
    """A frame in RGB. Like players, it assumes BT.709 for untagged video above DVD size."""
    if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
        frame.colorspace = _BT709
    if not any(part.is_alpha for part in frame.format.components):
        return frame.reformat(*size, "rgb24", interpolation="AREA").to_ndarray()
    whole = pictures.on_white(Image.fromarray(frame.to_ndarray(format="rgba")))
    return np.array(whole.resize(size, Image.Resampling.BOX))


def write_video(path: Path, video: Tensor, fps: float) -> None:
    """An H.264 mp4 that browsers play, tagged as BT.709 in the limited range."""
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
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = 1
        for picture in video.cpu().contiguous().numpy():
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            coded = frame.reformat(
                format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            container.mux(stream.encode(coded))
        container.mux(stream.encode())

"""Reading and writing videos, as uint8 `[frames, height, width, 3]`."""

from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import torch
from torch import Tensor

from foveate.files import replacing


def read_video(path: Path, frames: int, height: int, width: int) -> Tensor:
    """Up to the first `frames` frames, upright, scaled to cover the size and cut to its middle."""
    pictures = []
    try:
        # Opened here so that FFmpeg never takes a name from a manifest for a URL.
        with path.open("rb") as file, av.open(file, mode="r") as container:
            if not container.streams.video:
                raise ValueError("it has no video stream")
            for frame in islice(container.decode(video=0), frames):
                pictures.append(_fit(frame, height, width))
    except (av.FFmpegError, OSError) as error:
        raise ValueError(error.strerror or str(error)) from None
    if not pictures:
        raise ValueError("it has no frames")
    return torch.stack(pictures)


def _fit(frame: av.VideoFrame, height: int, width: int) -> Tensor:
    turns = round(frame.rotation / 90) % 4
    rows, columns = (width, height) if turns % 2 else (height, width)
    scale = max(rows / frame.height, columns / frame.width)
    size = max(columns, round(frame.width * scale)), max(rows, round(frame.height * scale))
    picture = torch.from_numpy(frame.reformat(*size, "rgb24", interpolation="AREA").to_ndarray())
    top, left = (size[1] - rows) // 2, (size[0] - columns) // 2
    return picture[top : top + rows, left : left + columns].rot90(turns)


def write_video(path: Path, video: Tensor, fps: float) -> None:
    """An H.264 mp4 that browsers play."""
    with (
        replacing(path) as draft,
        av.open(str(draft.resolve()), "w", "mp4", options={"movflags": "faststart"}) as container,
    ):
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, options={"crf": "16"})
        assert isinstance(stream, av.VideoStream)
        stream.height, stream.width = video.shape[1:3]
        stream.pix_fmt = "yuv420p"
        for picture in video.cpu().contiguous().numpy():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        container.mux(stream.encode())

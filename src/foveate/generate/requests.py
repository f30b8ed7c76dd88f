"""A request for a video of a family that the commands know: its defaults and its checks."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from foveate.data.encoders import Encoder
from foveate.data.pictures import fitted, read_picture
from foveate.data.runs import Recipe


@dataclass(frozen=True, kw_only=True)
class Request:
    prompt: str = ""
    negative_prompt: str = ""
    image: str | None = None
    last_image: str | None = None
    frames: int
    height: int
    width: int
    steps: int
    guidance: float
    guidance_2: float | None = None
    seed: int = 0

    def pictures(self) -> dict[str, Image.Image]:
        """The pictures that are given, under a pipeline's names for them."""
        given = {"image": self.image, "last_image": self.last_image}
        size = self.height, self.width
        return {name: read_frame(path, size) for name, path in given.items() if path is not None}


def read_frame(path: str, size: tuple[int, int] | None) -> Image.Image:
    """A picture, upright, and cropped to a video's height and width if those are known."""
    try:
        picture = read_picture(Path(path))
    except ValueError as error:
        raise ValueError(f"the image {path} cannot be read: {error}") from None
    return picture if size is None else fitted(picture, *size)


def _host_bytes() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_numbers(given: dict[str, Any]) -> None:
    """Raise for any of a request's `given` numbers that no model could take."""
    sides = [given.get(name, 1) for name in ("frames", "height", "width")]
    for name in ("frames", "height", "width", "steps"):
        if given.get(name, 1) < 1:
            raise ValueError(f"{name} must be at least 1, not {given[name]}")
    for name in ("guidance", "guidance_2"):
        if given.get(name) is not None and not 1 <= given[name] < math.inf:
            raise ValueError(f"{name} must be 1 (off) or more, not {given[name]}")
    if (size := 12 * math.prod(sides)) > _host_bytes():
        raise MemoryError(
            f"the video alone would take {size / 2**30:,.0f} GiB, more than this machine has; "
            "try fewer frames or a smaller size"
        )


def _usual(encoder: Encoder, recipe: Recipe | None) -> dict[str, Any]:
    usual = encoder.spec.usual()
    usual = usual._replace(steps=40, guidance=2.0) if encoder.spec.name is None else usual
    video = (recipe and recipe.video) or usual.video
    size = zip(("frames", "height", "width"), video, strict=True)
    found = dict(size, steps=usual.steps, guidance=usual.guidance, guidance_2=usual.guidance_2)
    return _over(found, recipe.settings.sampling.request_fields()) if recipe else found


def _over(below: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Merge two sets of fields. A given `guidance` resets the default `guidance_2`."""
    given = {name: value for name, value in given.items() if value is not None}
    return below | ({"guidance_2": None} if "guidance" in given else {}) | given


def request_for(encoder: Encoder, recipe: Recipe | None, **given: Any) -> Request:
    """The model's or the run's defaults, with whatever is given and not None."""
    request, spec = Request(**_over(_usual(encoder, recipe), given)), encoder.spec
    if request.guidance_2 is not None and spec.boundary is None:
        raise ValueError("--guidance-2 is for Wan 2.2's second transformer; this model has one")
    if min(size := (request.frames, request.height, request.width)) > 0:
        encoder.check_size(*size)
    check_numbers(vars(request))
    if request.negative_prompt and not spec.TAKES_NEGATIVE:
        raise ValueError("this model's guidance is built in, so it takes no negative prompt")
    spec.check_pictures(request.pictures().keys())
    return request

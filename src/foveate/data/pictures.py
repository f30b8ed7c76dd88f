"""Reading a picture as a viewer shows it."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")
LARGEST_SIDE = 8192


def on_white(picture: Image.Image) -> Image.Image:
    """The picture in RGB, with anything transparent shown over white."""
    return Image.alpha_composite(
        Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
    ).convert("RGB")


def read_picture(path: Path) -> Image.Image:
    """The picture as upright, opaque, 8-bit sRGB. A ValueError says why it cannot be read."""
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file")
    try:
        with Image.open(path) as file:
            if max(file.size) > LARGEST_SIDE:
                raise ValueError(f"a side is longer than {LARGEST_SIDE} pixels")
            picture, profile = ImageOps.exif_transpose(file), file.info.get("icc_profile")
        if picture.mode.startswith("I"):  # grey in 16 bits, which Pillow would clip
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        if profile and picture.mode in ("RGB", "RGBA", "CMYK"):
            mode = picture.mode.replace("CMYK", "RGB")
            spaces = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            picture = ImageCms.profileToProfile(picture, *spaces, outputMode=mode) or picture
        return on_white(picture)
    except (OSError, SyntaxError, Image.DecompressionBombError, ImageCms.PyCMSError) as error:
        raise ValueError(getattr(error, "strerror", None) or str(error)) from None


def fitted(picture: Image.Image, height: int, width: int) -> Image.Image:
    """The picture, scaled to cover this size and cropped at its centre."""
    return ImageOps.fit(picture, (width, height), Image.Resampling.LANCZOS)

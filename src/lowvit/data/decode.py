"""Decode an image file as a viewer shows it."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lowvit.errors import LowvitError, first_line

MAX_PIXELS = 120_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


class UnreadableImage(LowvitError):
    pass


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # converting would clip 16-bit grey instead of scaling it
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray((np.asarray(image).clip(0, 1) * 255).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def decode(path: Path | str, sufficient_side: int | None = None, upright: bool = True) -> np.ndarray:
    """Read-only uint8 (height, width, 3). A large JPEG is decoded smaller, but not below ``sufficient_side``."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if sufficient_side:
                image.draft(None, (sufficient_side, sufficient_side))
            if upright:
                ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_to_rgb(image))
    except Image.DecompressionBombError:
        raise UnreadableImage(f"{path} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
    except (OSError, ValueError, SyntaxError) as error:
        reason = "it is not a supported image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise UnreadableImage(f"Could not read {path}: {reason}. Replace or remove it.") from error

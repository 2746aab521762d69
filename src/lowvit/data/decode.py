"""Decode an image file, or say why not."""

import io
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from lowvit.data.photos import UnknownRange, read_photo
from lowvit.data.photos import to_rgb as to_rgb
from lowvit.errors import LowvitError, first_line

MAX_PIXELS = 120_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")


class UnreadableImage(LowvitError):
    pass


def decode(
    file: Path | str | bytes,
    sufficient_side: int | None = None,
    upright: bool = True,
    name: Callable[[], str] | None = None,
) -> np.ndarray:
    """Read-only uint8 (height, width, 3). A large JPEG is decoded smaller, but not below ``sufficient_side``.

    ``name`` says where the bytes of a file came from.
    """
    return decode_with_size(file, sufficient_side, upright, name)[0]


def decode_with_size(
    file: Path | str | bytes | Image.Image,
    sufficient_side: int | None = None,
    upright: bool = True,
    name: Callable[[], str] | None = None,
) -> tuple[np.ndarray, tuple[int, int]]:
    """Also the height and width that it has when it is not decoded smaller. An image in memory never is."""
    try:
        with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
            if isinstance(file, Image.Image):
                image, sufficient_side = file, None
            else:
                content = io.BytesIO(file) if isinstance(file, bytes) else file
                image = stack.enter_context(Image.open(content, formats=_FORMATS))
            if math.prod(whole := image.size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            pixels = read_photo(image, sufficient_side, upright)
            if pixels.size == 3 * math.prod(whole):
                return pixels, (len(pixels), pixels.shape[1])
            is_turned = upright and image.getexif().get(ExifTags.Base.Orientation) in range(5, 9)
            return pixels, whole if is_turned else (whole[1], whole[0])
    except Exception as error:  # each of Pillow's formats fails in ways of its own
        shown = name() if name else str(getattr(file, "filename", None) or file)
        if isinstance(error, Image.DecompressionBombError):
            raise UnreadableImage(f"{shown} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
        if isinstance(error, MemoryError):  # not the image's fault, so it is not skipped as unreadable
            raise LowvitError(f"There is no memory to decode {shown}. Shrink it, or give fewer --workers.") from None
        if isinstance(error, UnknownRange):
            raise UnreadableImage(f"Could not tell which value is white in {shown}. {error}") from None
        reason = "it is not a supported image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise UnreadableImage(f"Could not read {shown}: {reason}. Replace or remove it.") from error


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES

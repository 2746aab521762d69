"""Decode an image file: upright, on white, and with its colour profile ignored, as training scripts ignore it."""

import functools
import io
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin

from lowvit.console import log
from lowvit.errors import LowvitError, first_line

MAX_PIXELS = 120_000_000
SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_TURNS = dict(
    enumerate("FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90".split(), 2)
)

# Photoshop's history can pass the 1 MiB that Pillow allows one text. Its limit on all of a file's texts stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnreadableImage(LowvitError):
    pass


@functools.cache
def _tell_once(notice: str) -> None:
    log.warning("%s Convert them to 8 bits as your training did.", notice)


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow would clip these to 8 bits, and not scale them."""
    values = np.nan_to_num(np.asarray(image, np.float64), posinf=0, neginf=0)
    least, most = values.min(), values.max()
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        levels = values // 256
        if 0 < most < 2**12:
            _tell_once("Some 16-bit images use only 12 bits or fewer, so they are nearly black, as in a viewer.")
    elif least >= 0 and most <= 255:
        levels = values * 255 if image.mode == "F" and most <= 1 else values
    else:
        levels = 255 * (values - least) / (most - least or 1)
        _tell_once("Some images hold 32-bit values outside 0 to 255, so each is stretched from black to white.")
    if isinstance(clear := image.info.get("transparency"), int):
        levels[values == clear] = 255
    return Image.fromarray(levels.round().astype(np.uint8))


def to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _pixels(image: ImageFile.ImageFile, upright: bool) -> np.ndarray:
    if image.mode == "RGB" and "transparency" in image.info and image.tile[0].args == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])  # as Pillow cuts pixels
    image.load()  # which turns a TIFF, and drops its tag
    # Not by ImageOps, which writes the tags anew, and fails on any that has the wrong type.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)) if upright else None
    pixels = to_rgb(image)
    return pixels if turn is None else np.asarray(Image.fromarray(pixels).transpose(Image.Transpose[turn]))


def decode(
    file: Path | str | bytes,
    sufficient_side: int | None = None,
    upright: bool = True,
    name: Callable[[], str] | None = None,
) -> np.ndarray:
    """Read-only uint8 (height, width, 3). A large JPEG is decoded smaller, but not below ``sufficient_side``.

    ``name`` says where the bytes of a file came from.
    """
    try:
        content = io.BytesIO(file) if isinstance(file, bytes) else file
        with warnings.catch_warnings(action="ignore"), Image.open(content, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if sufficient_side:
                image.draft(None, (sufficient_side, sufficient_side))
            return _pixels(image, upright)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's formats fails in ways of its own
        shown = name() if name else str(file)
        if isinstance(error, Image.DecompressionBombError):
            raise UnreadableImage(f"{shown} has more than {MAX_PIXELS:,} pixels. Shrink it.") from None
        reason = "it is not a supported image" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise UnreadableImage(f"Could not read {shown}: {reason}. Replace or remove it.") from error


def is_image(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES

"""From a photo to 8-bit RGB: upright, on white, and with its colour profile ignored, as training scripts ignore it.

A C export's model.py holds a copy of this file, so it imports only numpy and Pillow.
"""

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

_TURNS = dict(
    enumerate("FLIP_LEFT_RIGHT ROTATE_180 FLIP_TOP_BOTTOM TRANSPOSE ROTATE_270 TRANSVERSE ROTATE_90".split(), 2)
)
_NEARLY_BLACK = 16  # the brightest level of 12 bits in a 16-bit image is below this

# Photoshop's history can pass the 1 MiB that Pillow allows one text. Its limit on all of a file's texts stays.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnknownRange(ValueError):
    """The file does not say which value is white."""


def _too_dark() -> UnknownRange:
    return UnknownRange("The image uses only 12 of its 16 bits, or fewer. Convert it to 8 bits as your training did.")


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow would clip these to 8 bits, and not scale them."""
    values = np.asarray(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        (bits,) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))
        if bits == 16 and 0 < values.max() < _NEARLY_BLACK << 8:
            raise _too_dark()
        levels = (values >> bits - 8).astype(np.uint8)
    elif values.min() >= 0 and (most := values.max()) <= 255:
        levels = np.rint(values * 255 if image.mode == "F" and most <= 1 else values).astype(np.uint8)
    else:
        raise UnknownRange("The image has 32-bit values outside 0 to 255. Convert it to 8 bits as your training did.")
    if isinstance(clear := image.info.get("transparency"), int):
        levels[values == clear] = 255
    return Image.fromarray(levels)


def to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        image = _deep_grey(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def read_photo(image: Image.Image, sufficient_side: int | None, upright: bool = True) -> np.ndarray:
    """A large JPEG is decoded smaller, but not below ``sufficient_side``."""
    if sufficient_side:
        image.draft(None, (sufficient_side, sufficient_side))
    is_deep_colour = image.mode == "RGB" and any("RGB;16" in str(tile.args) for tile in getattr(image, "tile", ()))
    if is_deep_colour and "transparency" in image.info:
        image.info["transparency"] = tuple(value >> 8 for value in image.info["transparency"])  # as Pillow cuts pixels
    image.load()  # which turns a TIFF, and drops its tag
    if is_deep_colour and 0 < np.max(image.getextrema()) < _NEARLY_BLACK:
        raise _too_dark()
    # Not by ImageOps, which writes the tags anew, and fails on any that has the wrong type.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1)) if upright else None
    pixels = to_rgb(image)
    return pixels if turn is None else np.asarray(Image.fromarray(pixels).transpose(Image.Transpose[turn]))

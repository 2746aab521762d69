"""Resize uint8 images (height, width, 3) as a model's preprocessing says."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.models.card import Preprocessing

_LONGEST, _FILTER_REACH = 8, 6  # in views, and in pixels


def _packed(pixels: np.ndarray) -> Tensor:
    """(1, 3, height, width) in channels-last memory, which torch's vectorised uint8 paths take."""
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)


def _pixels(packed: Tensor) -> np.ndarray:
    return packed[0].permute(1, 2, 0).numpy()


def resize(pixels: np.ndarray, size: tuple[int, int], mode: str) -> np.ndarray:
    if pixels.shape[:2] == size:
        return pixels
    return _pixels(F.interpolate(_packed(pixels), size, mode=mode, antialias=True))


def mirror(pixels: np.ndarray) -> np.ndarray:
    return _pixels(_packed(pixels).flip(3))  # several times faster than in numpy


def _without_far_ends(pixels: np.ndarray, target: list[int]) -> np.ndarray:
    """Resizing all of a thin strip could take gigabytes, and only its middle is kept."""
    scale = max(wanted / side for wanted, side in zip(target, pixels.shape, strict=False))
    kept = [_LONGEST * wanted / scale + _FILTER_REACH for wanted in target]
    top, left = (max(int(side - length) // 2, 0) for side, length in zip(pixels.shape, kept, strict=False))
    return pixels[top : len(pixels) - top, left : pixels.shape[1] - left]


def placement(size: tuple[int, int], preprocessing: Preprocessing) -> tuple[tuple[int, int], tuple[int, int]]:
    """The sides that a photo is resized to, and the view's top and left in that. They are negative for a border."""
    (rows, columns), (height, width) = size, preprocessing.resized
    if preprocessing.crop_mode == "pad":
        scale = min(height / rows, width / columns)
        return (max(int(rows * scale + 0.5), 1), max(int(columns * scale + 0.5), 1)), (0, 0)
    if preprocessing.crop_mode == "center":
        height, width = max(height, width * rows // columns), max(width, height * columns // rows)
    whole = round if preprocessing.crop_rounding == "even" else int
    spares = height - preprocessing.size[0], width - preprocessing.size[1]
    top, left = (whole(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
    return (height, width), (top, left)


def centre(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The view that a model is evaluated on. A ``crop_pct`` above 1 leaves a black border, as in timm."""
    if preprocessing.crop_mode == "center":
        pixels = _without_far_ends(pixels, list(preprocessing.resized))
    (height, width), (sides, (top, left)) = preprocessing.size, placement(pixels.shape[:2], preprocessing)
    kept = resize(pixels, sides, preprocessing.interpolation)[max(top, 0) : top + height, max(left, 0) : left + width]
    if kept.shape[:2] == (height, width):
        return kept
    view = np.full((height, width, 3), preprocessing.border, np.uint8)
    view[max(-top, 0) :, max(-left, 0) :][: len(kept), : kept.shape[1]] = kept
    return view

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


def centre(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """The view that a model is evaluated on. A ``crop_pct`` above 1 leaves a black border, as in timm."""
    (height, width), target = preprocessing.size, list(preprocessing.resized)
    if preprocessing.crop_mode == "center":
        pixels = _without_far_ends(pixels, target)
        rows, columns = pixels.shape[:2]
        target = [max(target[0], target[1] * rows // columns), max(target[1], target[0] * columns // rows)]
    pixels = resize(pixels, (target[0], target[1]), preprocessing.interpolation)
    if any(lacks := [max(side - has, 0) for side, has in zip(preprocessing.size, target, strict=True)]):
        pixels = np.pad(pixels, [*((lack // 2, lack - lack // 2) for lack in lacks), (0, 0)])
    whole = round if preprocessing.crop_rounding == "even" else int
    top, left = whole((len(pixels) - height) / 2), whole((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width]

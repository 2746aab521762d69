"""Choosing crops, and cutting them out as uint8."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowvit.data.decode import UnreadableImage
from lowvit.data.sources.images import ImageSet
from lowvit.errors import check_range
from lowvit.models.card import Preprocessing
from lowvit.models.pixels import mirror, resize

BOX_UNIT = 65535  # boxes are stored as uint16 shares of the image's sides
_TRIES = 10
_LEAST_AREA, _LEAST_DETAILED_AREA = 0.08, 0.25


@dataclass(frozen=True)
class CropOptions:
    min_area: float | None = None
    """Smallest random crop, as a share of the image. Default: 0.08 for photos, rising to 1 at 64 pixels or less. For
    a model that learns from its float self, as many pixels as it takes, and at least 0.25."""
    hflip: float = 0.5
    """Chance of mirroring a crop."""

    def __post_init__(self) -> None:
        check_range(self, 0.001, 1, fields="min_area")
        check_range(self, 0, 1, fields="hflip")

    def for_images(self, images: ImageSet, size: tuple[int, int], keeps_detail: bool = False) -> "Cropper":
        """``size`` is the model's. ``keeps_detail`` avoids enlarged crops, which are softer than what it will see."""
        if self.min_area or images.source.is_prepared:
            return Cropper(self.min_area or 1.0, self.hflip, size[1] / size[0])
        sample, shapes = images.sample(16, seed=0), []
        for index in range(len(sample)):
            try:
                shapes.append(sample.read(index, sufficient_side=max(256, 2 * max(size))).shape[:2])
            except UnreadableImage:
                continue  # reported when its turn comes
        sides = np.array(shapes or [(256, 256)])
        area = max((64 / np.median(sides.min(1))) ** 2, _LEAST_AREA)
        if keeps_detail:
            area = max(area, math.prod(size) / np.median(sides.prod(1)), _LEAST_DETAILED_AREA)
        return Cropper(float(min(area, 1)), self.hflip, size[1] / size[0])


class Crops(NamedTuple):
    boxes: np.ndarray  # (crops, 4): top, left, height and width, as shares of the image's sides
    flips: np.ndarray  # (crops,) bool, applied last


@dataclass(frozen=True)
class Cropper:
    min_area: float
    hflip: float
    aspect: float = 1.0  # the model's width over its height

    def sufficient_side(self, size: tuple[int, int]) -> int:
        """The image side at which the smallest crop still has ``size`` pixels."""
        return math.ceil(max(size) / math.sqrt(self.min_area * 3 / 4))

    def draw(self, shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Crops:
        """Crops of random area, with 3/4 to 4/3 of the model's aspect ratio; the largest where none fits.

        That is the whole image for a square model, and for any other the most that has the model's shape.
        """
        flips, wider = rng.random(count) < self.hflip, self.aspect * shape[0] / shape[1]
        largest = np.ones(2) if self.aspect == 1 else np.minimum([1 / wider, wider], 1)
        if self.min_area == 1:
            return Crops(np.round(np.array([[*(1 - largest) / 2, *largest]] * count) * BOX_UNIT) / BOX_UNIT, flips)
        area = rng.uniform(self.min_area, 1, (count, _TRIES)) * largest.prod()
        aspect = (4 / 3) ** rng.uniform(-1, 1, (count, _TRIES)) * self.aspect * shape[0] / shape[1]
        tries = np.sqrt(np.stack([area / aspect, area * aspect], axis=-1))
        tries[:, -1] = largest
        sides = tries[np.arange(count), (tries <= 1).all(-1).argmax(1)]
        boxes = np.concatenate([rng.random((count, 2)) * (1 - sides), sides], axis=1)
        return Crops(np.round(boxes * BOX_UNIT) / BOX_UNIT, flips)


def cut(pixels: np.ndarray, crops: Crops, preprocessing: Preprocessing) -> list[np.ndarray]:
    height, width = pixels.shape[:2]
    views = []
    for (y, x, h, w), flip in zip(crops.boxes.tolist(), crops.flips, strict=True):
        top, left = min(round(y * height), height - 1), min(round(x * width), width - 1)
        bottom, right = max(round((y + h) * height), top + 1), max(round((x + w) * width), left + 1)
        view = resize(pixels[top:bottom, left:right], preprocessing.size, preprocessing.interpolation)
        views.append(mirror(view) if flip else view)
    return views


def stack(views: list[np.ndarray], preprocessing: Preprocessing) -> Tensor:
    return torch.from_numpy(np.stack(views) if views else np.empty((0, *preprocessing.size, 3), np.uint8))

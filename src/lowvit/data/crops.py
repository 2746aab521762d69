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


@dataclass(frozen=True)
class CropOptions:
    min_area: float | None = None
    """Smallest random crop, as a share of the image. Default: 0.08 for photos, rising to 1 at 64 pixels or less."""
    hflip: float = 0.5
    """Chance of mirroring a crop."""

    def __post_init__(self) -> None:
        check_range(self, 0.001, 1, fields="min_area")
        check_range(self, 0, 1, fields="hflip")

    def for_images(self, images: ImageSet) -> "Cropper":
        if self.min_area:
            return Cropper(self.min_area, self.hflip)
        sample, sides = images.sample(16, seed=0), []
        for index in range(len(sample)):
            try:
                sides.append(min(sample.read(index, sufficient_side=256).shape[:2]))
            except UnreadableImage:
                continue  # reported when its turn comes
        return Cropper(float(np.clip((64 / np.median(sides or [256])) ** 2, 0.08, 1)), self.hflip)


class Crops(NamedTuple):
    boxes: np.ndarray  # (crops, 4): top, left, height and width, as shares of the image's sides
    flips: np.ndarray  # (crops,) bool, applied last


@dataclass(frozen=True)
class Cropper:
    min_area: float
    hflip: float

    def sufficient_side(self, size: tuple[int, int]) -> int:
        """The image side at which the smallest crop still has ``size`` pixels."""
        return math.ceil(max(size) / math.sqrt(self.min_area * 3 / 4))

    def draw(self, shape: tuple[int, ...], count: int, rng: np.random.Generator) -> Crops:
        """Crops of random area, with an aspect ratio from 3/4 to 4/3; the whole image where none fits."""
        flips = rng.random(count) < self.hflip
        if self.min_area == 1:
            return Crops(np.array([[0.0, 0.0, 1.0, 1.0]] * count), flips)
        area = rng.uniform(self.min_area, 1, (count, _TRIES))
        aspect = (4 / 3) ** rng.uniform(-1, 1, (count, _TRIES)) * shape[0] / shape[1]
        tries = np.sqrt(np.stack([area / aspect, area * aspect], axis=-1))
        tries[:, -1] = 1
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

"""Fresh views of the calibration images, on which a model fitted to those images errs as it would on new ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SIDE, _LEAST_PIXELS = 0.55, 64  # of a crop: as a share of the image's side, and in pixels
_HELD_OUT, _LEAST_HELD, _JUDGED = 10, 8, 32  # one image in so many, and two counts


def random_views(images: Tensor, count: int, seed: list[int]) -> Tensor:
    """Crops of ``count`` random images, at the images' size, and each mirrored or not."""
    rng, size, views = np.random.default_rng(seed), np.array(images.shape[-2:]), []
    picked = np.resize(rng.permutation(len(images)), count)
    if images.ndim != 4:  # tokens or clips, which only their model knows how to crop
        return images[picked.tolist()]
    least = np.clip(_LEAST_PIXELS / size.min(), _LEAST_SIDE, 0.9)
    for index in picked:
        sides = np.ceil(rng.uniform(least, 1, 2) * size).astype(int)
        (top, left), (height, width) = rng.integers(size - sides + 1), sides
        crop = images[index, None, ..., top : top + height, left : left + width]
        view = F.interpolate(crop, images.shape[2:], mode="bicubic")
        views.append(view.flip(-1) if rng.random() < 0.5 else view)
    return torch.cat(views)


def _held_count(images: Tensor) -> int:
    held = len(images) // _HELD_OUT
    return held if held >= _LEAST_HELD else 0


def hold_out(images: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """The images to fit to, and views to judge that fit by: of the last tenth, or of all if there are too few."""
    if not (held := _held_count(images)):
        return images, random_views(images, _JUDGED, [seed, 0])
    return images[:-held], torch.cat([images[-held:], random_views(images[-held:], held, [seed, 0])])


def mirrored_held_out(images: Tensor) -> Tensor:
    """Crops are softer than what a model will see, and an earlier calibration may be fitted to the unchanged images."""
    whole = images[-held:] if (held := _held_count(images)) else images[:_JUDGED]
    return whole.flip(-1) if whole.ndim == 4 else whole

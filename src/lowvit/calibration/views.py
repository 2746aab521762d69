"""Fresh views of the calibration images, on which a model fitted to those images errs as it would on new ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_LEAST_SHIFT, _MOST_SHIFT, _KEPT_PIXELS = 0.05, 0.25, 64  # as shares of a side, and what a small image keeps of it
_HELD_OUT, _LEAST_HELD, _JUDGED = 10, 8, 32  # one image in so many, and two counts


def random_views(images: Tensor, count: int, seed: list[int]) -> Tensor:
    """``count`` random images, each shifted, and mirrored or not.

    Enlarged crops would be softer than what a model will see, and training would adapt to that.
    """
    rng, size, views = np.random.default_rng(seed), np.array(images.shape[-2:]), []
    picked = np.resize(rng.permutation(len(images)), count)
    if images.ndim != 4:  # tokens or clips, which only their model knows how to shift
        return images[picked.tolist()]
    share = np.clip(1 - _KEPT_PIXELS / size.min(), _LEAST_SHIFT, _MOST_SHIFT)
    rows, columns = margins = np.minimum(np.ceil(share * size), size - 1).astype(int)
    for index in picked:
        top, left = rng.integers(2 * margins + 1)
        padded = F.pad(images[index, None], (columns, columns, rows, rows), mode="reflect")
        view = padded[..., top : top + size[0], left : left + size[1]]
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
    """Whole, as a model will see them, but not as an earlier calibration may have."""
    whole = images[-held:] if (held := _held_count(images)) else images[:_JUDGED]
    return whole.flip(-1) if whole.ndim == 4 else whole

"""Where a model's view lies in the photo that it was cut from, to carry maps and boxes between the two."""

import torch
from torch import Tensor

from lowvit.models.card import Preprocessing
from lowvit.models.pixels import placement


def _sampled(values: Tensor, axis: int, shares: Tensor) -> Tensor:
    """Linear interpolation, with the edges repeated."""
    last = values.shape[axis] - 1
    places = (shares.to(values) * (last + 1) - 0.5).clamp(0, last)
    low, high = (values.index_select(axis, index.long()) for index in (places.floor(), places.ceil()))
    return low.lerp_(high, places.frac()[:, None] if axis == 0 else places.frac())


class Frame:
    def __init__(self, size: tuple[int, int], preprocessing: Preprocessing) -> None:
        """``size`` is the photo's height and width."""
        resized, start = (torch.tensor(pair, dtype=torch.float64) for pair in placement(size, preprocessing))
        self.size, view = size, torch.tensor(preprocessing.size)
        # A share of the photo's side, times the scale and plus the shift, is a share of the view's.
        self._scale, self._shift = resized / view, -start / view
        self._centres = [(torch.arange(n) + 0.5) / n * self._scale[i] + self._shift[i] for i, n in enumerate(size)]

    @property
    def seen(self) -> Tensor:
        """Which of the photo's pixels are in the view."""
        rows, columns = ((shares >= 0) & (shares <= 1) for shares in self._centres)
        return rows[:, None] & columns

    def over_photo(self, values: Tensor) -> Tensor:
        """A map of the view, of any size, at each of the photo's pixels."""
        return _sampled(_sampled(values, 1, self._centres[1]), 0, self._centres[0])

    def corners_in_view(self, corners: Tensor) -> Tensor:
        """Left, top, right and bottom, as shares of the sides."""
        return corners * self._scale.flip(0).repeat(2) + self._shift.flip(0).repeat(2)

    def corners_in_photo(self, corners: Tensor) -> Tensor:
        return ((corners - self._shift.flip(0).repeat(2)) / self._scale.flip(0).repeat(2)).clamp(0, 1)

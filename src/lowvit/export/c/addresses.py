"""Tensors that hold, in place of each value, the matrix, row and column that it lies in.

A model's own reshapes, rolls and slices are applied to them, which shows how any family moves its tokens.
"""

import torch
from torch import Tensor

from lowvit.export.c.steps import ZEROS, Matrix, View

_SPAN = 1 << 24  # of rows and of columns


class Addresses:
    """The address 0 stands for the value 0, so that padding needs no care."""

    def __init__(self) -> None:
        self.matrices: list[Matrix] = []

    def of(self, matrix: Matrix) -> Tensor:
        self.matrices.append(matrix)
        return (len(self.matrices) * _SPAN + torch.arange(matrix.rows))[:, None] * _SPAN + torch.arange(matrix.width)

    def views(self, addresses: Tensor) -> list[View] | None:
        """Runs of rows (rows, columns) that each come from one matrix, or None if rows are not made of rows."""
        owners = addresses.amax(1) // _SPAN**2
        owners = owners.where(owners > 0, owners.max())
        counts = owners.unique_consecutive(return_counts=True)[1].tolist()
        found = [self._view(run) for run in addresses.split(counts)]
        return [view for view in found if view] if all(found) else None

    def _view(self, addresses: Tensor) -> View | None:
        real = addresses[addresses > 0]
        if not len(real):
            return None
        owner, start = int(real[0] // _SPAN**2), int(real[0] % _SPAN)
        width = int((real % _SPAN).max()) + 1 - start
        if addresses.shape[1] % width:
            return None
        pieces = addresses.reshape(len(addresses), -1, width)
        table = (pieces[..., 0] // _SPAN % _SPAN).where(pieces[..., 0] > 0, ZEROS)
        expected = ((owner * _SPAN + table) * _SPAN + start)[..., None] + torch.arange(width)
        if not pieces.equal(expected * (table != ZEROS)[..., None]):
            return None
        return View(self.matrices[owner - 1], table, start, width)

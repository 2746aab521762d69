"""Tensors that hold, in place of each value, the matrix, row and column that it lies in.

A model's own reshapes, rolls and slices are applied to them, which shows how any family moves its tokens.
"""

from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from lowvit.export.c.matrices import ZEROS, Matrix, View, refused
from lowvit.export.c.operators.copy import MOST_AXES, Axes

_SPAN = 1 << 24  # of rows and of columns


def owners(addresses: Tensor) -> Tensor:
    return addresses // _SPAN**2


class Layout(NamedTuple):
    """An order of a tensor's axes, in which the last ``channel_axes`` make a row."""

    order: list[int]
    channel_axes: int

    @classmethod
    def as_given(cls, x: Tensor) -> "Layout":
        return cls(list(range(x.ndim)), 1)

    def rows(self, x: Tensor) -> Tensor:
        x = x.permute(self.order)
        return x.reshape(-1, x.shape[x.ndim - self.channel_axes :].numel())

    def back(self, rows: Tensor, shape: torch.Size) -> Tensor:
        return rows.view([shape[axis] for axis in self.order]).permute(torch.tensor(self.order).argsort().tolist())


def _axes(offsets: Tensor) -> Axes | None:
    """The regular steps that give ``offsets`` from the first of them, if there are any."""
    axes: Axes = []
    while len(offsets) > 1:
        steps = offsets.diff()
        size = int((steps != steps[0]).nonzero()[0]) + 1 if (steps != steps[0]).any() else len(offsets)
        if steps[0] < 0 or len(offsets) % size or (offsets.view(-1, size).diff() != steps[0]).any():
            return None
        axes.append((size, int(steps[0])))
        offsets = offsets[::size].contiguous()
    return axes if len(axes) <= MOST_AXES else None


class Addresses:
    """The address 0 stands for the value 0, so that padding needs no care."""

    def __init__(self) -> None:
        self.matrices: list[Matrix] = []
        self._unmoved: WeakSet[torch.UntypedStorage] = WeakSet()

    def of(self, matrix: Matrix) -> Tensor:
        if max(matrix.rows, matrix.width) > _SPAN:
            raise refused(f"a tensor with over {_SPAN:,} tokens or channels", "Use a smaller image.")
        self.matrices.append(matrix)
        found = (len(self.matrices) * _SPAN + torch.arange(matrix.rows))[:, None] * _SPAN + torch.arange(matrix.width)
        self._unmoved.add(found.untyped_storage())
        return found

    def constant(self, rows: Tensor) -> Tensor:
        return self.of(Matrix(len(rows), rows.shape[1], values=rows.float().clone()))

    def layout(self, addresses: Tensor) -> Layout:
        """The one in which its rows lie in memory. An image's channels, or heads and their features, come last."""
        at = [int(index) for index in torch.unravel_index(addresses.argmax(), addresses.shape)]
        anchor, steps = int(addresses[*at]), {}
        for axis, index in enumerate(at):
            if index:
                steps[anchor - int(addresses[*at[:axis], index - 1, *at[axis + 1 :]])] = axis
        channels: list[int] = []
        width = 1
        while (axis := steps.pop(width, -1)) >= 0:
            channels, width = [axis, *channels], width * addresses.shape[axis]
        if not channels and (not anchor or self.matrices[anchor // _SPAN**2 - 1].width > 1):
            return Layout.as_given(addresses)
        return Layout([axis for axis in range(addresses.ndim) if axis not in channels] + channels, len(channels))

    def view(self, addresses: Tensor) -> View | None:
        """``addresses`` (rows, columns), if each row is made of the same columns of one matrix's rows."""
        if not (last := int(addresses.max())):
            return None
        owner, line = last // _SPAN**2, addresses[int(addresses[:, 0].argmax())]
        if not len(columns := line[line > 0] % _SPAN):
            return None
        start = int(columns[0])
        width = int(columns.max()) + 1 - start
        if addresses.shape[1] % width:
            return None
        pieces = addresses.reshape(len(addresses), -1, width)
        table = (pieces[..., 0] // _SPAN % _SPAN).where(pieces[..., 0] > 0, ZEROS)
        if addresses.untyped_storage() in self._unmoved and addresses.stride(1) == 1:  # a piece's first tells the rest
            pieces = pieces[..., :1]
        expected = ((owner * _SPAN + table) * _SPAN + start)[..., None] + torch.arange(pieces.shape[2])
        if not pieces.equal(expected * (table != ZEROS)[..., None]):
            return None
        return View(self.matrices[owner - 1], table, start, width)

    def strided(self, addresses: Tensor) -> tuple[Matrix, int, Axes, Axes] | None:
        """If they lie at regular steps in one matrix: that, the first's offset, and the axes down and across."""
        first = int(addresses[0, 0])
        if not first or int(addresses.max()) // _SPAN**2 != first // _SPAN**2 or int(addresses.min()) != first:
            return None
        matrix = self.matrices[first // _SPAN**2 - 1]
        offsets = addresses // _SPAN % _SPAN * matrix.stride + addresses % _SPAN
        down, across = _axes(offsets[:, 0].contiguous()), _axes(offsets[0].contiguous())
        if down is None or across is None or not offsets.equal(offsets[:, :1] + offsets[:1] - offsets[0, 0]):
            return None
        return matrix, int(offsets[0, 0]), down, across

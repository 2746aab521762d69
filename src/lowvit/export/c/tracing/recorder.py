"""Write steps down, and bring their operands into the form that each needs."""

from typing import Any

import torch
from torch import Tensor

from lowvit.export.c.matrices import PANEL, Encoding, Matrix, View, refused
from lowvit.export.c.operators.copy import Copy
from lowvit.export.c.operators.image import Image
from lowvit.export.c.operators.norms import Norms
from lowvit.export.c.operators.rows import Rows
from lowvit.export.c.operators.step import Step
from lowvit.export.c.tracing.addresses import Addresses, Layout, owners

_MOST_PARTS = 64  # of a row, that are copied one by one
_FEWEST_COLUMNS = 8  # of a piece, for which an entry in a table is worth its size


def _row_runs(rows: Tensor) -> list[int]:
    """How many rows each matrix gives in turn."""
    each = owners(rows.amax(1))
    return each.where(each > 0, each.max()).unique_consecutive(return_counts=True)[1].tolist()


def _column_runs(rows: Tensor) -> list[int]:
    """Of columns that lie side by side, or that are all zeros."""
    line = rows.amax(0)
    return (line - torch.arange(len(line)) * (line > 0)).unique_consecutive(return_counts=True)[1].tolist()


class Recorder(Addresses):
    """Its methods take and give addresses."""

    def __init__(self, shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.running = ["the model"]
        channels, height, width = shape
        image = Image("the image", Matrix(height * width, channels), width, torch.ones(channels), torch.zeros(channels))
        self.pixels = self.add(image).T.view(1, *shape)

    @property
    def name(self) -> str:
        return self.running[-1]

    def add(self, step: Step) -> Tensor:
        self.steps.append(step)
        return self.of(step.target)

    def _gathered(self, rows: Tensor) -> View | None:
        view = self.view(rows)
        return view if view and (view.table.shape[1] == 1 or view.width >= _FEWEST_COLUMNS) else None

    def fill(self, target: Matrix, rows: Tensor, top: int = 0, left: int = 0) -> None:
        """Copy ``rows`` into ``target``, from that corner on."""
        if not rows.any():
            rows = self.constant(torch.zeros(1, rows.shape[1])).expand(len(rows), -1)
        if not (view := self._gathered(rows)) and (found := self.strided(rows)):
            source, start, down, across = found
            self.steps.append(
                Copy(self.name, target, source, start, (len(rows), rows.shape[1]), down, across, (top, left))
            )
        elif view := view or self.view(rows):
            self.steps.append(Rows(self.name, target, view, (top, left)))
        elif len(runs := _row_runs(rows)) > 1:
            for part in rows.split(runs):
                self.fill(target, part, top, left)
                top += len(part)
        elif 1 < len(runs := _column_runs(rows)) <= _MOST_PARTS:
            for part in rows.split(runs, 1):
                self.fill(target, part, top, left)
                left += part.shape[1]
        else:
            raise refused(f"{self.name}, which reads its values in an irregular order")

    def rows(self, rows: Tensor, in_order: bool = False, whole: bool = False) -> View:
        """They are copied together if they do not lie as asked."""
        view = self._gathered(rows)
        if view and (view.is_in_order or not in_order) and (view.has_whole_rows or not whole):
            return view
        self.fill(joined := Matrix(len(rows), rows.shape[1]), rows)
        return View.of(joined)

    def operand(self, rows: Tensor) -> View:
        """As the other side of a sum or a product."""
        view = self._gathered(rows)
        return view if view and (view.repeats_a_row or view.is_in_order) else self.rows(rows, in_order=True)

    def each_row(self, addresses: Tensor, layout: Layout | None = None, **work: Any) -> Tensor:
        layout = layout or self.layout(addresses)
        rows = layout.rows(addresses)
        step = Rows(self.name, Matrix(len(rows), rows.shape[1]), self.rows(rows), **work)
        return layout.back(self.add(step), addresses.shape)

    def encoded(self, rows: Tensor, encoding: Encoding, **mixing: Any) -> Matrix:
        """Tensors that were joined side by side go straight to their columns, and never lie together as floats."""
        target, name = Matrix(len(rows), rows.shape[1], encoding), f"{self.name}.input"
        runs, left = [rows.shape[1]], 0
        if not (mixing or target.by_token or self._gathered(rows) or any(n % PANEL for n in _column_runs(rows))):
            runs = _column_runs(rows)
        for part in rows.split(runs, 1):
            self.steps.append(Rows(name, target, self.rows(part), (0, left), **mixing))
            left += part.shape[1]
        return target

    def norm(self, addresses: Tensor, norm: str, epsilon: float, scale: Tensor, shift: Tensor) -> Tensor:
        """Along the last axis."""
        layout = self.layout(addresses)
        if layout.channel_axes < 2 or layout.order[-1] != addresses.ndim - 1:
            work = {"norm": norm, "epsilon": epsilon, "scale": scale.double(), "shift": shift.double()}
            return self.each_row(addresses, Layout.as_given(addresses), **work)
        view = self.rows(layout.rows(addresses), in_order=True)
        step = Norms(self.name, Matrix(len(view.table), view.width), view, norm, epsilon, scale, shift)
        return layout.back(self.add(step), addresses.shape)

    def pooled(self, addresses: Tensor, axes: list[int], pools: str) -> Tensor:
        """Without those axes."""
        pieces = addresses.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
        layout = self.layout(pieces[-1])
        rows = Layout([0, *(axis + 1 for axis in layout.order)], layout.channel_axes).rows(pieces)
        view = self.rows(rows, whole=True)
        view = View(view.matrix, view.table.view(len(pieces), -1).T, view.start, view.width)
        step = Rows(self.name, Matrix(len(view.table), view.width), view, pools=pools)
        return layout.back(self.add(step), pieces.shape[1:])

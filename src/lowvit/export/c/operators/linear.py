"""The four operators with weights, which finish their sums alike."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from lowvit.export.c.matrices import CACHE_LINE, PANEL, RUN, Matrix, View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.weights import rounds_for
from lowvit.export.c.writer import FUNCTIONS, Fields, Writer

_BLOCK, _STRIP = 24, 64  # as in finishing.h
Pair = tuple[int, ...]  # down, across


class Windows(NamedTuple):
    sides: Pair
    kernel: Pair
    stride: Pair
    padding: Pair  # before the first pixel
    dilation: Pair
    across: int  # windows in a line
    channels: int
    fill: int = 0  # the code of 0


@dataclass(eq=False)
class Linear(Step):
    OPERATOR = "linear"
    source: Matrix
    rows: int
    weights: Tensor  # (outputs, inputs): int8 codes, or floats for a source of floats
    bits: Tensor | None  # for each output, unless the codes are entropy-coded
    scale: Tensor  # this and the shift are for each output
    shift: Tensor
    function: str = "IDENTITY"
    addend: Matrix | None = None
    adds_first: bool = False  # before the function
    table: Tensor | None = None  # each row's place in the addend and the target
    call: int = 0  # which of its layer's calls this is. Fusing may reorder them, or drop some.

    def sources(self) -> list[View]:
        added = self.rows if self.table is None else int(self.table.max()) + 1
        return [self.read(), *([View.of(self.addend).first(added)] if self.addend else [])]

    def read(self) -> View:
        return View.of(self.source).first(self.rows)

    def shorten(self, rows: int) -> bool:
        self.rows = min(rows, self.rows) if self.table is None else self.rows
        return rows > 0

    def scratch(self) -> list[int]:
        inputs = padded(self.weights.shape[1], RUN)
        return [3 * _STRIP * inputs, _BLOCK * (2 * inputs + CACHE_LINE), 4 * _BLOCK * _STRIP]

    def stored(self, writer: Writer) -> Fields:
        assert self.source.encoding
        return {
            "is_decoded": self.bits is None,
            "panels": writer.coded_panels(self.weights)
            if self.bits is None
            else writer.panels(self.weights, self.bits),
            "rounds": writer.integers(rounds_for(self.source.encoding.top, self.weights.numpy())),
        }

    def fields(self, writer: Writer) -> Fields:
        return {
            "rows": self.rows,
            "inputs": self.weights.shape[1],
            "outputs": len(self.weights),
            "source": writer.place(self.source),
            "tokens": writer.tokens(self.source),
            "top": int(self.source.encoding.top) if self.source.encoding else 0,
            **self.stored(writer),
            "scale": writer.floats(self.scale),
            "shift": writer.floats(self.shift),
            "totals": writer.floats(self.weights.sum(1) if self.source.by_token else None),
            "function": FUNCTIONS.index(self.function) | self.adds_first << 16,
            "addend": writer.place(self.addend),
            "table": writer.integers(self.table),
            "encode": writer.encoding(self.target),
            "target": writer.place(self.target),
        }


@dataclass(eq=False, kw_only=True)
class Convolution(Linear):
    """Its source has a row for each pixel. Its weights' inputs are a window's pixels, one after the other."""

    OPERATOR = "convolution"
    windows: Windows

    def read(self) -> View:
        return View.of(self.source)

    def scratch(self) -> list[int]:
        inputs = self.weights.shape[1]
        return [*super().scratch(), (max(48, min(288, (256 << 10) // inputs)) + _BLOCK) * (inputs + 160)]

    def fields(self, writer: Writer) -> Fields:
        return super().fields(writer) | {"windows": self.windows}


class Depthwise(Convolution):
    OPERATOR = "depthwise"

    def scratch(self) -> list[int]:
        channels, taps = self.weights.shape
        return [4 * _BLOCK * _STRIP, 4 * (taps + 1) * padded(channels), 8 * _BLOCK * taps]

    def stored(self, writer: Writer) -> Fields:
        store = writer.signed_bytes if self.source.encoding else writer.floats
        return {"is_decoded": False, "panels": store(self.weights.T), "rounds": 0}


class FloatLinear(Convolution):
    OPERATOR = "float_linear"

    def scratch(self) -> list[int]:
        return [4 * _BLOCK * _STRIP, 4 * _BLOCK * padded(self.weights.shape[1] + 32)]

    def stored(self, writer: Writer) -> Fields:
        panels = F.pad(self.weights, (0, 0, 0, -len(self.weights) % PANEL)).unflatten(0, (-1, PANEL)).mT
        return {"is_decoded": False, "panels": writer.floats(panels), "rounds": 0}

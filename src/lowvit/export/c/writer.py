"""What a step needs to turn its operands into fields."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch

from lowvit.export.c.matrices import Encoding, Matrix, View
from lowvit.export.c.weights import Weights
from lowvit.models.card import Card, Normalize

Fields = dict[str, Any]
FUNCTIONS = "IDENTITY GELU GELU_TANH QUICK_GELU RELU SILU TANH SIGMOID RELU6 HARD_SIGMOID HARD_SWISH".split()
_SPACES = "NOWHERE IN_WORKSPACE IN_WEIGHTS IN_OUTPUTS IN_IMAGE IN_DECODED".split()
_ENCODINGS = "AS_FLOATS FIXED BY_SIZE BY_RANGE".split()


def _place(space: str = "NOWHERE", at: int = 0, stride: int = 0) -> Fields:
    return {"in": _SPACES.index(space), "at": at, "stride": stride}


class Writer(Weights):
    def __init__(self, card: Card, starts: Mapping[Matrix, int], outputs: list[Matrix], is_coded: bool) -> None:
        """``starts`` are in the workspace."""
        super().__init__()
        self.card, self.starts, self.is_coded = card, starts, is_coded
        *firsts, self.output_floats = accumulate((matrix.rows * matrix.width for matrix in outputs), initial=0)
        self.outputs = dict(zip(outputs, firsts, strict=True))

    def place(self, matrix: Matrix | None, row: int = 0, column: int = 0) -> Fields:
        if matrix is None or matrix.patch:
            return _place("IN_IMAGE" if matrix else "NOWHERE")
        if matrix in self.outputs:
            space, start = "IN_OUTPUTS", 4 * self.outputs[matrix]
        elif matrix.values is not None:
            coded = self.coded_floats(matrix.values) if self.is_coded else None
            space, start = ("IN_WEIGHTS", self.floats(matrix.values)) if coded is None else ("IN_DECODED", coded)
        else:
            space, start = "IN_WORKSPACE", self.starts[matrix]
        stride = matrix.width if matrix in self.outputs else matrix.stride
        return _place(space, start + (row * stride + column) * (1 if matrix.encoding else 4), stride)

    def viewed(self, view: View) -> Fields:
        return self.place(view.matrix, column=view.start)

    def tokens(self, matrix: Matrix) -> Fields:
        return _place("IN_WORKSPACE", self.starts[matrix] + matrix.rows_bytes) if matrix.by_token else _place()

    def encoding(self, matrix: Matrix) -> Fields:
        e = matrix.encoding or Encoding("AS_FLOATS", 0, 0, 0)
        grid = [float(value) for value in (e.step, e.zero, e.offset)]
        return {"kind": _ENCODINGS.index(e.kind), "top": int(e.top), "grid": grid, "tokens": self.tokens(matrix)}

    def pixel_map(self) -> int:
        normalize = Normalize(self.card.preprocessing)
        return self.floats(
            torch.cat([normalize.scale, normalize.shift, torch.full((1, 1, 1), normalize.is_bgr)]).flatten()
        )

"""A model as steps over matrices that have a row for each token. sources/runtime/steps.h says what each step does."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowvit.errors import LowvitError
from lowvit.quant.attention import QAttention
from lowvit.quant.layers import Weighted

ZEROS = -1  # in a table of rows


def refused(cause: str, fix: str = "Export it as ONNX.") -> LowvitError:
    return LowvitError(f"The C export cannot run {cause}. {fix}")


@dataclass(frozen=True)
class Encoding:
    """Codes from 0 to ``top``, which stand for ``step * (code - zero)``."""

    kind: str  # FIXED, BY_SIZE or BY_RANGE
    top: int
    step: float
    zero: float
    offset: float = 0.0


@dataclass(eq=False)
class Matrix:
    rows: int
    width: int
    encoding: Encoding | None = None  # without one, it holds floats
    values: Tensor | None = None  # of a constant
    patch: tuple[int, int] | None = None  # if it is the image, cut into patches of this size

    @property
    def by_token(self) -> bool:
        return self.encoding is not None and self.encoding.kind != "FIXED"


@dataclass(frozen=True, eq=False)
class View:
    """Rows whose pieces are each ``width`` columns, from ``start``, of the rows of ``matrix`` that ``table`` names."""

    matrix: Matrix
    table: Tensor  # (rows, pieces)
    start: int
    width: int

    @classmethod
    def of(cls, matrix: Matrix) -> "View":
        return cls(matrix, torch.arange(matrix.rows)[:, None], 0, matrix.width)

    @property
    def is_in_order(self) -> bool:
        return self.table.equal(torch.arange(len(self.table))[:, None])

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row is one row of the matrix."""
        return self.table.shape[1] == 1 and self.width == self.matrix.width and ZEROS not in self.table

    def first(self, rows: int) -> "View":
        return replace(self, table=self.table[:rows])


@dataclass(eq=False)
class Rows:
    name: str
    source: View
    target: Matrix
    first_row: int = 0  # in the target
    averages: bool = False
    epsilon: float | None = None  # of a LayerNorm
    scale: Tensor | None = None
    shift: Tensor | None = None  # set if the scale is
    hadamard: int = 1
    function: str = "IDENTITY"
    addend: Matrix | None = None

    def reads(self) -> dict[Matrix, int]:
        """How many of each matrix's first rows."""
        read = {self.source.matrix: int(self.source.table.max()) + 1}
        return read | ({self.addend: max(len(self.source.table), read.get(self.addend, 0))} if self.addend else {})


@dataclass(eq=False)
class Linear:
    name: str
    layer: Weighted | None  # that the check compares it with
    source: Matrix
    target: Matrix
    rows: int
    codes: Tensor  # int8 (outputs, inputs)
    bits: Tensor | None  # for each output, unless the codes are entropy-coded
    scale: Tensor  # this and the shift are for each output
    shift: Tensor
    function: str = "IDENTITY"
    addend: Matrix | None = None
    table: Tensor | None = None

    def reads(self) -> dict[Matrix, int]:
        added = self.rows if self.table is None else int(self.table.max()) + 1
        return {self.source: self.rows} | ({self.addend: added} if self.addend else {})


@dataclass(eq=False)
class Attention:
    name: str
    layer: QAttention
    q: View  # these three are in order, window after window
    k: View
    v: View
    target: Matrix
    windows: int
    heads: int
    scale: float
    biases: Tensor | None  # (heads, queries, keys)
    masks: Tensor | None  # (windows, queries, keys)

    def grids(self) -> dict[str, Tensor]:
        """Each operand's step, zero, lowest and highest code, for each head. Keys and values are signed."""
        found = {}
        for operand in QAttention.OPERANDS:
            quantizer = self.layer.get_submodule(f"{operand}_quantizer")
            step, offset, low, high = quantizer.grid(torch.empty(0))  # type: ignore[operator]
            moved = -low - (high - low + 1) / 2 * (operand in ("k", "v"))
            parts = step, moved - (0 if offset is None else offset / step), low + moved, high + moved
            found[operand] = torch.stack([torch.as_tensor(p).flatten().expand(self.heads) for p in parts], 1)
        return found

    def reads(self) -> dict[Matrix, int]:
        return {view.matrix: len(view.table) for view in sorted((self.q, self.k, self.v), key=lambda v: len(v.table))}


Step = Rows | Linear | Attention


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    outputs: dict[str, tuple[Matrix, tuple[int, ...]]]  # with their shapes for one image

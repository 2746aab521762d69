"""What steps read and write: matrices that have a row for each token or pixel."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowvit.errors import LowvitError

PANEL, GROUP, RUN, CACHE_LINE = 16, 4, 32, 64  # as in the runtime's steps.h
ZEROS = -1  # in a table of rows


def padded(count: int, multiple: int = PANEL) -> int:
    return -(-count // multiple) * multiple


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
    is_packed: bool = False  # without spare elements after each row

    @property
    def stride(self) -> int:
        """In elements."""
        return self.width if self.is_packed else padded(self.width)

    @property
    def rows_bytes(self) -> int:
        """With room for a vector to be read past the last row."""
        return padded(self.rows * self.stride * (1 if self.encoding else 4), CACHE_LINE) + CACHE_LINE

    @property
    def bytes(self) -> int:
        """Each token's step and zero follow the rows."""
        return self.rows_bytes + padded(8 * self.rows * self.by_token, CACHE_LINE)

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
    def repeats_a_row(self) -> bool:
        return self.table.shape[1] == 1 and int(self.table.min()) == int(self.table.max()) != ZEROS

    @property
    def reach(self) -> int:
        """How many of the matrix's first rows it needs."""
        return int(self.table.max()) + 1

    @property
    def has_whole_rows(self) -> bool:
        """Whether each row is one row of the matrix."""
        return self.table.shape[1] == 1 and self.width == self.matrix.width and ZEROS not in self.table

    def first(self, rows: int) -> "View":
        return replace(self, table=self.table[:rows])

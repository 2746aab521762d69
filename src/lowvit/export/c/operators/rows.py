from dataclasses import dataclass

from torch import Tensor

from lowvit.export.c.matrices import View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import FUNCTIONS, Fields, Writer

_POOLS, _NORMS, _JOINS = (None, "MEAN", "LARGEST"), (None, "LAYER", "RMS"), ("ADD_LAST", "MULTIPLY", "ADD")


@dataclass(eq=False)
class Rows(Step):
    """Gathers rows, and does to each what is set here, in this order."""

    OPERATOR = "rows"
    source: View
    corner: tuple[int, int] = (0, 0)  # in the target
    pools: str | None = None
    other: View | None = None  # in order, or one row repeated
    joins: str = "ADD_LAST"  # the other: ADD or MULTIPLY here, or ADD_LAST after the function
    norm: str | None = None
    epsilon: float = 0.0
    scale: Tensor | None = None
    shift: Tensor | None = None  # set if the scale is
    hadamard: int = 1
    function: str = "IDENTITY"

    @property
    def width(self) -> int:
        return self.source.width * (1 if self.pools else self.source.table.shape[1])

    def sources(self) -> list[View]:
        return [self.source, *filter(None, [self.other])]

    def shorten(self, rows: int) -> bool:
        if (rows := rows - self.corner[0]) > 0:
            self.source, self.other = self.source.first(rows), self.other and self.other.first(rows)
        return rows > 0

    def scratch(self) -> list[int]:
        return [4 * max(1, min(8, 3072 // self.width)) * padded(self.width), 256]

    def fields(self, writer: Writer) -> Fields:
        source, other = self.source, writer.place(None)
        if self.other:
            other = writer.place(self.other.matrix, int(self.other.table[0]), self.other.start)
            other["stride"] *= not self.other.repeats_a_row
        return {
            "rows": len(source.table),
            "width": self.width,
            "source": writer.viewed(source),
            "table": writer.integers(None if source.is_in_order else source.table),
            "pieces": source.table.shape[1],
            "pools": _POOLS.index(self.pools),
            "patch": source.matrix.patch or (0, 0),
            "pixel_map": writer.pixel_map() if source.matrix.patch else 0,
            "norm": _NORMS.index(self.norm),
            "epsilon": float(self.epsilon),
            "scale": writer.floats(self.scale),
            "shift": writer.floats(self.shift),
            "hadamard": self.hadamard > 1 and self.hadamard,
            "function": FUNCTIONS.index(self.function),
            "other": other,
            "encode": writer.encoding(self.target),
            "target": writer.place(self.target, *self.corner),
            "joins": _JOINS.index(self.joins),
        }

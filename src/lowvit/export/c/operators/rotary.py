from dataclasses import dataclass

from torch import Tensor

from lowvit.export.c.matrices import PANEL, View
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer


@dataclass(eq=False)
class Rotary(Step):
    """``x * own + x[partners] * other`` in each head."""

    OPERATOR = "rotary"
    source: View  # in order
    partners: Tensor
    own: Tensor  # these two are (rows, features)
    other: Tensor

    def sources(self) -> list[View]:
        return [self.source]

    def scratch(self) -> list[int]:
        return [4 * (self.source.width + PANEL)]

    def fields(self, writer: Writer) -> Fields:
        return {
            "rows": len(self.source.table),
            "heads": self.source.width // len(self.partners),
            "features": len(self.partners),
            "source": writer.viewed(self.source),
            "partners": writer.integers(self.partners),
            "own": writer.floats(self.own),
            "other": writer.floats(self.other),
            "target": writer.place(self.target),
        }

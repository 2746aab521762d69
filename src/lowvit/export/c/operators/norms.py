from dataclasses import dataclass

from torch import Tensor

from lowvit.export.c.matrices import View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer


@dataclass(eq=False)
class Norms(Step):
    """Of each head of a row on its own."""

    OPERATOR = "norms"
    source: View  # in order
    norm: str  # LAYER or RMS
    epsilon: float
    scale: Tensor  # this and the shift are for one head
    shift: Tensor

    def sources(self) -> list[View]:
        return [self.source]

    def scratch(self) -> list[int]:
        return [4 * padded(len(self.scale))]

    def fields(self, writer: Writer) -> Fields:
        return {
            "rows": len(self.source.table),
            "heads": self.source.width // len(self.scale),
            "features": len(self.scale),
            "source": writer.viewed(self.source),
            "centres": self.norm == "LAYER",
            "epsilon": float(self.epsilon),
            "scale": writer.floats(self.scale),
            "shift": writer.floats(self.shift),
            "target": writer.place(self.target),
        }

from dataclasses import dataclass

from torch import Tensor

from lowvit.export.c.matrices import View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer


@dataclass(eq=False)
class Image(Step):
    """The normalised image, with a row for each pixel."""

    OPERATOR = "image"
    width: int
    scale: Tensor  # this and the shift are for each channel
    shift: Tensor

    def sources(self) -> list[View]:
        return []

    def scratch(self) -> list[int]:
        return [5 * padded(self.width * self.target.width)]

    def fields(self, writer: Writer) -> Fields:
        return {
            "pixel_map": writer.pixel_map(),
            "scale": writer.floats(self.scale),
            "shift": writer.floats(self.shift),
            "encode": writer.encoding(self.target),
            "target": writer.place(self.target),
        }

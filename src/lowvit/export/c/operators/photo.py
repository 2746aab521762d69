from dataclasses import dataclass

from lowvit.export.c.matrices import Encoding, Matrix, View
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer
from lowvit.models.card import Preprocessing


@dataclass(eq=False)
class Photo(Step):
    """Resizes and crops the caller's photo, if there is one. It is a model's first step."""

    OPERATOR = "photo"
    how: Preprocessing

    @classmethod
    def of(cls, how: Preprocessing) -> "Photo":
        height, width = how.size
        return cls("the photo", Matrix(height * width, 3, Encoding("FIXED", 255, 1, 0), is_packed=True), how)

    def sources(self) -> list[View]:
        return []

    def scratch(self) -> list[int]:
        return [24 * self.how.size[0], 7 * 4096, 12 * 32 * self.how.size[0]]

    def fields(self, writer: Writer) -> Fields:
        return {
            "resized": self.how.resized,
            "keeps_aspect": self.how.crop_mode == "center",
            "is_bicubic": self.how.interpolation == "bicubic",
            "rounds_down": self.how.crop_rounding == "down",
            "target": writer.place(self.target),
            "pads": self.how.crop_mode == "pad",
            "border": self.how.border,
        }

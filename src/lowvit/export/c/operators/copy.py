from dataclasses import dataclass

from lowvit.export.c.matrices import Matrix, View
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer

MOST_AXES = 4
Axes = list[tuple[int, int]]  # each one's size and its step in floats, the fastest first


@dataclass(eq=False)
class Copy(Step):
    """Of floats that lie at regular steps."""

    OPERATOR = "copy"
    source: Matrix
    start: int
    shape: tuple[int, int]
    down: Axes
    across: Axes
    corner: tuple[int, int]  # in the target

    def sources(self) -> list[View]:
        return [View.of(self.source)]

    def scratch(self) -> list[int]:
        return [1024]

    def fields(self, writer: Writer) -> Fields:
        return {
            "shape": self.shape,
            "source": writer.place(self.source, column=self.start),
            "axes": [axes + [(1, 0)] * (MOST_AXES - len(axes)) for axes in (self.down, self.across)],
            "target": writer.place(self.target, *self.corner),
        }

from dataclasses import dataclass

import torch
from torch import Tensor

from lowvit.export.c.matrices import View, padded
from lowvit.export.c.operators.step import Step
from lowvit.export.c.writer import Fields, Writer


def _filters(writer: Writer, weights: Tensor) -> Fields:
    outputs, inputs = weights.shape
    is_used = (weights != 0).byte()
    firsts = is_used.argmax(1)
    taps = int((inputs - is_used.flip(1).argmax(1) - firsts).max())
    firsts = firsts.clamp_max(inputs - taps)
    kept = weights.gather(1, firsts[:, None] + torch.arange(taps))
    return {"sizes": (outputs, taps, inputs), "firsts": writer.integers(firsts), "weights": writer.floats(kept, 1)}


@dataclass(eq=False)
class Resample(Step):
    """Resizing and pooling."""

    OPERATOR = "resample"
    source: View  # its pixels, in order
    down: Tensor  # these two are each input's share in each output: (outputs, inputs)
    across: Tensor
    takes_largest: bool
    corner: tuple[int, int] = (0, 0)  # in the target

    def sources(self) -> list[View]:
        return [self.source]

    def scratch(self) -> list[int]:
        return [4 * padded(self.source.width) * (self.across.shape[1] + 1)]

    def fields(self, writer: Writer) -> Fields:
        return {
            "channels": self.source.width,
            "down": _filters(writer, self.down),
            "across": _filters(writer, self.across),
            "takes_largest": self.takes_largest,
            "source": writer.viewed(self.source),
            "encode": writer.encoding(self.target),
            "target": writer.place(self.target, *self.corner),
        }

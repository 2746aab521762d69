"""The back end for any device and precision, which the others build on."""

from torch import Tensor

from lowvit.ops import functional as fn
from lowvit.ops.cpu.weight import restore_floats
from lowvit.ops.operands import Linear
from lowvit.ops.reference import Reference


class Portable(Reference):
    def fake_quantize(self, x: Tensor, grid: fn.Grid, stops_clipped: bool) -> Tensor:
        if isinstance(grid.hi, Tensor):  # a learned width, whose gradient only autograd gives
            return super().fake_quantize(x, grid, stops_clipped)
        return fn.FakeQuantize.apply(x, *grid, stops_clipped)

    def weight(self, layer: Linear) -> Tensor:
        restore_floats(layer)
        return super().weight(layer)

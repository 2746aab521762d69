"""Keep weights inside their grid. One that is clipped gets no gradient, so in a long run nearly all would end there."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from lowvit.quant.layers import quantized_weights

_MARGIN = 0.01  # of a step


class Bounds:
    def __init__(self, model: nn.Module, trained: Collection[Tensor]) -> None:
        layers = quantized_weights(model).values()
        self.quantizers = {layer.weight: own for layer, own in layers if own.uniform and layer.weight in trained}

    @torch.no_grad()
    def clamp(self) -> None:
        """No code changes."""
        for weight, quantizer in self.quantizers.items():
            grid = quantizer.grid(weight)
            weight.clamp_((grid.lo + _MARGIN) * grid.step, (grid.hi - _MARGIN) * grid.step)

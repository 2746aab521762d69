"""Keep coded weights at their size. Training spreads their codes, which would then take more bits."""

import torch
from torch import Tensor, nn

from lowvit.quant.layers import Weighted, quantized_weights

_LEAST_VARIANCE = 0.02  # so that a row of zeros has a logarithm
_RATE = 0.1  # the share of a layer's excess that one step takes back


def _spread(layer: Weighted) -> Tensor:
    """The mean logarithm of its rows' standard deviations, which the entropy of their codes follows."""
    assert layer.weight_quantizer
    return (
        layer.weight_quantizer.codes(layer.weight).flatten(1).square_().mean(1).add_(_LEAST_VARIANCE).log_().mean() / 2
    )


class CodedSize:
    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        weights = quantized_weights(model).items()
        self.layers = {name: layer for name, (layer, q) in weights if q.spec.coded and layer.weight.requires_grad}
        self.spreads = {name: _spread(layer) for name, layer in self.layers.items()}

    @torch.no_grad()
    def hold(self) -> None:
        """Call after each optimizer step."""
        for name, layer in self.layers.items():
            assert layer.weight_quantizer
            layer.weight_quantizer.base_step *= (_RATE * (_spread(layer) - self.spreads[name])).exp()

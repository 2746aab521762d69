"""A gain for each row of a quantized weight: the row moves with its step, so that its codes stay as they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import WeightQuantizer


class RowGains:
    def __init__(self, model: nn.Module) -> None:
        self.rows: dict[Tensor, tuple[WeightQuantizer, Tensor]] = {
            layer.weight: (quantizer, quantizer.log_gain)
            for layer, quantizer in quantized_weights(model).values()
            if layer.weight.requires_grad and quantizer.log_gain is not None and quantizer.log_gain.requires_grad
        }

    @torch.no_grad()
    def add_gradients(self) -> None:
        for weight, (_, gain) in self.rows.items():
            if weight.grad is not None and gain.grad is not None:
                gain.grad += torch.linalg.vecdot(weight.reshape(len(gain), -1), weight.grad.reshape(len(gain), -1))

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around an optimizer step."""
        before = [gain.detach().clone() for _, gain in self.rows.values()]
        yield
        with torch.no_grad():
            for (weight, (quantizer, gain)), old in zip(self.rows.items(), before, strict=True):
                weight.mul_(quantizer.align((gain - old).exp(), weight))

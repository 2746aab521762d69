"""Quantized linear and convolution layers. A stock layer becomes one in place, and keeps its keys."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.quant.functional import IntegerLinear
from lowvit.quant.quantizer import Quantizer, Spec, WeightQuantizer

# Without VNNI, torch's int8 product on the CPU is far slower than the float one.
INT8_IS_FAST = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


@dataclass(frozen=True)
class LayerPlan:
    """How one layer is quantized. Saved in every model file."""

    role: str
    """One of stem, qkv, attention, projection, mlp, between, classifier."""
    macs: int
    """Multiply-adds for one image."""
    specs: dict[str, Spec]
    """By operand: weight and input, or q, k, v and softmax. An operand that is absent stays float."""
    parts: int = 1
    """3 for a weight that holds q, k and v."""
    peak: bool = False
    """Whether each row of the softmax is quantized relative to its largest entry."""


class Quantized(nn.Module):
    """What all quantized layers share. Operand ``x`` has its quantizer, or None, at ``x_quantizer``."""

    OPERANDS: tuple[str, ...]
    plan: LayerPlan

    def attach(self, plan: LayerPlan, device: torch.device) -> None:
        self.plan = plan
        for operand in self.OPERANDS:
            kind, spec = WeightQuantizer if operand == "weight" else Quantizer, plan.specs.get(operand)
            self.add_module(f"{operand}_quantizer", spec and kind(spec).to(device))

    def quantizer(self, operand: str) -> Quantizer | None:
        return getattr(self, f"{operand}_quantizer")

    def quantized(self, operand: str, x: Tensor) -> Tensor:
        quantizer = self.quantizer(operand)
        return x if quantizer is None else quantizer(x)


class Weighted(Quantized):
    OPERANDS = ("input", "weight")
    weight: Tensor
    bias: Tensor | None
    input_quantizer: Quantizer | None
    weight_quantizer: WeightQuantizer | None


class QLinear(Weighted, nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        x, xq, wq = input, self.input_quantizer, self.weight_quantizer
        if not (xq and wq and xq.uniform and wq.uniform and self._suits_int8(x)):
            return F.linear(self.quantized("input", x), self.quantized("weight", self.weight), self.bias)
        xg, wg = xq.grid(x), wq.grid(self.weight)
        rows = x.reshape(-1, self.in_features)
        y = IntegerLinear.apply(rows, xg.step, xg.offset, xg[2:], self.weight, wg.step, wg[2:], self.bias)
        return y.reshape(*x.shape[:-1], self.out_features)

    @staticmethod
    def _suits_int8(x: Tensor) -> bool:
        return INT8_IS_FAST and x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class QConv2d(Weighted, nn.Conv2d):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(self.quantized("input", input), self.quantized("weight", self.weight), self.bias)


def quantized_class(module: nn.Module) -> type[Weighted] | None:
    """The class that can stand in for ``module``. A subclass with a forward of its own has none."""
    for stock, replacement in (nn.Linear, QLinear), (nn.Conv2d, QConv2d):
        if isinstance(module, stock) and type(module).forward is stock.forward:
            return replacement
    return None


def quantized_layers(model: nn.Module) -> dict[str, Quantized]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Quantized)}


def quantized_weights(model: nn.Module) -> dict[str, tuple[Weighted, WeightQuantizer]]:
    return {
        name: (layer, layer.weight_quantizer)
        for name, layer in model.named_modules()
        if isinstance(layer, Weighted) and layer.weight_quantizer is not None
    }

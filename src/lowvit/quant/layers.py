"""Quantized linear and convolution layers. A stock layer becomes one in place, and keeps its keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from lowvit import ops
from lowvit.quant.mixing import MIXER, Mixer, Mixing
from lowvit.quant.quantizer import Quantizer, Spec, WeightQuantizer

EDGE_ROLES = ("stem", "between", "classifier", "basis")  # outside the blocks or sensitive, so wider than the rest


@dataclass(frozen=True)
class LayerPlan:
    """How one layer is quantized. Saved in every model file."""

    role: str
    """One of stem, qkv, attention, projection, mlp, between, classifier, basis."""
    macs: int
    """Multiply-adds for one image."""
    specs: dict[str, Spec]
    """By operand: weight and input, or q, k, v and softmax. An operand that is absent stays float."""
    parts: int = 1
    """3 for a weight that holds q, k and v."""
    peak: bool = False
    """Whether each row of the softmax is quantized relative to its largest entry."""
    written_out: bool = False
    """Whether an attention is two calls of matmul around a softmax, and not one of SDPA."""
    mixing: Mixing | None = None
    """What happens to the input before it is quantized."""
    mixed_values: int = 0
    """How many values of one image that happens to."""
    centred: bool = False
    """Whether the mean of an attention's values goes around its second product."""


class Quantized(nn.Module):
    """What all quantized layers share. Operand ``x`` has its quantizer, or None, at ``x_quantizer``."""

    OPERANDS: tuple[str, ...]
    plan: LayerPlan
    rounds_gradients = False
    """Whether compiled training on the CPU may round gradients: to int8 in a layer, and to bf16 in an attention."""

    def attach(self, plan: LayerPlan, device: torch.device) -> None:
        self.plan = plan
        for operand in self.OPERANDS:
            kind, spec = WeightQuantizer if operand == "weight" else Quantizer, plan.specs.get(operand)
            self.add_module(f"{operand}_quantizer", kind(spec).to(device) if spec else None)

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
    input_mixer: Mixer | None
    kept_codes: Any = None
    """The CPU's back end keeps them here between evaluations."""

    def attach(self, plan: LayerPlan, device: torch.device) -> None:
        super().attach(plan, device)
        self.kept_codes = None
        self.add_module(MIXER, Mixer(plan.mixing, self.weight) if plan.mixing else None)

    def mixed(self, x: Tensor) -> Tensor:
        """The input as its quantizer and the weights see it."""
        return x if self.input_mixer is None else self.input_mixer(x)

    def tokens(self, x: Tensor) -> Tensor:
        """The mixed input, with any tokens that have steps of their own along the last axis."""
        return x

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.kept_codes = None
        return super().train(mode)

    def rows(self, x: Tensor) -> Tensor | None:
        return x

    def from_rows(self, product: Tensor) -> Tensor:
        return product

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        return ops.qlinear(self, input)


class QLinear(Weighted, nn.Linear):  # type: ignore[misc]
    pass


class QConv2d(Weighted, nn.Conv2d):
    def tiles(self, sides: Sequence[int]) -> bool:
        """Whether the patches cover an image of ``sides`` exactly once, which makes this one matrix product."""
        plain = (self.stride, self.dilation, self.groups) == (self.kernel_size, (1, 1), 1)
        return (
            plain
            and self.padding in ((0, 0), "valid")
            and all(side % size == 0 for side, size in zip(sides, self.kernel_size, strict=True))
        )

    @property
    def by_pixel(self) -> bool:
        """Whether each pixel is a token with a step of its own, as only a pointwise convolution's can be."""
        return self.input_quantizer is not None and self.input_quantizer.spec.by_token

    def tokens(self, x: Tensor) -> Tensor:
        return x[..., :: self.stride[0], :: self.stride[1]].movedim(-3, -1) if self.by_pixel else x

    def quantized(self, operand: str, x: Tensor) -> Tensor:
        if operand == "input" and self.by_pixel:
            return super().quantized(operand, x.movedim(-3, -1)).movedim(-1, -3)
        return super().quantized(operand, x)

    def rows(self, x: Tensor) -> Tensor | None:
        if not (self.input_quantizer and self.input_quantizer.enabled):
            return None
        if self.by_pixel:
            return self.tokens(x)
        if not (x.ndim == 4 and self.tiles(x.shape[2:])):
            return None
        patches = x.unflatten(3, (-1, self.kernel_size[1])).unflatten(2, (-1, self.kernel_size[0]))
        return patches.permute(0, 2, 4, 1, 3, 5).flatten(3)

    def from_rows(self, product: Tensor) -> Tensor:
        return product.movedim(-1, -3)

    def convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._conv_forward(x, weight, self.bias)


def is_pointwise(layer: nn.Conv2d) -> bool:
    """Whether each of its outputs reads one whole pixel."""
    return (layer.kernel_size, layer.groups) == ((1, 1), 1) and layer.padding in ((0, 0), "valid", "same")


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


def activation_readers(model: nn.Module) -> dict[nn.Module, Quantizer]:
    """For each activation quantizer, the module to hook: a layer on the integer path does not call its own."""
    readers: dict[nn.Module, Quantizer] = {}
    for layer in quantized_layers(model).values():
        for operand in layer.OPERANDS:
            if operand != "weight" and (quantizer := layer.quantizer(operand)):
                readers[layer if operand == "input" else quantizer] = quantizer
    return readers

"""Quantized linear and convolution layers. A stock layer becomes one in place, and keeps its keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.quant import integer_linear, integer_products, torch_private
from lowvit.quant.functional import bounds
from lowvit.quant.integer_linear import IntegerLinear, WeightCodes
from lowvit.quant.integer_weight import IntegerWeight, drop_floats, restore_floats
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

    @property
    def gains_by_rounding(self) -> bool:
        """Whether this machine's CPU has a faster product for rounded gradients."""
        raise NotImplementedError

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


def is_plain(x: Tensor) -> bool:
    """Whether this is float32 on the CPU, and not being recorded for another machine."""
    is_recorded = torch_private.is_exporting() or torch.jit.is_tracing()
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and not is_recorded


def _codes(weight: Tensor, quantizer: WeightQuantizer) -> WeightCodes:
    codes = WeightCodes.of(quantizer.codes(weight.flatten(1)), quantizer.grid(weight.flatten(1)).step)
    return codes._replace(columns=codes.columns.contiguous())


def _marks(quantizer: Quantizer) -> Tensor:
    return torch.cat([quantizer.step(), quantizer.bits()])


class Weighted(Quantized):
    OPERANDS = ("input", "weight")
    weight: Tensor
    bias: Tensor | None
    input_quantizer: Quantizer | None
    weight_quantizer: WeightQuantizer | None
    input_mixer: Mixer | None
    _kept: tuple[tuple, Tensor, WeightCodes] | None = None

    def attach(self, plan: LayerPlan, device: torch.device) -> None:
        super().attach(plan, device)
        self._kept = None
        self.add_module(MIXER, Mixer(plan.mixing, self.weight) if plan.mixing else None)

    def mixed(self, x: Tensor) -> Tensor:
        """The input as its quantizer and the weights see it."""
        return x if self.input_mixer is None else self.input_mixer(x)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._kept = None
        return super().train(mode)

    @property
    def multiplies_integers(self) -> bool:
        """Whether this machine's CPU is faster on this layer's codes than on floats."""
        pair = self.input_quantizer, self.weight_quantizer
        ranges = [bounds(q.spec.bits, q.spec.signed) for q in pair if q is not None and q.uniform]
        return len(ranges) == 2 and integer_products.suits(*ranges)

    gains_by_rounding = multiplies_integers

    def _kept_codes(self, x: Tensor) -> WeightCodes | None:
        """In evaluation on the CPU, the weight's codes, which are found again only after a change."""
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or not is_plain(x):
            restore_floats(self)
            return None
        if (quantizer := self.weight_quantizer) is None or not quantizer.enabled:
            return None
        if isinstance(self.weight, IntegerWeight) and torch.equal(self.weight.marks, _marks(quantizer)):
            return self.weight.codes
        key = self.weight.data_ptr(), torch_private.version(self.weight), quantizer.spec
        marks = torch.cat([self.weight.flatten(1).sum(1), _marks(quantizer)])  # for changes that torch does not count
        if self._kept is None or self._kept[0] != key or not torch.equal(self._kept[1], marks):
            self._kept = key, marks, _codes(self.weight, quantizer)
        return self._kept[2]

    @torch.no_grad()
    def keep_only_codes(self) -> None:
        """For a weight that lies on its codes."""
        assert self.weight_quantizer is not None
        drop_floats(self, _codes(self.weight, self.weight_quantizer), _marks(self.weight_quantizer))

    def _linear(self, x: Tensor) -> Tensor:
        """``x`` times the weight's rows, on integer codes where that is faster."""
        xq, wq, kept = self.input_quantizer, self.weight_quantizer, self._kept_codes(x)
        if not (is_plain(x) and xq and wq and self.multiplies_integers):
            weight = kept.values() if kept else self.quantized("weight", self.weight.flatten(1))
            return F.linear(self.quantized("input", x), weight, self.bias)
        tokens = x.reshape(-1, x.shape[-1])
        xg = xq.grid(tokens)
        if kept:
            y = integer_linear.evaluate(tokens, xg, kept, self.bias)
        else:
            weight, rounds = self.weight.flatten(1), self.rounds_gradients and torch.compiler.is_compiling()
            wg = wq.grid(weight)
            y = IntegerLinear.apply(tokens, xg.step, xg.offset, xg[2:], weight, wg.step, wg[2:], self.bias, rounds)
        return y.reshape(*x.shape[:-1], y.shape[1])


class QLinear(Weighted, nn.Linear):  # type: ignore[misc]
    def forward(self, input: Tensor) -> Tensor:
        return self._linear(self.mixed(input))


class QConv2d(Weighted, nn.Conv2d):
    def tiles(self, sides: Sequence[int]) -> bool:
        """Whether the patches cover an image of ``sides`` exactly once, which makes this one matrix product."""
        plain = (self.stride, self.dilation, self.groups) == (self.kernel_size, (1, 1), 1)
        return (
            plain
            and self.padding in ((0, 0), "valid")
            and all(side % size == 0 for side, size in zip(sides, self.kernel_size, strict=True))
        )

    def forward(self, input: Tensor) -> Tensor:
        input = self.mixed(input)
        if not (
            input.ndim == 4 and self.tiles(input.shape[2:]) and self.input_quantizer and self.input_quantizer.enabled
        ):
            kept = self._kept_codes(input)
            weight = kept.values().reshape(self.weight.shape) if kept else self.quantized("weight", self.weight)
            return self._conv_forward(self.quantized("input", input), weight, self.bias)
        patches = input.unflatten(3, (-1, self.kernel_size[1])).unflatten(2, (-1, self.kernel_size[0]))
        return self._linear(patches.permute(0, 2, 4, 1, 3, 5).flatten(3)).permute(0, 3, 1, 2)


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

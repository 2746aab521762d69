"""Layers as plain float operators between quantizers with fixed steps, which a compiler then turns into kernels."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lowvit.export.onnx.builder import Coded, Use, array, grid_arrays
from lowvit.export.onnx.lowering import Lowering, conv_attributes
from lowvit.quant.layers import QConv2d, Weighted
from lowvit.quant.quantizer import Quantizer, WeightQuantizer


class Operand(NamedTuple):
    """A tensor that stands for ``name * factor + offset``."""

    name: str
    factor: Any = np.float32(1)  # a scalar, or (heads, 1, 1)
    offset: np.ndarray | None = None


class StaticLowering(Lowering):
    # Given one zero point for two weights, OpenVINO can leave their layers in float, and ONNX Runtime can fail.
    SHARES_CONSTANTS = False

    def clipped(self, x: str, low: np.ndarray, high: np.ndarray, quantizer: Quantizer) -> str:
        """``x`` within its range, if ``round_activation`` does not see to that."""
        return x

    def round_activation(self, x: str, step: np.ndarray, quantizer: Quantizer) -> str:
        """``x`` on the nearest multiple of the scalar ``step``."""
        raise NotImplementedError

    def weight(self, codes: np.ndarray, steps: np.ndarray, axis: int, quantizer: WeightQuantizer) -> str:
        """``codes`` times the ``steps`` along their ``axis``."""
        raise NotImplementedError

    def _operand(self, use: Use, operand: str, x: str) -> Operand:
        if not (quantizer := use.layer.quantizer(operand)):
            return Operand(x)
        step, offset, lo, hi = grid_arrays(quantizer)
        if offset is not None:
            x = self.g("Add", x, -offset)
        x = self.clipped(x, lo * step, hi * step, quantizer)
        # Compilers take one step for a tensor, so the steps of heads go around the quantizer.
        x, unit = (self.g("Div", x, step), np.ones((), np.float32)) if step.ndim else (x, step)
        rounded = self.round_activation(x, unit, quantizer)
        use.codes[operand] = Coded(rounded, 0, step, offset, int(hi.max()), unit=float(unit))
        return Operand(rounded, step / unit, offset)

    def _count(self, use: Use, *operands: str) -> None:
        if all(map(use.layer.quantizer, operands)):
            self.g.integer_products += 1
        else:
            self.g.float_products += 1

    def _times(self, x: str, factor: np.ndarray) -> str:
        return x if factor.ndim == 0 and factor == 1 else self.g("Mul", x, factor)

    def weighted(self, use: Use, layer: Weighted, sides: list[int]) -> str:
        g, source, is_conv = self.g, use.inputs[0], isinstance(layer, QConv2d)
        if layer.input_mixer:
            source = use.transformed["input"] = g.mix(source, layer.input_mixer)
        x = self._operand(use, "input", source)
        self._count(use, "input", "weight")

        def laid_out(weight: Tensor) -> np.ndarray:
            return array(weight if is_conv else weight.T)

        if quantizer := layer.weight_quantizer:
            steps = array(quantizer.grid(layer.weight).step).flatten()
            weight = self.weight(laid_out(quantizer.codes(layer.weight)), steps, 0 if is_conv else 1, quantizer)
        else:
            weight = g.constant(laid_out(layer.weight))
        bias = None if layer.bias is None else array(layer.bias)
        if x.offset is not None:
            sums = array(layer.quantized("weight", layer.weight).double().flatten(1).sum(1))
            bias = (x.offset * sums + (0 if bias is None else bias)).astype(np.float32)
        biases = [] if bias is None else [bias]
        if isinstance(layer, QConv2d):
            return g("Conv", x.name, weight, *biases, **conv_attributes(layer))
        product = g("MatMul", x.name, weight)
        return g("Add", product, *biases) if biases else product

    def logits(self, use: Use, rank: int, scale: float, features: int | None = None) -> str:
        # Transposed first, so that its quantizer is next to the product.
        swapped = self.g("Transpose", use.inputs[1], perm=[*range(rank - 2), rank - 1, rank - 2])
        q, k = self._operand(use, "q", use.inputs[0]), self._operand(use, "k", swapped)
        if "k" in use.codes:
            use.codes["k"] = replace(use.codes["k"], is_transposed=True)
        self._count(use, "q", "k")
        return self._times(self.g("MatMul", q.name, k.name), q.factor * k.factor * np.float32(scale))

    def mix(self, use: Use, rank: int, weights: str, values: str) -> str:
        p, v = self._operand(use, "softmax", weights), self._operand(use, "v", values)
        self._count(use, "softmax", "v")
        return self._times(self.g("MatMul", p.name, v.name), p.factor * v.factor)

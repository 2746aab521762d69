"""Symmetric int8 QuantizeLinear and DequantizeLinear pairs, as OpenVINO and TensorRT read them."""

import numpy as np

from lowvit.export.onnx.builder import Use
from lowvit.export.onnx.static import StaticLowering
from lowvit.quant.layers import Weighted
from lowvit.quant.quantizer import MAX_BITS, Quantizer, WeightQuantizer

# No scale is moved past these, and a fence before them would keep an activation function out of its layer's kernel.
_ARITHMETIC = {"Add", "Div", "Mul", "Pow", "Sigmoid", "LayerNormalization"}


class QdqLowering(StaticLowering):
    def clipped(self, x: str, low: np.ndarray, high: np.ndarray, quantizer: Quantizer) -> str:
        if quantizer.spec.bits == MAX_BITS:
            return x
        # One Clip after the division by each head's step would do, but OpenVINO 2026 then gives all the first's step.
        return self.g("Min", self.g("Max", x, low), high) if low.ndim else self.g("Clip", x, low, high)

    def round_activation(self, x: str, step: np.ndarray, quantizer: Quantizer) -> str:
        return self.g("DequantizeLinear", self.g("QuantizeLinear", x, step, np.int8(0)), step, np.int8(0))

    def _fenced(self, x: str) -> str:
        """The same values, behind a node past which OpenVINO moves no scale or quantizer.

        Release 2026 applies a scale twice if it moves it into one of two branches, or into a concatenation.
        """
        return self.g("Max", x, np.finfo(np.float32).min)

    def weighted(self, use: Use, layer: Weighted, sides: list[int]) -> str:
        graph = self.skeleton.proto.graph
        if any(node.op_type == "Concat" and use.inputs[0] in node.output for node in graph.node):
            use.inputs[0] = self._fenced(use.inputs[0])
        output = super().weighted(use, layer, sides)
        readers = [node.op_type for node in graph.node if use.output in node.input and node.op_type != "Shape"]
        branches = len(readers) + (use.output in (end.name for end in graph.output))
        return self._fenced(output) if branches > 1 and set(readers) - _ARITHMETIC else output

    def logits(self, use: Use, rank: int, scale: float, features: int | None = None) -> str:
        logits = super().logits(use, rank, scale, features)
        return self._fenced(logits) if use.layer.plan.peak else logits  # ReduceMax is a second branch

    def weight(self, codes: np.ndarray, steps: np.ndarray, axis: int, quantizer: WeightQuantizer) -> str:
        return self.g("DequantizeLinear", codes.astype(np.int8), steps, np.zeros(len(steps), np.int8), axis=axis)

"""Symmetric int8 QuantizeLinear and DequantizeLinear pairs, as OpenVINO, TensorRT and QNN read them."""

import numpy as np

from lowvit.export.onnx.builder import Use
from lowvit.export.onnx.static import StaticLowering
from lowvit.quant.quantizer import MAX_BITS, Quantizer, WeightQuantizer


class QdqLowering(StaticLowering):
    def clipped(self, x: str, low: np.ndarray, high: np.ndarray, quantizer: Quantizer) -> str:
        if quantizer.spec.bits == MAX_BITS:
            return x
        # One Clip after the division by each head's step would do, but OpenVINO 2026 then gives all the first's step.
        return self.g("Min", self.g("Max", x, low), high) if low.ndim else self.g("Clip", x, low, high)

    def round_activation(self, x: str, step: np.ndarray, quantizer: Quantizer) -> str:
        return self.g("DequantizeLinear", self.g("QuantizeLinear", x, step, np.int8(0)), step, np.int8(0))

    def logits(self, use: Use, rank: int, scale: float, features: int | None = None) -> str:
        logits = super().logits(use, rank, scale, features)
        # This changes no value. It keeps OpenVINO 2026 from moving the scale past ReduceMax, and applying it twice.
        return self.g("Max", logits, np.finfo(np.float32).min) if use.layer.plan.peak else logits

    def weight(self, codes: np.ndarray, steps: np.ndarray, axis: int, quantizer: WeightQuantizer) -> str:
        return self.g("DequantizeLinear", codes.astype(np.int8), steps, np.zeros(len(steps), np.int8), axis=axis)

"""Attention's two products as integer operators."""

from typing import Any

import numpy as np

from lowvit.export.onnx.builder import Builder, Coded, Use


class AttentionLowering:
    def __init__(self, g: Builder, use: Use, quantized: bool, rank: int) -> None:
        """``use`` holds the operands that are already encoded, and receives the others."""
        self.g, self.layer, self.codes = g, use.layer, use.codes
        self.quantized, self.rank = quantized, rank
        self.swap = [*range(rank - 2), rank - 1, rank - 2]

    def _encode(self, operand: str, x: str, beside: Any = None) -> Coded | str:
        if not (self.quantized and (quantizer := self.layer.quantizer(operand))):
            return x
        if operand not in self.codes:
            left = beside if isinstance(beside, Coded) else None
            self.codes[operand] = self.g.quantize(x, quantizer, left, operand == "softmax" and self.layer.plan.peak)
        return self.codes[operand]

    def _in_float(self, left: Coded | str, right: Coded | str, transpose: bool) -> str:
        g = self.g
        left, right = (g.dequantize(x) if isinstance(x, Coded) else x for x in (left, right))
        g.float_products += 1
        return g("MatMul", left, g("Transpose", right, perm=self.swap) if transpose else right)

    def _sums_along(self, x: Coded, name: str, axis: int) -> str:
        return self.g("ReduceSum", self.g("Sub", self.g.to_float(name), np.float32(x.zero)), [axis])

    def logits(self, queries: str, keys: str, scale: float, features: int | None = None) -> str:
        """k's offset adds the same to every key, which a softmax ignores. Given ``features``, it is added anyway."""
        g, q = self.g, self._encode("q", queries)
        k = self._encode("k", keys, q)
        if not (isinstance(q, Coded) and isinstance(k, Coded)):
            return g("Mul", self._in_float(q, k, transpose=True), np.float32(scale))
        keys, factor = g("Transpose", k.name, perm=self.swap), np.float32(scale)
        g.integer_products += 1
        unit = g.for_each_column(q.step * k.step * factor, keys, self.rank)
        logits = g.scaled(g("MatMulInteger", q.name, keys, q.zero, k.zero), unit)
        if q.offset is not None:
            logits = g("Add", logits, g("Mul", self._sums_along(k, keys, -2), q.offset * k.step * factor))
        if features and k.offset is not None:
            sums = g("Mul", self._sums_along(q, q.name, -1), q.step)
            sums = sums if q.offset is None else g("Add", sums, q.offset * np.float32(features))
            logits = g("Add", logits, g("Mul", sums, k.offset * factor))
        return logits

    def mix(self, weights: str, values: str) -> str:
        g, p = self.g, self._encode("softmax", weights)
        v = self._encode("v", values, p)
        if not (isinstance(p, Coded) and isinstance(v, Coded)):
            return self._in_float(p, v, transpose=False)
        g.integer_products += 1
        unit = g.for_each_column(p.step * v.step, v.name, self.rank)
        output = g.scaled(g("MatMulInteger", p.name, v.name, p.zero, v.zero), unit)
        if v.offset is None:
            return output
        return g("Add", output, g("Mul", self._sums_along(p, p.name, -1), p.step * v.offset))

"""The definition of each operator, with gradients left to autograd. Every back end is tested against it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit import torch_private
from lowvit.ops import functional as fn
from lowvit.ops.operands import Attention, Layer, Linear

LEAST_PEAK = 1e-20  # of a row of attention weights, so that one of zeros can be divided by it


class Reference:
    """A back end overrides whole operators, or the steps that follow them here."""

    def fake_quantize(self, x: Tensor, grid: fn.Grid, stops_clipped: bool) -> Tensor:
        return fn.fake_quantize_reference(x, grid, stops_clipped).to(x.dtype)

    def qlinear(self, layer: Linear, x: Tensor) -> Tensor:
        x = layer.mixed(x)
        if (rows := layer.rows(x)) is not None:
            return layer.from_rows(self.linear(layer, rows))
        weight = self.weight(layer).reshape(layer.weight.shape)
        return layer.convolve(self.operand(layer, "input", x), weight)

    def qattention(
        self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        """q, k and v are (..., heads, tokens, features), and ``mask`` is added to the logits."""
        q, k, (v, mean) = self.operand(layer, "q", q), self.operand(layer, "k", k), self._values(layer, v)
        output = self.attend(layer, q, k, v, mask, scale, dropout)
        if mean is None:
            return output
        return output + (mean if mask is None else mean * (mask.amax(-1, keepdim=True) > -torch.inf))

    def qattention_product(self, layer: Attention, left: Tensor, right: Tensor, is_second: bool) -> Tensor:
        """Half of an attention whose own code runs in between: of q and k, or of the weights and v."""
        if not is_second:
            return self.operand(layer, "q", left) @ self.operand(layer, "k", right).mT
        v, mean = self._values(layer, right)
        if layer.plan.peak:
            peak = left.detach().amax(-1, keepdim=True).clamp_min(LEAST_PEAK)
            output = self.average(layer, self.operand(layer, "softmax", left / peak, stops_clipped=False), v) * peak
        else:
            output = self.average(layer, self.operand(layer, "softmax", left), v)
        return (output if mean is None else output + left.sum(-1, keepdim=True) * mean).to(v.dtype)

    def operand(self, layer: Layer, operand: str, x: Tensor, **options: Any) -> Tensor:
        quantizer = layer.quantizer(operand)
        return x if quantizer is None else quantizer(x, **options)

    def weight(self, layer: Linear) -> Tensor:
        return self.operand(layer, "weight", layer.weight.flatten(1))

    def linear(self, layer: Linear, rows: Tensor) -> Tensor:
        weight = self.weight(layer)
        return F.linear(self.operand(layer, "input", rows), weight, layer.bias)

    def attend(
        self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        """On q, k and v that are quantized already."""
        keys = k.expand(*q.shape[:-2], -1, -1).flatten(0, -3)
        logits = self.logits(layer, (q * scale).flatten(0, -3), keys).unflatten(0, q.shape[:-2])
        if mask is not None:
            logits = logits + mask
        if not layer.plan.peak:
            weights = logits.softmax(-1) if mask is None else torch_private.masked_softmax(logits)
            return self.average(layer, F.dropout(self.operand(layer, "softmax", weights), dropout, bool(dropout)), v)
        # Before it is normalised, each row peaks at 1 however flat it is. The division follows the product.
        # The two clamps give zeros, as SDPA does, for a query whose keys are all hidden.
        peak = logits.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(logits.dtype).min)
        weights = (logits.float() - peak).exp_()
        # The peak sits at the top of the range, so stopping its gradient would silence the entry that matters most.
        quantized = self.operand(layer, "softmax", weights, stops_clipped=False)
        output = self.average(layer, F.dropout(quantized, dropout, bool(dropout)), v)
        return (output / weights.sum(-1, keepdim=True).clamp_min(0.5)).to(v.dtype)

    def logits(self, layer: Attention, q: Tensor, k: Tensor) -> Tensor:
        return q @ k.mT

    def average(self, layer: Attention, weights: Tensor, v: Tensor) -> Tensor:
        return weights.to(v.dtype) @ v

    def _values(self, layer: Attention, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """Quantized, and the mean that was taken off them. The many weights that round to 0 then fetch that mean."""
        mean = v.mean(-2, keepdim=True) if layer.plan.centred else None
        return self.operand(layer, "v", v if mean is None else v - mean), mean

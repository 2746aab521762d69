"""The operators on float32 tensors on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lowvit import torch_private
from lowvit.ops import functional as fn
from lowvit.ops.cpu import linear, products
from lowvit.ops.cpu.weight import kept_codes, restore_floats
from lowvit.ops.operands import Attention, Layer, Linear
from lowvit.ops.portable import Portable


def _multiplies_integers(layer: Layer) -> bool:
    """Whether this CPU is faster on the codes of a linear layer than on floats."""
    pair = layer.quantizer("input"), layer.quantizer("weight")
    ranges = [fn.bounds(q.spec.bits, q.spec.signed) for q in pair if q is not None and q.uniform]
    return len(ranges) == 2 and products.suits(*ranges)


def rounds_gradients(layer: Layer) -> bool:
    """Whether compiled training does so here: to int8 in a linear layer, and to bf16 in an attention."""
    is_attention = layer.plan.role == "attention"
    return layer.rounds_gradients and (torch_private.HAS_BF16 if is_attention else _multiplies_integers(layer))


def _is_evaluating(layer: Layer) -> bool:
    return not (layer.training or torch.is_grad_enabled() or torch.compiler.is_compiling())


def _is_rounding(layer: Layer) -> bool:
    return torch.compiler.is_compiling() and torch.is_grad_enabled() and rounds_gradients(layer)


class Logits(torch.autograd.Function):
    """``q @ k.mT`` for (batch, tokens, features). Autograd would transpose the gradient of k, which is slow to read."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, rounds: bool) -> Tensor:
        ctx.save_for_backward(q, k)
        ctx.rounds = rounds
        return q @ k.mT  # never rounded, since the softmax magnifies their errors

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        q, k = ctx.saved_tensors
        grad = grad.bfloat16() if ctx.rounds else grad
        return (grad @ k.to(grad.dtype)).to(q.dtype), (grad.mT @ q.to(grad.dtype)).to(k.dtype), None


class Cpu(Portable):
    def weight(self, layer: Linear) -> Tensor:
        kept = kept_codes(layer) if _is_evaluating(layer) else None
        return kept.values() if kept else super().weight(layer)

    def linear(self, layer: Linear, rows: Tensor) -> Tensor:
        if not _multiplies_integers(layer):
            return super().linear(layer, rows)
        x = rows.reshape(-1, rows.shape[-1])
        xg = layer.quantizer("input").grid(x)
        if _is_evaluating(layer) and (kept := kept_codes(layer)):
            y = linear.evaluate(x, xg, kept, layer.bias)
        else:
            restore_floats(layer)
            weight, rounds = layer.weight.flatten(1), _is_rounding(layer)
            wg = layer.quantizer("weight").grid(weight)
            y = linear.IntegerLinear.apply(x, xg.step, xg.offset, xg[2:], weight, wg.step, wg[2:], layer.bias, rounds)
        return y.reshape(*rows.shape[:-1], y.shape[1])

    def qattention(
        self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        """Evaluation takes a few images at a time, so that their logits stay in the cache."""
        is_batch = q.ndim == k.ndim == v.ndim > 3 and len(q) == len(k) == len(v)
        quantizers = filter(None, map(layer.quantizer, layer.plan.specs))
        if not (_is_evaluating(layer) and is_batch) or any(map(torch_private.is_hooked, quantizers)):
            return super().qattention(layer, q, k, v, mask, scale, dropout)
        output = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], v.shape[-1]).transpose(-2, -3)
        for rows in fn.pieces(q.new_empty(()).expand(*q.shape[:-1], k.shape[-2])):
            own = mask[rows] if mask is not None and mask.ndim == q.ndim and len(mask) > 1 else mask
            output[rows] = super().qattention(layer, q[rows], k[rows], v[rows], own, scale, dropout)
        return output

    def logits(self, layer: Attention, q: Tensor, k: Tensor) -> Tensor:
        """Compiled, the backward pass makes them again, which is as fast as to read them from memory."""
        if torch.compiler.is_compiling():
            return checkpoint(Logits.apply, q, k, _is_rounding(layer), use_reentrant=False)
        return Logits.apply(q, k, False)

    def average(self, layer: Attention, weights: Tensor, v: Tensor) -> Tensor:
        if _is_rounding(layer):
            return (weights.bfloat16() @ v.bfloat16()).float()
        return super().average(layer, weights, v)

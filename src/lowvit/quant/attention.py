"""Quantized attention, and the routing that reaches it from unmodified model code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lowvit.errors import LowvitError
from lowvit.quant import torch_private
from lowvit.quant.extending import extend
from lowvit.quant.functional import pieces
from lowvit.quant.layers import Quantized, is_plain
from lowvit.quant.quantizer import Quantizer

CHILD = "sdpa"  # the name under which an attention module holds its QAttention
MATMULS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.bmm)
LEAST_PEAK = 1e-20  # of a row of attention weights, so that one of zeros can be divided by it


class QAttention(Quantized):
    """``scaled_dot_product_attention`` with both products on quantized operands."""

    OPERANDS = ("q", "k", "v", "softmax")
    softmax_quantizer: Quantizer

    @property
    def gains_by_rounding(self) -> bool:
        return torch_private.HAS_BF16

    def forward(
        self,
        query: Tensor,  # (..., heads, tokens, features)
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa and key.shape[-3] != query.shape[-3]:
            raise LowvitError("Grouped-query attention cannot be quantized. Exclude that attention module.")
        if is_causal:
            attn_mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
        return self.attend(query, key, value, attn_mask, scale or query.shape[-1] ** -0.5, dropout_p)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
        if not self._works_in_pieces(q, k, v):
            return self._attend(q, k, v, mask, scale, dropout)
        output = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], v.shape[-1]).transpose(-2, -3)
        for rows in pieces(q.new_empty(()).expand(*q.shape[:-1], k.shape[-2])):
            own = mask[rows] if mask is not None and mask.ndim == q.ndim and len(mask) > 1 else mask
            output[rows] = self._attend(q[rows], k[rows], v[rows], own, scale, dropout)
        return output

    def _works_in_pieces(self, q: Tensor, k: Tensor, v: Tensor) -> bool:
        """Evaluation on the CPU takes a few images at a time, so that their logits stay in the cache."""
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling() or not is_plain(q):
            return False
        is_batch = q.ndim == k.ndim == v.ndim > 3 and len(q) == len(k) == len(v)
        return is_batch and not any(map(torch_private.is_hooked, self.children()))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float) -> Tensor:
        q, k, (v, mean) = self.quantized("q", q), self.quantized("k", k), self._values(v)
        keys = k.expand(*q.shape[:-2], -1, -1).flatten(0, -3)
        logits = self._logits((q * scale).flatten(0, -3), keys).unflatten(0, q.shape[:-2])
        if mask is not None:
            logits = logits + mask
        output = self._average(logits, v, mask is not None, dropout)
        if mean is None:
            return output
        return output + (mean if mask is None else mean * (mask.amax(-1, keepdim=True) > -torch.inf))

    def _rounds(self, x: Tensor) -> bool:
        is_compiled_training = torch.compiler.is_compiling() and torch.is_grad_enabled()
        return self.rounds_gradients and self.gains_by_rounding and is_compiled_training and is_plain(x)

    def _logits(self, q: Tensor, k: Tensor) -> Tensor:
        """Compiled for the CPU, the backward pass makes them again, which is as fast as to read them from memory."""
        if torch.compiler.is_compiling() and is_plain(q):
            return checkpoint(_Logits.apply, q, k, self._rounds(q), use_reentrant=False)
        return _Logits.apply(q, k, False)

    def _weighted(self, weights: Tensor, v: Tensor) -> Tensor:
        return (weights.bfloat16() @ v.bfloat16()).float() if self._rounds(v) else weights.to(v.dtype) @ v

    def _values(self, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """Quantized, and the mean that was taken off them. The many weights that round to 0 then fetch that mean."""
        mean = v.mean(-2, keepdim=True) if self.plan.centred else None
        return self.quantized("v", v if mean is None else v - mean), mean

    def _average(self, logits: Tensor, v: Tensor, is_masked: bool, dropout: float) -> Tensor:
        if not self.plan.peak:
            weights = torch_private.masked_softmax(logits) if is_masked else logits.softmax(-1)
            return self._weighted(F.dropout(self.quantized("softmax", weights), dropout, bool(dropout)), v)
        # Before it is normalised, each row peaks at 1 however flat it is. The division follows the product.
        # The two clamps give zeros, as SDPA does, for a query whose keys are all hidden.
        weights = (
            logits.float() - logits.detach().amax(-1, keepdim=True).clamp_min(torch.finfo(logits.dtype).min)
        ).exp_()
        # The peak sits at the top of the range, so stopping its gradient would silence the entry that matters most.
        quantized = self.softmax_quantizer(weights, stops_clipped=False)
        output = self._weighted(F.dropout(quantized, dropout, bool(dropout)), v)
        return (output / weights.sum(-1, keepdim=True).clamp_min(0.5)).to(v.dtype)


class QWrittenAttention(QAttention):
    """The two products of an attention that is written out. Its own code runs between them."""

    def forward(self, left: Tensor, right: Tensor, is_second: bool) -> Tensor:  # type: ignore[override]
        return self.mix(left, right) if is_second else self.logits(left, right)

    def logits(self, q: Tensor, k: Tensor) -> Tensor:
        return self.quantized("q", q) @ self.quantized("k", k).mT

    def mix(self, weights: Tensor, v: Tensor) -> Tensor:
        v, mean = self._values(v)
        if self.plan.peak:
            peak = weights.detach().amax(-1, keepdim=True).clamp_min(LEAST_PEAK)
            output = self._weighted(self.softmax_quantizer(weights / peak, stops_clipped=False), v) * peak
        else:
            output = self._weighted(self.quantized("softmax", weights), v)
        return (output if mean is None else output + weights.sum(-1, keepdim=True) * mean).to(v.dtype)


class _Logits(torch.autograd.Function):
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


def is_batched_matmul(func: Callable, args: tuple) -> bool:
    return func in MATMULS and len(args) == 2 and args[0].ndim > 2 and args[1].ndim > 2


class _RouteSdpa(TorchFunctionMode):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


class _RouteMatmuls(TorchFunctionMode):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention, self.is_second = attention, True

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_batched_matmul(func, args):
            return func(*args, **(kwargs or {}))
        self.is_second = not self.is_second
        return self.attention(args[0], args[1] if self.is_second else args[1].mT, self.is_second)


def _routing_sdpa(owner: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with _RouteSdpa(getattr(owner, CHILD)):
        return forward(owner, *args, **kwargs)


def _routing_matmuls(owner: nn.Module, forward: Callable, *args: Any, **kwargs: Any) -> Any:
    with _RouteMatmuls(getattr(owner, CHILD)):
        return forward(owner, *args, **kwargs)


def use_sdpa(model: nn.Module) -> None:
    """Turn on the timm switches that make a module call SDPA, and call its ``qkv`` rather than read its weight."""
    for module in model.modules():
        for switch in "fused_attn", "qkv_bias_separate":
            if hasattr(module, switch):
                setattr(module, switch, True)


def route(owner: nn.Module, written_out: bool) -> QAttention:
    """Send the attention products that ``owner`` runs to a new child."""
    use_sdpa(owner)
    attention = QWrittenAttention() if written_out else QAttention()
    owner.add_module(CHILD, attention.train(owner.training))
    extend(owner, _routing_matmuls if written_out else _routing_sdpa)
    return attention

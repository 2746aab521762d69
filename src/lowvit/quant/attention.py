"""Quantized attention, and the routing that reaches it from unmodified model code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lowvit.errors import LowvitError
from lowvit.quant.layers import Quantized
from lowvit.quant.quantizer import Quantizer

CHILD = "sdpa"  # the name under which an attention module holds its QAttention


class QAttention(Quantized):
    """``scaled_dot_product_attention`` with both products on quantized operands."""

    OPERANDS = ("q", "k", "v", "softmax")
    softmax_quantizer: Quantizer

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
        q, k, v = self.quantized("q", q), self.quantized("k", k), self.quantized("v", v)
        keys = k.expand(*q.shape[:-2], -1, -1).flatten(0, -3)
        logits = _Logits.apply((q * scale).flatten(0, -3), keys).unflatten(0, q.shape[:-2])
        if mask is not None:
            logits = logits + mask
        if not self.plan.peak:
            return F.dropout(self.quantized("softmax", logits.softmax(-1)), dropout, bool(dropout)).to(v.dtype) @ v
        # Before it is normalised, each row peaks at 1 however flat it is. The division follows the product.
        weights = (logits.float() - logits.detach().amax(-1, keepdim=True)).exp_()
        # The peak sits at the top of the range, so masking would silence the entry that matters most.
        quantized = self.softmax_quantizer(weights, stops_clipped=False)
        output = F.dropout(quantized, dropout, bool(dropout)).to(v.dtype) @ v
        return (output / weights.sum(-1, keepdim=True)).to(v.dtype)


class _Logits(torch.autograd.Function):
    """``q @ k.mT`` for (batch, tokens, features). Autograd would transpose the gradient of k, which is slow to read."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor) -> Tensor:
        ctx.save_for_backward(q, k)
        return q @ k.mT

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        q, k = ctx.saved_tensors
        return grad @ k.to(grad.dtype), grad.mT @ q.to(grad.dtype)


class _Route(TorchFunctionMode):
    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.attention = attention

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.attention if func is F.scaled_dot_product_attention else func)(*args, **(kwargs or {}))


@functools.cache
def _routed(stock: type[nn.Module]) -> type[nn.Module]:
    @functools.wraps(stock.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _Route(getattr(self, CHILD)):
            return stock.forward(self, *args, **kwargs)

    return type(stock.__name__, (stock,), {"forward": forward, "__module__": stock.__module__})


def use_sdpa(module: nn.Module) -> None:
    """Turn on the timm switches that make a module call SDPA, and call its ``qkv`` rather than read its weight."""
    for switch in "fused_attn", "qkv_bias_separate":
        if hasattr(module, switch):
            setattr(module, switch, True)


def route(owner: nn.Module) -> QAttention:
    """Send the SDPA calls that ``owner`` makes to a new child."""
    use_sdpa(owner)
    attention = QAttention()
    owner.add_module(CHILD, attention.train(owner.training))
    owner.__class__ = _routed(type(owner))  # type: ignore[arg-type]
    return attention

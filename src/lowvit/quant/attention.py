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

CHILD = "sdpa"  # the name under which an attention module holds its QAttention


class QAttention(Quantized):
    """``scaled_dot_product_attention`` with both products on quantized operands."""

    OPERANDS = ("q", "k", "v", "softmax")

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
        logits = (self.quantized("q", q) * scale) @ self.quantized("k", k).transpose(-2, -1)
        if mask is not None:
            logits = logits + mask
        weights = logits.softmax(-1)
        if self.plan.peak:
            peak = weights.detach().amax(-1, keepdim=True)
            weights = self.quantized("softmax", weights / peak) * peak
        else:
            weights = self.quantized("softmax", weights)
        if dropout:
            weights = F.dropout(weights, dropout)
        return weights.to(v.dtype) @ self.quantized("v", v)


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
    owner.__class__ = _routed(type(owner))
    return attention

"""Quantized attention, and the routing that reaches it from unmodified model code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lowvit import ops
from lowvit.errors import LowvitError
from lowvit.quant.extending import extend
from lowvit.quant.layers import Quantized
from lowvit.quant.quantizer import Quantizer

CHILD = "sdpa"  # the name under which an attention module holds its QAttention
MATMULS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.bmm)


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
        return ops.qattention(self, query, key, value, attn_mask, scale or query.shape[-1] ** -0.5, dropout_p)


class QWrittenAttention(QAttention):
    """The two products of an attention that is written out. Its own code runs between them."""

    def forward(self, left: Tensor, right: Tensor, is_second: bool) -> Tensor:  # type: ignore[override]
        return ops.qattention_product(self, left, right, is_second)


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

"""Attention with a quantized softmax, whose logits never reach memory. torch.compile sees it as one operator."""

from typing import Any

import torch
from torch import Tensor

# Rows that a program owns, rows of the other side that it takes at a time, and its warps.
FORWARD_TILES, BACKWARD_TILES = (64, 64, 4), (64, 32, 4)


def _like_tokens(x: Tensor) -> Tensor:
    """Each token's heads lie together, as the layers before and after an attention have them."""
    batch, heads, tokens, features = x.shape
    return x.new_empty(batch, tokens, heads, features).transpose(1, 2)


def _launch(name: str, tiles: tuple[int, int, int], rows: int, q: Tensor, k: Tensor, *arguments: Any) -> None:
    """Each tensor of four axes goes with its strides."""
    from lowvit.ops.cuda import kernels  # imports Triton, which only some builds of torch come with

    (batch, heads, queries, features), (owned, taken, warps) = q.shape, tiles
    given = [(x, *x.stride()) if isinstance(x, Tensor) and x.ndim == 4 else x for x in (q, k, *arguments)]
    sizes = heads, queries, k.shape[2], features, max(1 << (features - 1).bit_length(), 16), owned, taken
    with torch.cuda.device_of(q):
        getattr(kernels, name)[(batch * heads * -(-rows // owned),)](*given, *sizes, num_warps=warps, num_stages=2)


def _forward_results(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _like_tokens(q), *(q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))  # type: ignore[return-value]


def _backward_results(q: Tensor, k: Tensor, v: Tensor, mask_has_grad: bool) -> list[Tensor]:
    tiles = -(-max(q.shape[2], k.shape[2]) // BACKWARD_TILES[0])
    of_mask = [q.new_empty(*q.shape[:3], k.shape[2])] if mask_has_grad else []
    return [*map(_like_tokens, (q, k, v)), q.new_empty((*q.shape[:2], tiles), dtype=torch.float32), *of_mask]


@torch.library.custom_op("lowvit::attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, step: Tensor, top: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and for each query its largest logit and the inverse of its weights' sum."""
    results = _forward_results(q)
    _launch("forward", FORWARD_TILES, q.shape[2], q, k, v, mask, step.contiguous(), *results, top, scale)
    return results


@torch.library.custom_op("lowvit::attention_backward", mutates_args=())
def _attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_has_grad: bool,
    mask: Tensor | None,
    step: Tensor,
    grad: Tensor,
    by_query: list[Tensor],
    top: float,
    scale: float,
) -> list[Tensor]:
    """The gradients of q, k and v, parts of the steps', and the mask's if it has one."""
    results, rows = _backward_results(q, k, v, mask_has_grad), max(q.shape[2], k.shape[2])
    given = v, mask, step.contiguous(), grad, *(each.contiguous() for each in by_query)
    _launch("backward", BACKWARD_TILES, rows, q, k, *given, *[*results, None][:5], top, scale)
    return results


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.numbers = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    (q, k, v, mask, step, output, peak, share), mask_has_grad = ctx.saved_tensors, ctx.needs_input_grad[3]
    by_query = [peak, share, (grad.float() * output.float()).sum(-1)]
    found = _attention_backward(q, k, v, mask_has_grad, mask, step, grad, by_query, *ctx.numbers)
    return *found[:3], found[4] if mask_has_grad else None, found[3].sum((0, 2)), None, None


_attention.register_fake(_forward_results)
_attention_backward.register_fake(lambda *given: _backward_results(*given[:4]))
_attention.register_autograd(_gradients, setup_context=_keep)


def fused_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, step: Tensor, top: float, scale: float
) -> Tensor:
    """``Reference.attend`` for a softmax that peaks at 1, has a ``step`` for each head, and codes up to ``top``."""
    whole = None if mask is None else mask.to(v.dtype).expand(*q.shape[:3], k.shape[2])
    return _attention(q.to(v.dtype), k.to(v.dtype), v, whole, step.expand(q.shape[1]), top, scale)[0]

"""The step for an attention, whether the model calls SDPA or writes it out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvit.export.c.matrices import Matrix, refused
from lowvit.export.c.operators.attention import Attention, FloatAttention
from lowvit.export.c.tracing.recorder import Recorder
from lowvit.models.structure.flow import RESHAPES
from lowvit.quant.attention import QAttention

_MOST_KEYS = 1 << 14  # over which the kernels can sum the softmax's codes
_HIDDEN = -1e4  # no lower mask changes a softmax


class Logits(NamedTuple):
    """``q @ k.mT * scale + bias``, on its way to the second product."""

    q: Tensor  # these two are addresses
    k: Tensor
    scale: Tensor  # these two have the logits' shape
    bias: Tensor
    is_softmax: bool = False

    @classmethod
    def of(cls, q: Tensor, k: Tensor) -> "Logits":
        shape = (*q.shape[:-1], k.shape[-2])
        return cls(q, k, torch.ones(()).expand(shape), torch.zeros(()).expand(shape))

    def then(self, op: str, shape: torch.Size, *args: Any) -> "Logits | None":
        """After an operator whose other arguments are constants, and whose result has that shape."""
        if shape.numel() != self.bias.numel():
            return None
        if op in RESHAPES or op == "expand":
            return self._replace(scale=self.scale.reshape(shape), bias=self.bias.reshape(shape))
        if self.is_softmax:
            return None
        if op in ("mul", "div"):
            factor = args[0] if op == "mul" else 1 / args[0]
            return self._replace(scale=(self.scale * factor).view(shape), bias=(self.bias * factor).view(shape))
        if op == "add" or (op == "masked_fill" and args[1] <= _HIDDEN):
            bias = self.bias + args[0] if op == "add" else self.bias.masked_fill(*args)
            return self._replace(scale=self.scale.reshape(shape), bias=bias)
        if op == "_softmax" and args[0] in (-1, len(shape) - 1) and shape[-1] == self.k.shape[-2]:
            return self._replace(is_softmax=True)
        return None


def _split_mask(name: str, mask: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """``mask`` (windows, heads, queries, keys) as a bias for each head plus a mask for each window."""
    if not mask.any():
        return None, None
    mask = mask.clamp_min(_HIDDEN)
    biases = mask.amax(0)
    masks = (mask - biases)[:, 0].round()
    if not (biases + masks[:, None]).clamp_min(_HIDDEN).allclose(mask, rtol=1e-3, atol=1e-4):
        raise refused(f"the attention mask of {name}, which is not a bias for each head plus a mask for each window")
    return biases, masks if masks.any() else None


def attention(recorder: Recorder, layer: QAttention, logits: Logits, v: Tensor) -> Tensor:
    """q, k and v are (..., heads, tokens, features)."""
    name, (q, k, scale, bias, _) = recorder.name, logits
    if q.ndim < 3 or not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        raise refused(f"{name}, whose q, k and v differ in their heads")
    *_, heads, queries, _ = q.shape
    if (keys := k.shape[-2]) > _MOST_KEYS:
        raise refused(f"{name}, which has over {_MOST_KEYS} keys", "Use a smaller image.")
    scale, bias = (part.reshape(-1, heads, queries, keys) for part in (scale, bias))
    if (scale != scale[:1, :, :1, :1]).any():
        raise refused(f"{name}, whose logits have more than one scale for each head")
    a, b, c = (recorder.rows(x.transpose(-3, -2).flatten(-2).flatten(0, -2), in_order=True) for x in (q, k, v))
    kind, target = Attention if layer.plan.specs else FloatAttention, Matrix(len(a.table), c.width)
    step = kind(name, target, layer, a, b, c, len(bias), scale[0, :, 0, 0].clone(), *_split_mask(name, bias))
    return recorder.add(step).view(*q.shape[:-3], queries, heads, -1).transpose(-3, -2)

"""The operators on a CUDA GPU. Inductor fuses the quantizers of linear layers well enough, but not an attention."""

import torch
from torch import Tensor

from lowvit import torch_private
from lowvit.ops.cuda.attention import fused_attention
from lowvit.ops.operands import Attention
from lowvit.ops.portable import Portable

_MOST_FEATURES = 128  # in a head. More would not fit in a kernel's registers.


def _suits_kernel(layer: Attention, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Only in a compiled block, where Triton is known to work, and which is checked against eager mode."""
    quantizer = layer.quantizer("softmax")
    if not (torch.compiler.is_compiling() and layer.plan.peak and quantizer and quantizer.uniform) or dropout:
        return False
    is_alike = q.ndim == 4 and k.shape == v.shape and q.shape[:2] == k.shape[:2] and q.shape[3] <= _MOST_FEATURES
    return is_alike and v.dtype.itemsize == 2 and not torch_private.is_hooked(quantizer)


class Cuda(Portable):
    def attend(
        self, layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
    ) -> Tensor:
        if not _suits_kernel(layer, q, k, v, dropout):
            return super().attend(layer, q, k, v, mask, scale, dropout)
        quantizer = layer.quantizer("softmax")
        return fused_attention(q, k, v, mask, quantizer.step(), 2.0**quantizer.spec.bits - 1, scale)

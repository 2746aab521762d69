"""Exact products of int8 matrices on the CPU."""

import torch
from torch import Tensor

from lowvit import torch_private
from lowvit.torch_private import HAS_VNNI

Bounds = tuple[float, float]  # the lowest and the highest code

IS_FAST = HAS_VNNI or (torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability())


def suits(left: Bounds, right: Bounds) -> bool:
    """Whether such codes multiply exactly, and faster than floats. AVX2 adds each two products in 16 bits."""
    return IS_FAST and (HAS_VNNI or 2 * (left[1] - left[0]) * max(-right[0], right[1]) < 2**15)


@torch.library.custom_op("lowvit::unsigned_product", mutates_args=())
def _unsigned_product(left: Tensor, zero: int, right: Tensor) -> Tensor:
    return torch_private.onednn_product(left.view(torch.uint8), zero, right)


@_unsigned_product.register_fake
def _(left: Tensor, zero: int, right: Tensor) -> Tensor:
    return left.new_empty(len(left), right.shape[1], dtype=torch.float32)


def product(left: Tensor, lowest: float, right: Tensor) -> Tensor:
    """``left @ right`` as float32, for int8 codes that ``suits`` accepts. None in ``left`` is below ``lowest``."""
    if not HAS_VNNI:
        zero = max(-int(lowest), 0)
        return _unsigned_product((left + zero if zero else left).contiguous(), zero, right.contiguous())
    sums = torch_private.int8_product(left, right)
    return sums.float() if torch.compiler.is_compiling() else sums.view(torch.float32).copy_(sums)

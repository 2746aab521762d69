"""VVTQ's bin regulariser, which draws weights toward the centres of their bins."""

import math

import torch
from torch import Tensor, nn

from lowvit.quant import functional as fn
from lowvit.quant.layers import quantized_weights


def ramp(progress: float) -> float:
    """0 for the first quarter of training, then a half cosine up to 1."""
    return 0.5 - 0.5 * math.cos(math.pi * max(progress - 0.25, 0) / 0.75)


@torch.no_grad()
def bin_penalty(weight: Tensor, grid: fn.Grid, parts: int = 1) -> tuple[Tensor, Tensor]:
    """The penalty of one layer and its gradient. Each of ``parts`` runs of rows counts as a layer.

    With ``r`` the clipped weights minus their quantized values, it is ``mean(r^2)`` plus the unbiased variance of
    ``r`` in each bin that has two or more members.
    """
    u = fn.in_steps(weight, grid)
    clipped = u.clamp(grid.lo, grid.hi)
    inside, codes = u.eq_(clipped), clipped.round()
    residual = clipped.sub_(codes).mul_(grid.step).flatten(1)
    count = 256 if isinstance(grid.hi, Tensor) else int(grid.hi - grid.lo) + 1
    bins = codes.add_(count // 2).long().flatten(1)

    # Scattering and gathering row by row lets threads share the work, and keeps float32 sums short.
    def per_bin(values: Tensor) -> Tensor:
        return residual.new_zeros(len(weight), count).scatter_add_(1, bins, values).view(parts, -1, count).sum(1)

    def per_weight(values: Tensor) -> Tensor:
        return values[:, None].expand(-1, len(weight) // parts, -1).flatten(0, 1).gather(1, bins)

    counts = per_bin(residual.new_ones(()).expand_as(residual))
    shares = torch.where(counts > 1, 2 / (counts - 1), 0)
    gradient = per_weight(-shares * per_bin(residual) / counts.clamp_min(1))
    gradient.addcmul_(residual, per_weight(shares + 2 * parts / weight.numel()))
    # The penalty is a quadratic form in r, so it equals r times half its gradient.
    return gradient.flatten() @ residual.flatten() / 2, gradient.view(weight.shape).mul_(inside)


def regularise(model: nn.Module, strength: float) -> Tensor:
    """Add ``strength`` times the penalty's gradient to the weights' gradients, and return the penalty."""
    total = torch.zeros(())
    for layer, quantizer in quantized_weights(model).values():
        if layer.weight.grad is not None and not quantizer.spec.binary:
            with torch.no_grad():
                value, gradient = bin_penalty(layer.weight, quantizer.grid(layer.weight), layer.plan.parts)
            layer.weight.grad.add_(gradient, alpha=strength)
            total = total + value
    return total

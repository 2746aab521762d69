"""VVTQ's bin regulariser, which draws weights toward the centres of their bins."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from lowvit.ops import functional as fn
from lowvit.quant.layers import quantized_weights
from lowvit.stepping.stacks import run_of_each, stacks
from lowvit.torch_private import add_to_each


def ramp(progress: float) -> float:
    """0 for the first quarter of training, then a half cosine up to 1."""
    return 0.5 - 0.5 * math.cos(math.pi * max(min(progress, 1) - 0.25, 0) / 0.75)


@torch.no_grad()
def bin_penalty(weight: Tensor, grid: fn.Grid, parts: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The sum of the penalties of runs of rows, whose lengths are ``parts``, and its gradient.

    With ``r`` a run's clipped weights minus their quantized values, its penalty is ``mean(r^2)`` plus the unbiased
    variance of ``r`` in each bin that has two or more members.
    """
    u = fn.in_steps(weight, grid)
    clipped = u.clamp(grid.lo, grid.hi)
    inside, codes = u.eq_(clipped), clipped.round()
    residual = clipped.sub_(codes).mul_(grid.step)
    count = 256 if isinstance(grid.hi, Tensor) else int(grid.hi - grid.lo) + 1
    bins, part_of_row = codes.add_(count // 2).long(), run_of_each(parts, weight.device)

    # Scattering and gathering row by row lets threads share the work, and keeps float32 sums short.
    def per_bin(values: Tensor) -> Tensor:
        rows = residual.new_zeros(len(weight), count).scatter_add_(1, bins, values)
        return rows.new_zeros(len(parts), count).index_add_(0, part_of_row, rows)

    def per_weight(values: Tensor) -> Tensor:
        return values.index_select(0, part_of_row).gather(1, bins)

    counts = per_bin(residual.new_ones(()).expand_as(residual))
    shares = torch.where(counts > 1, 2 / (counts - 1), 0)
    gradient = per_weight(-shares * per_bin(residual) / counts.clamp_min(1))
    gradient.addcmul_(residual, per_weight(shares + 2 / counts.sum(1, keepdim=True)))
    # The penalty is a quadratic form in r, so it equals r times half its gradient.
    return gradient.flatten() @ residual.flatten() / 2, gradient.mul_(inside)


@torch.no_grad()
def regularise(model: nn.Module, strength: Tensor | float) -> Tensor:
    """Add ``strength`` times the penalty's gradient to the weights' gradients, and return the penalty."""
    total, layers = torch.zeros(()), quantized_weights(model).items()
    trained = {name: (one, q) for name, (one, q) in layers if one.weight.grad is not None and not q.spec.binary}
    for stack in stacks(trained):
        value, gradient = bin_penalty(stack.joined(), stack.grid(), stack.parts())
        add_to_each([cast(Tensor, weight.grad) for weight in stack.weights], stack.split(gradient.mul_(strength)))
        total = total + value
    return total

"""Adjust a linear layer's weights so that its output, not each weight, stays close to the float model's.

A ridge regression undoes what it can of all earlier errors. Then GPTQ (Frantar, Ashkboos, Hoefler and Alistarh,
2022) rounds the columns in turn, passing each one's error on to the rest. Tokens are weighed by their importance.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.calibration.importance import half_weight_error
from lowvit.calibration.ranges import fit_weight
from lowvit.quant import functional as fn
from lowvit.quant.layers import QLinear

_TOKENS = 4096  # in each product that gathers moments
_COLUMNS = 64  # rounded one by one, before their errors reach the other columns in one product
_RIDGES = (0.1, 0.5, 3.0, 15.0, 1e3)  # as shares of the inputs' mean variance
_DAMPING = 0.1


class _Moments(NamedTuple):
    """Weighted sums over tokens, of the quantized input ``x`` and the output's error ``e``."""

    weight: Tensor
    x: Tensor
    e: Tensor
    xx: Tensor
    xe: Tensor

    def about(self, x: Tensor, e: Tensor) -> tuple[Tensor, Tensor]:
        """``xx`` and ``xe`` with the given centres taken off."""
        rest = self.x - self.weight * x
        return self.xx.addr(x, self.x, alpha=-1).addr_(rest, x, alpha=-1), self.xe.addr(x, self.e, alpha=-1).addr_(
            rest, e, alpha=-1
        )


def _gather(layer: QLinear, x: Tensor, wanted: Tensor | None, shares: Tensor) -> _Moments:
    outputs, inputs = layer.weight.shape
    sums = _Moments(*map(x.new_zeros, [(), (inputs,), (outputs,), (inputs, inputs), (inputs, outputs)]))
    for start in range(0, len(x), _TOKENS):
        rows = slice(start, start + _TOKENS)
        seen = layer.quantized("input", x[rows])
        if wanted is None:
            error = F.linear(x[rows] - seen, layer.weight)
        else:
            error = wanted[rows] - F.linear(seen, layer.weight, layer.bias)
        squares = error.square().sum(1)
        share = shares[rows] / (1 + squares / half_weight_error(squares))
        weighted = seen.T * share
        sums.weight.add_(share.sum())
        sums.x.add_(weighted.sum(1))
        sums.e.add_(share @ error)
        sums.xx.addmm_(weighted, seen)
        sums.xe.addmm_(weighted, error)
    return sums


def _factor(xx: Tensor, ridge: Tensor) -> Tensor:
    return torch.linalg.cholesky(xx.diagonal_scatter(xx.diagonal() + ridge))


def _refit(fit: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor], unit: Tensor) -> Tensor:
    """The change of weights, with the ridge that does best on held-out images. A weak one overfits the sample."""

    def held_out_loss(ridge: float) -> float:
        change = torch.cholesky_solve(fit[1], _factor(fit[0], ridge * unit))
        return (change * (held_out[0] @ change - 2 * held_out[1])).sum().item()

    ridge = min(_RIDGES, key=held_out_loss)
    return torch.cholesky_solve(fit[1] + held_out[1], _factor(fit[0] + held_out[0], ridge * unit)).T


def _spread_rounding_errors(weight: Tensor, grid: fn.Grid, xx: Tensor, unit: Tensor) -> None:
    """Each weight keeps the value that it was rounded from, so training can still tip the close calls."""
    order = xx.diagonal().argsort(descending=True)
    inverse = torch.cholesky_inverse(_factor(xx[order][:, order], _DAMPING * unit))
    spread = torch.linalg.cholesky(inverse, upper=True)
    spread = (spread / spread.diagonal()[:, None]).contiguous()
    grid = fn.Grid._make(part.flatten() if isinstance(part, Tensor) else part for part in grid)
    columns = weight.T[order].contiguous()
    for start in range(0, len(columns), _COLUMNS):
        end = min(start + _COLUMNS, len(columns))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            errors[i - start] = columns[i] - fn.to_codes(columns[i], grid) * grid.step
            columns[i + 1 : end].addr_(spread[i, i + 1 : end], errors[i - start], alpha=-1)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    weight[:, order] = columns.T


@torch.no_grad()
def round_weights(layer: QLinear, x: Tensor, wanted: Tensor | None, importance: Tensor) -> None:
    """Fit ``layer`` to give ``wanted`` from ``x``, or else to give its own float output."""
    quantizer = layer.weight_quantizer
    assert quantizer is not None
    x, shares = x.flatten(0, -2), importance.flatten() / importance.sum()
    cut = len(x) * 3 // 4  # images are in random order, and their tokens lie together
    folds = [
        _gather(layer, x[rows], None if wanted is None else wanted.flatten(0, -2)[rows], shares[rows])
        for rows in (slice(cut), slice(cut, None))
    ]
    # A bias takes care of the means.
    total = folds[0].weight + folds[1].weight
    mean, error = (
        (a + b) / total * (layer.bias is not None) for a, b in zip(folds[0][1:3], folds[1][1:3], strict=True)
    )
    fit, held_out = (fold.about(mean, error) for fold in folds)
    xx = fit[0] + held_out[0]
    unit = xx.diagonal().mean() + 1e-3 * total * mean.square().mean() + 1e-12
    wanted_mean = layer.weight @ mean + error
    layer.weight += _refit(fit, held_out, unit)
    fit_weight(quantizer, layer.weight)
    _spread_rounding_errors(layer.weight, quantizer.grid(layer.weight), xx, unit)
    if layer.bias is not None:
        layer.bias += wanted_mean - quantizer(layer.weight) @ mean

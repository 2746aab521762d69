"""Adjust a layer's weights so that its output stays close to the float model's.

A ridge regression undoes what it can of all earlier errors, and the result is rounded. Tokens are weighed by their
importance.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.calibration.importance import half_weight_error
from lowvit.calibration.ranges import fit_weight
from lowvit.calibration.rounding.covariance import add_products
from lowvit.calibration.rounding.curvature import some_windows
from lowvit.calibration.rounding.two_sided import Feedback, spread_rounding_errors
from lowvit.quant.layers import QConv2d, Weighted

_TOKENS = 2048  # at least, in each product that gathers moments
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


def _accumulate(sums: _Moments, seen: Tensor, error: Tensor, importance: Tensor) -> None:
    squares = error.square().sum(1)
    share = importance / (1 + squares / half_weight_error(squares))
    weighted = seen.T * share
    sums.weight.add_(share.sum())
    sums.x.add_(weighted.sum(1))
    sums.e.add_(share @ error)
    add_products(sums.xx, weighted, seen)
    sums.xe.addmm_(weighted, error)


def _unit(xx: Tensor, mean: Tensor, total: Tensor | float) -> Tensor:
    """What ridges are shares of."""
    return xx.diagonal().mean() + 1e-3 * total * mean.square().mean() + 1e-12


def _factor(xx: Tensor, ridge: Tensor) -> Tensor:
    return torch.linalg.cholesky(xx.diagonal_scatter(xx.diagonal() + ridge))


def _refit(fit: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor], unit: Tensor) -> Tensor:
    """The change of weights, with the ridge that does best on held-out images. A weak one overfits the sample."""

    def held_out_loss(ridge: float) -> float:
        change = torch.cholesky_solve(fit[1], _factor(fit[0], ridge * unit))
        return (change * (held_out[0] @ change - 2 * held_out[1])).sum().item()

    ridge = min(_RIDGES, key=held_out_loss)
    return torch.cholesky_solve(fit[1] + held_out[1], _factor(fit[0] + held_out[0], ridge * unit)).T


class WeightFit:
    """Gathers a layer's moments chunk by chunk. The last quarter of the images is held out to choose the ridge."""

    def __init__(self, layer: Weighted, images: int) -> None:
        outputs, inputs = layer.weight.flatten(1).shape
        shapes = [(), (inputs,), (outputs,), (inputs, inputs), (inputs, outputs)]
        self.layer, self._images, self._added = layer, images, 0
        self._folds = [_Moments(*map(layer.weight.new_zeros, shapes)) for _ in range(2)]
        self._waiting: list[list[tuple[Tensor, Tensor, Tensor]]] = [[], []]

    def _flush(self, fold: int) -> None:
        if waiting := self._waiting[fold]:
            _accumulate(self._folds[fold], *map(torch.cat, zip(*waiting, strict=True)))
            waiting.clear()

    @torch.no_grad()
    def add(self, x: Tensor, expected: Tensor | None, importance: Tensor | None, images: int) -> None:
        """The layer should give ``expected`` from ``x``, or else its own float output."""
        layer, x = self.layer, self.layer.mixed(x)
        weight, seen = layer.weight.flatten(1), layer.quantized("input", x)
        if isinstance(layer, QConv2d):
            expected = layer._conv_forward(x, layer.weight, layer.bias) if expected is None else expected
            seen, expected = some_windows(layer, seen, expected, self._added)
        seen = seen.flatten(0, -2)
        if expected is None:
            error = F.linear(x.flatten(0, -2) - seen, weight)
        else:
            error = expected.flatten(0, -2) - F.linear(seen, weight, layer.bias)
        each, importance = len(seen) / images, seen.new_ones(len(seen)) if importance is None else importance
        shares = importance.flatten() / (each * self._images)
        cut = max(int((self._images * 3 / 4 - self._added) * each), 0)
        self._added += images
        for fold, rows in enumerate([slice(cut), slice(cut, None)]):
            if len(seen[rows]):
                self._waiting[fold].append((seen[rows], error[rows], shares[rows]))
            if sum(len(part[0]) for part in self._waiting[fold]) >= _TOKENS:
                self._flush(fold)

    @torch.no_grad()
    def fit(self, outputs: Feedback | None = None) -> None:
        """``outputs`` passes rounding errors on from row to row."""
        layer, quantizer, folds = self.layer, self.layer.weight_quantizer, self._folds
        assert quantizer is not None
        for index, fold in enumerate(folds):
            self._flush(index)
            fold.xx.tril_().add_(fold.xx.tril(-1).T)
        # A bias takes care of the means.
        total = folds[0].weight + folds[1].weight
        mean, error = (
            (a + b) / total * (layer.bias is not None) for a, b in zip(folds[0][1:3], folds[1][1:3], strict=True)
        )
        fit, held_out = (fold.about(mean, error) for fold in folds)
        xx = fit[0] + held_out[0]
        weight = layer.weight.flatten(1).clone()
        wanted_mean = weight @ mean + error
        weight += _refit(fit, held_out, _unit(xx, mean, total))
        fit_weight(quantizer, weight)
        inputs = Feedback.of(xx, _DAMPING * _unit(xx, mean, total))
        spread_rounding_errors(weight, quantizer.grid(weight), inputs, outputs or Feedback.none(torch.ones_like(error)))
        quantizer.enabled = True
        layer.weight.copy_(weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias += wanted_mean - quantizer(weight) @ mean

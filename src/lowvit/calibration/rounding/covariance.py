"""The covariance of a layer's inputs or gradients, and the damping at which it best suits other images.

With too little damping, rounding hides its errors in directions that only the calibration images leave empty. How
many those are differs a hundredfold between an encoder and a classifier, whose gradient is one direction an image.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from lowvit.calibration.gradients import softened
from lowvit.calibration.rounding.two_sided import Feedback

_BAND = 192  # rows in one product
_WIDEST = 6144  # channels whose covariance is kept whole
_DAMPINGS, _FIRST_TRIED = [0.004 * 3**power for power in range(10)], 3
_PROBES = 48


def add_products(sums: Tensor, left: Tensor, right: Tensor) -> None:
    """Add the lower half of ``left @ right``, which is symmetric."""
    for start in range(0, len(sums), _BAND):
        rows = slice(start, start + _BAND)
        sums[rows, :start].addmm_(left[rows], right[:, :start])
        sums[rows, rows] += (left[rows] @ right[:, rows]).tril_()


def mirrored(lower: Tensor) -> Tensor:
    return lower.tril().add_(lower.tril(-1).T)


def _cross_validated(fitted: Tensor, held_out: Tensor, ridge: Tensor, own_steps: bool) -> tuple[float, float]:
    """The best share of ``ridge``, and the factor from the costs that it foresees to those on ``held_out``."""
    probes = torch.randn(len(ridge), _PROBES, generator=torch.Generator().manual_seed(0)).to(ridge)

    @cache
    def costs(index: int) -> tuple[float, float]:
        if index not in range(len(_DAMPINGS)):
            return math.inf, 1
        factor, fails = torch.linalg.cholesky_ex(fitted.diagonal_scatter(fitted.diagonal() + _DAMPINGS[index] * ridge))
        if fails:
            return math.inf, 1
        roots = factor.diagonal()
        sizes = roots.log().mean().exp().expand_as(roots) if own_steps else roots  # at one number of bits
        errors = torch.linalg.solve_triangular(factor.T, probes * sizes[:, None], upper=True)
        actual = (errors * (held_out @ errors)).sum().item()
        return actual, actual / (probes * sizes[:, None]).square().sum().item()

    best = _FIRST_TRIED
    for way in 1, -1:
        while costs(best + way)[0] < costs(best)[0]:
            best += way
    return _DAMPINGS[best], costs(best)[1]


class Covariance(nn.Module):
    """Sums of the products of tokens' channels. To spare memory, one matrix holds two symmetric ones."""

    sums: Tensor  # all tokens' on and below the diagonal, and above it those from before ``hold_out``
    fitted_diagonal: Tensor
    weights: Tensor  # the sum of the tokens' weights, and of their squares

    def __init__(self, like: Tensor, channels: int, is_whole: bool = True) -> None:
        super().__init__()
        self.register_buffer("sums", like.new_zeros((channels,) * (1 + (is_whole and channels <= _WIDEST))))
        self.register_buffer("fitted_diagonal", like.new_zeros(channels))
        self.register_buffer("weights", like.new_zeros(2, dtype=torch.float64))

    def add(self, tokens: Tensor, factors: Tensor, weights: Tensor) -> None:
        """``weights`` tell how much each token then counts for."""
        if self.sums.ndim == 1:
            self.sums += factors @ tokens.square()
        else:
            add_products(self.sums, (tokens * factors[:, None]).T, tokens)
        self.weights += torch.stack([weights.double().sum(), weights.double().square().sum()])

    def add_gradients(self, grads: Tensor) -> Tensor:
        """Returns how much each token counts for."""
        squares = grads.square().sum(1)
        factors = softened(squares)
        self.add(grads, factors, squares * factors)
        return squares * factors

    def hold_out(self) -> None:
        """The tokens that follow will judge the damping."""
        if self.sums.ndim == 2:
            self.sums += self.sums.tril(-1).T
            self.fitted_diagonal.copy_(self.sums.diagonal())

    def feedback(self, count: float, own_steps: bool, mean: Tensor | None = None, least: float = 0) -> Feedback:
        """For the sums over ``count``. With ``own_steps``, each channel's step will follow its cost.

        ``mean`` is taken off the tokens, and a variance under ``least`` may be float32's own noise.
        """
        diagonal = self.sums if self.sums.ndim == 1 else self.sums.diagonal()
        unit = diagonal.mean().item() + least * count + 1e-30  # near 1, no product is denormal
        # Few tokens, such as a classifier's one an image, leave out channels that matter.
        tokens = (self.weights[0].square() / self.weights[1].clamp_min(1e-300)).clamp_min(1).item()
        floor, fitted_share = 0.01 + len(diagonal) / tokens, self.fitted_diagonal.sum().item() / len(diagonal) / unit
        if self.sums.ndim == 1 or not 0.01 < fitted_share < 0.999 * diagonal.mean().item() / unit:
            return Feedback.none((diagonal + floor * unit) / (1 + floor) / count)
        last_first = diagonal.argsort()
        whole = mirrored(self.sums).div_(unit)
        fitted = mirrored(self.sums.T.diagonal_scatter(self.fitted_diagonal)).div_(unit)[last_first][:, last_first]
        held_out = whole[last_first][:, last_first].sub_(fitted)
        for part in fitted, held_out:
            part *= whole.trace() / part.trace()
        damping, factor = _cross_validated(fitted, held_out, fitted.diagonal() + floor, own_steps)
        del fitted, held_out
        ridge = damping * (diagonal / unit + floor)
        found = Feedback.of(whole if mean is None else whole.addr_(mean, mean, alpha=-count / unit), ridge)
        return found._replace(costs=found.costs * (factor * unit / count))

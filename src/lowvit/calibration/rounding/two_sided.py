"""Round a weight so that the model's outputs, and not each weight, stay close to float.

An error E in a weight costs about tr(G E H E^T), where H is the covariance of the layer's inputs and G that of its
outputs' gradients. GPTQ (Frantar, Ashkboos, Hoefler and Alistarh, 2022) passes each error on to later columns by a
factor of H. As in YAQA (Tseng, Sun and De Sa, 2025), it is also passed on to later rows by a factor of G.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.ops import functional as fn

_TILE = 16
_UNRELATED_ROWS = 1024  # rounded at a time, where they pass no errors to each other


class Feedback(NamedTuple):
    """The order in which a weight's columns or rows are rounded, and how their errors are passed on."""

    order: Tensor
    shares: Tensor  # row i says how much of the error in the i-th each later one takes back
    costs: Tensor  # of a squared error in each, once it is passed on. These are in the weight's own order.

    @classmethod
    def of(cls, products: Tensor, ridge: Tensor | float) -> "Feedback":
        """From H or G, with ``ridge`` added to its diagonal."""
        order = products.diagonal().argsort(descending=True)
        last_first = order.flip(0)
        damped = products.diagonal_scatter(products.diagonal() + ridge)[last_first][:, last_first]
        factor = torch.linalg.cholesky(damped).flip(0, 1)
        roots = factor.diagonal()
        shares = torch.linalg.solve_triangular(factor, roots.diag(), upper=True, left=False)
        return cls(order, shares.contiguous(), roots.square()[order.argsort()])

    @classmethod
    def none(cls, costs: Tensor) -> "Feedback":
        """Where no error is passed on."""
        return cls(torch.arange(len(costs), device=costs.device), costs.new_empty(0), costs)


def _in_tiles(shares: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """What each run of ``_TILE`` takes back from all others, and what its members take from each other."""
    whole = F.pad(shares.triu(1), (0, size - len(shares)) * 2)
    within = whole.view(-1, _TILE, size // _TILE, _TILE).diagonal(0, 0, 2).permute(2, 0, 1)
    return whole.T.reshape(-1, _TILE, size), within.contiguous()


def _sweep(values: Tensor, lo: Tensor, hi: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """``values`` with the errors of all above and left of each added in. Tiles on an antidiagonal go together."""
    height, width = (size + -size % _TILE for size in values.shape)
    rows, columns = height // _TILE, width // _TILE
    lo, hi = (F.pad(bound, (0, height - len(bound))).view(rows, _TILE, 1) for bound in (lo, hi))
    # Tiles of columns are counted from the right, so that an antidiagonal is a run of both kinds.
    (from_above, above_within), from_left, left_within = _in_tiles(down, height), *_in_tiles(across, width)
    from_left, left_within, above_within = from_left.flip(0), left_within.flip(0), above_within.mT.contiguous()
    adjusted = F.pad(values, (0, width - values.shape[1], 0, height - len(values))).view(rows, _TILE, columns, _TILE)
    errors = torch.zeros_like(adjusted)
    passed = values.new_zeros(columns, rows, _TILE, _TILE)  # errors, with what they took from their left
    for diagonal in range(rows + columns - 1):
        first, end = max(diagonal - columns + 1, 0), min(diagonal + 1, rows)
        own, mirrored = slice(first, end), slice(first + columns - 1 - diagonal, end + columns - 1 - diagonal)
        i = torch.arange(first, end, device=values.device)
        j, done = diagonal - i, (diagonal + 1 - first) * _TILE
        outer = errors[own].flatten(2)[..., :done] @ from_left[mirrored, :, :done].mT
        start = from_above[own, :, : end * _TILE] @ passed[mirrored, :end].flatten(1, 2) + adjusted[i, :, j]
        error, left, above = torch.zeros_like(start), left_within[mirrored], above_within[own]
        low, high = lo[own], hi[own]
        for _ in range(2 * _TILE - 1):  # each pass settles one more antidiagonal of a tile
            taken = torch.baddbmm(outer, error, left)
            tile = torch.baddbmm(start + taken, above, taken + error)
            error = tile.clamp(low, high).round_().sub_(tile)
        adjusted[i, :, j], errors[i, :, j] = tile, error
        passed[columns - 1 - j, i] = torch.baddbmm(outer + error, error, left)
    return adjusted.view(height, width)[: len(values), : values.shape[1]]


def spread_rounding_errors(weight: Tensor, grid: fn.Grid, inputs: Feedback, outputs: Feedback) -> None:
    """Each weight ends halfway between its code and the value that it was rounded from.

    Training then tips the close calls first, but not by noise alone: each would undo what others made up for.
    """
    steps, lo, hi = (torch.as_tensor(part).to(weight).flatten().expand(len(weight)) for part in grid[:1] + grid[2:])
    is_related = bool(outputs.shares.numel())
    across = inputs.shares if inputs.shares.numel() else inputs.costs.diag()
    for rows in outputs.order.split(len(weight) if is_related else _UNRELATED_ROWS):
        step, low, high = steps[rows, None], lo[rows], hi[rows]
        down = outputs.shares * (step / step.T) if is_related else step.flatten().diag()
        adjusted = _sweep(weight[rows][:, inputs.order] / step, low, high, down, across)
        codes = adjusted.clamp(low[:, None], high[:, None]).round()
        weight[rows] = ((codes + adjusted) / 2 * step)[:, inputs.order.argsort()]

"""Give each attention head the bases in which rounding its operands costs least."""

from typing import Any

import torch
from torch import Tensor, nn

from lowvit.calibration.transforms.folding import Trials, add_to_bias, multiply
from lowvit.calibration.transforms.statistics import Channels, Statistics, best_factors
from lowvit.models.structure.deriving import Structure
from lowvit.models.structure.products import Attention
from lowvit.models.structure.trace import Rows
from lowvit.quant.basis.rotations import orthogonal

_DAMPING = 0.05


def _power(matrix: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (vectors * values**exponent) @ vectors.T


def _unit(products: Tensor) -> Tensor:
    """(heads, size, size), each scaled to a mean variance of 1."""
    return products / products.diagonal(0, 1, 2).mean(1)[:, None, None].clamp_min(1e-300)


def _balance(spread: Tensor, cost: Tensor, generator: torch.Generator) -> Tensor:
    """The basis ``A`` for which noise in ``x @ A`` costs least, with no channel standing out.

    ``spread`` is the covariance of x, and ``cost`` that of its gradient. In the new basis the two are equal.
    """
    eye = torch.eye(len(spread), dtype=torch.float64)
    spread, cost = (c.cpu() + _DAMPING * eye for c in (spread, cost))
    root, inverse_root = _power(spread, 0.5), _power(spread, -0.5)
    basis = _power(inverse_root @ _power(root @ cost @ root, 0.5) @ inverse_root, 0.5)
    return basis @ orthogonal(len(spread), generator)


class _Operand:
    """The rows of a layer that give q, k or v."""

    def __init__(self, model: nn.Module, rows: Rows, attention: Attention, found: Statistics, centre: bool) -> None:
        layer: Any = model.get_submodule(rows.layer)
        run, heads = slice(rows.start, rows.start + attention.width), attention.heads
        self.weight = layer.weight[run].unflatten(0, (heads, -1))
        self.bias: Any = None if layer.bias is None else layer.bias[run].view(heads, -1)
        channels, first = found.head_outputs[rows.layer], rows.start // (attention.width // heads)
        self.is_centred, own = centre and self.bias is not None, slice(first, first + heads)
        self.mean = channels.mean[own]
        self.spread, self.cost = _unit(channels.spread(self.is_centred)[own]), _unit(channels.cost[own])
        if self.is_centred:
            layer.bias[run] -= self.mean.flatten().float()

    def rebase(self, head: int, basis: Tensor) -> None:
        multiply(self.weight[head], basis, 0)
        multiply(None if self.bias is None else self.bias[head], basis, 0)


def _rotate_queries(q: _Operand, k: _Operand, generator: torch.Generator) -> None:
    """The keys take the inverse basis, so for them spread and cost change places."""
    for head, (spread, cost) in enumerate(zip(q.spread + k.cost, q.cost + k.spread, strict=True)):
        basis = _balance(spread, cost, generator)
        q.rebase(head, basis)
        k.rebase(head, basis.inverse().T)


def _rotate_values(v: _Operand, projection: Any, mixed: Channels, generator: torch.Generator) -> None:
    """The basis serves both v and the input of the projection, whose heads share a step and so are evened out too."""
    if v.is_centred:
        add_to_bias(projection, v.mean.flatten())
    spreads, costs = mixed.spread(v.is_centred).cpu(), mixed.cost.cpu()
    pairs = zip(v.spread.cpu() + _unit(spreads), v.cost.cpu() + _unit(costs), strict=True)
    bases = torch.stack([_balance(spread, cost, generator) for spread, cost in pairs])
    inverses = bases.inverse()
    traces = ((c.diagonal(0, 1, 2).sum(1)) for c in (bases.mT @ spreads @ bases, inverses @ costs @ inverses.mT))
    for head, factor in enumerate(best_factors(*traces)):
        v.rebase(head, bases[head] * factor)
        multiply(projection.weight.unflatten(1, (len(bases), -1))[:, head], inverses[head].T / factor, 1)


def rotate_heads(model: nn.Module, attentions: list[Attention], found: Statistics, generator: torch.Generator) -> None:
    """The softmax ignores a shift common to all keys, and passes on one common to all values, so both are centred."""
    for a in attentions:
        if a.q and a.k:
            _rotate_queries(_Operand(model, a.q, a, found, False), _Operand(model, a.k, a, found, True), generator)
        if a.v and a.projection:
            projection = model.get_submodule(a.projection)
            _rotate_values(_Operand(model, a.v, a, found, True), projection, found.head_inputs[a.projection], generator)


def rotate_attentions(trials: Trials, structure: Structure, found: Statistics, seed: int) -> None:
    for name, attention in structure.attentions.items():
        if not (attention.q and attention.k):
            trials.skip("queries and keys", name, "they do not come straight from a linear layer")
        if not (attention.v and attention.projection):
            trials.skip("values", name, "they do not pass straight from one linear layer to another")
    if suited := [a for a in structure.attentions.values() if (a.q and a.k) or (a.v and a.projection)]:
        generator = torch.Generator().manual_seed(seed)
        trials.attempt("attention heads", "this model", lambda trial: rotate_heads(trial, suited, found, generator))

"""GELU in plain arithmetic, for Inductor on the CPU, whose own version calls out of the loop for each exponential.

It uses Hastings's approximation of erf (1955): the normal distribution's tail is ``p(x)^-16 / 2`` for a polynomial
``p``, to within float32's rounding.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowvit.torch_private import decompositions

_FOR_ERF = (1, 0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638)
_P = [coefficient * 0.5 ** (power / 2) for power, coefficient in enumerate(_FOR_ERF)]
_FAR = 12  # beyond it the tail is nothing, and its powers would be denormal numbers, which are slow


def _polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    value = coefficients[-1] * x + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        value = value * x + coefficient
    return value


def _tail(size: Tensor) -> tuple[Tensor, Tensor]:
    """The chance that a standard normal exceeds ``size``, and ``1 / p(size)``."""
    power = inverse = _polynomial(_P, size).reciprocal()
    for _ in range(4):
        power = power * power
    return 0.5 * power, inverse


def gelu(x: Tensor) -> Tensor:
    size = x.abs().clamp_max(_FAR)
    return x.relu() - size * _tail(size)[0]


def gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    size = x.abs().clamp_max(_FAR)
    tail, inverse = _tail(size)
    falls = _polynomial([16 * power * coefficient for power, coefficient in enumerate(_P)][1:], size) * inverse
    left = tail * (1 - size * falls)  # the slope at -size
    return grad * torch.where(x > 0, 1 - left, left)


def _where_suited(quick: Callable, stock: Callable) -> Callable:
    def decomposition(*tensors: Tensor, approximate: str = "none") -> Tensor:
        suits = approximate == "none" and all(t.is_cpu and t.dtype == torch.float32 for t in tensors)
        return quick(*tensors) if suits else stock(*tensors, approximate=approximate)

    return decomposition


@contextmanager
def quick_gelu() -> Iterator[None]:
    """Have Inductor use these formulas."""
    table, aten = decompositions(), torch.ops.aten
    quick: dict[Any, Callable] = {aten.gelu.default: gelu, aten.gelu_backward.default: gelu_backward}
    stock = {operator: table[operator] for operator in quick}
    table.update({operator: _where_suited(quick[operator], stock[operator]) for operator in quick})
    try:
        yield
    finally:
        table.update(stock)

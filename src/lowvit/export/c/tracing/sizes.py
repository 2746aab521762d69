"""Norms that a model writes out, such as ``x * rsqrt(x.pow(2).mean(-1) + epsilon)`` or ``x / x.norm()``."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowvit.export.c.tracing.recorder import Recorder
from lowvit.models.structure.flow import RESHAPES

_TINY = 1e-5  # a floor that is no larger guards against zeros alone, and may count as an epsilon
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}


class Size(NamedTuple):
    """``factor * (mean(x ** 2) + epsilon) ** power``. Without an axis, the mean is yet to be taken."""

    x: Tensor  # addresses
    axis: int | None = None
    factor: float = 1.0
    epsilon: float = 0.0
    power: float = 1.0

    def to_the(self, power: float) -> "Size":
        return self._replace(factor=self.factor**power, power=self.power * power)

    def then(self, op: str, *args: Any) -> "Size | None":
        """After an operator whose other arguments are constants. None if that is no longer a size."""
        if self.axis is None:
            if op not in ("mean", "sum") or len(args) != 2 or len(args[0]) != 1 or not args[1]:
                return None
            return self._replace(axis=args[0][0], factor=self.x.shape[args[0][0]] if op == "sum" else 1)
        if op == "expand" or (op in RESHAPES and not args):
            return self
        if op in _POWERS:
            return self.to_the(_POWERS[op])
        if len(args) != 1 or torch.as_tensor(args[0]).numel() != 1 or (number := float(args[0])) == 0:
            return None
        if op == "pow":
            return self.to_the(number)
        if op == "mul" and number > 0:
            return self._replace(factor=self.factor * number)
        if (op == "add" and self.power == 1) or (op in ("add", "clamp_min") and self.power > 0 and number <= _TINY):
            return self._replace(epsilon=self.epsilon + (number / self.factor) ** (1 / self.power))
        return None

    def times(self, recorder: Recorder, x: Tensor) -> Tensor | None:
        if self.axis is None or self.power != -0.5 or not x.equal(self.x):
            return None
        ones = torch.ones(x.shape[self.axis])
        moved = recorder.norm(x.movedim(self.axis, -1), "RMS", self.epsilon, self.factor * ones, 0 * ones)
        return moved.movedim(-1, self.axis)

"""What changes of basis share. They fold into the weights, and must leave the model's outputs as they were."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowvit.console import log
from lowvit.errors import some
from lowvit.quant.basis.float_basis import twin
from lowvit.quant.edits import edit
from lowvit.quant.running import Outputs, outputs, repeatable_outputs

_TOLERANCE = 1e-4  # of each output's largest value


def multiply(tensor: Tensor | None, matrix: Tensor, axis: int) -> None:
    """Replace each vector along ``axis`` by ``vector @ matrix``."""
    if tensor is not None:
        tensor.copy_((tensor.double().movedim(axis, -1) @ matrix.to(tensor.device)).movedim(-1, axis))


def input_channels(layer: Any, width: int) -> Tensor:
    """A view of the weight with ``width`` input channels last. A layer may read several vectors side by side."""
    return layer.weight.movedim(1, -1) if layer.weight.ndim > 2 else layer.weight.view(len(layer.weight), -1, width)


def add_to_bias(layer: Any, shift: Tensor) -> None:
    """Have the layer give what it would with ``shift`` added to its input."""
    if layer.bias is None:
        edit(layer, "bias")
    layer.bias += (input_channels(layer, len(shift)).double() @ shift.double()).flatten(1).sum(1).float()


class Trials:
    """Tries each transform on a copy of the model, and keeps that if its outputs stay the same."""

    def __init__(self, model: nn.Module, probe: Tensor) -> None:
        self.model, self.probe = model, probe
        self.expected: Outputs = repeatable_outputs(model, probe)
        self.skipped: dict[tuple[str, str], list[str]] = {}

    def skip(self, what: str, where: str, reason: str) -> None:
        self.skipped.setdefault((what, reason), []).append(where)

    def report(self) -> None:
        for (what, reason), places in self.skipped.items():
            log.warning("Not rotating the %s of %s: %s.", what, some(places, 2), reason)

    def attempt(self, what: str, where: str, transform: Callable[[nn.Module], None], with_twin: bool = False) -> bool:
        trial = copy.deepcopy(self.model)
        try:
            transform(trial)
            actual = [outputs(each, self.probe) for each in [trial, *([twin(trial)] if with_twin else [])]]
        except RuntimeError as error:
            if "shape" not in str(error) and "size" not in str(error):
                raise
            self.skip(what, where, "its channels are not where they were expected")
            return False
        for name, expected in self.expected.items():
            change, size = (
                torch.stack([(own[name].float() - expected.float()).abs().max() for own in actual]).max(),
                expected.float().abs().max(),
            )
            if not change <= _TOLERANCE * size:
                self.skip(what, where, f"{name} of up to {size:.2g} would change by {change:.1e}")
                return False
        self.model = trial
        return True

"""The rival: ONNX Runtime's ``quantize_dynamic(per_channel=True)``, simulated in torch.

Weights have a step for each row. Each layer's input takes its range from the image, and all else stays float.
"""

import copy
import math

import torch
from torch import Tensor, nn

from lowvit.calibration.bits.fewest import SPARED_ERRORS
from lowvit.calibration.planning import unfuse
from lowvit.calibration.rounding.curvature import is_patch_embedding
from lowvit.console import track
from lowvit.devices import return_freed_memory
from lowvit.quant.finite import finite_outputs
from lowvit.quant.options import QuantOptions
from lowvit.quant.running import Outputs, outputs
from lowvit.tasks.task import Task

JUDGING = "Judging"


def _quantize_input(layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    low, high = args[0].aminmax()
    step = ((high.clamp_min(0) - low.clamp_max(0)) / 255).clamp_min(1e-30)
    zero = (-low.clamp_max(0) / step).round()
    return (args[0] / step).round_().clamp_(-zero, 255 - zero).mul_(step), *args[1:]


class Int8(nn.Module):
    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).eval()
        vars(self).update({key: value for key, value in vars(model).items() if key == "card"})
        self.float_bytes = self.bytes = 4 * sum(parameter.numel() for parameter in model.parameters())
        unfuse(self.model, QuantOptions(wbits=8))
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear | nn.Conv2d) and not is_patch_embedding(m)]
        for layer in layers:
            layer.register_forward_pre_hook(_quantize_input)
        for weight in {layer.weight for layer in layers}:
            steps = (weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True) / 127).clamp_min(1e-30)
            weight.div_(steps).round_().mul_(steps)
            self.bytes += 5 * len(weight) - 3 * weight.numel()

    def named_outputs(self, images: Tensor) -> Outputs:
        """One image at a time, as on a device: a batch would share its ranges."""
        each = [outputs(self.model, image.clone()) for image in images.split(1)]
        return {name: torch.cat([torch.atleast_1d(one[name]) for one in each]) for name in each[0]}


def judged_outputs(model: nn.Module, chunks: list[Tensor]) -> list[Outputs]:
    found = []
    for chunk in track(chunks, JUDGING, len(chunks), "batches"):
        found.append(finite_outputs(outputs(model, chunk.clone())))
        return_freed_memory()
    return found


class Int8Judge:
    """Compares models' errors with int8's, on images that none of them was fitted to."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, task: Task, chunks: list[Tensor]) -> None:
        self.task, self.chunks, self.expected = task, chunks, judged_outputs(model, chunks)
        self.limits = self._errors(Int8(model))

    def _errors(self, model: nn.Module) -> Tensor:
        return torch.cat(list(map(self.task.errors, judged_outputs(model, self.chunks), self.expected))).cpu().double()

    @torch.no_grad()
    def __call__(self, model: nn.Module) -> float:
        """The largest of its errors, as a share of int8's, with room for chance."""
        errors, limits = self._errors(model), self.limits.mean(0).clamp_min(1e-12)
        shares = errors.mean(0) / limits
        spread = (errors - shares * self.limits).std(0, correction=0) / math.sqrt(max(len(errors) - 1, 1))
        return (shares + SPARED_ERRORS * spread / limits).max().item()

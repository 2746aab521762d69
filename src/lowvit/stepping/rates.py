"""Default learning rates, for Adam and its kin."""

import statistics

import torch
from torch import Tensor, nn

from lowvit.quant.running import evaluating, outputs
from lowvit.stepping.optimizer import typical_steps
from lowvit.tasks.features import Features

# A relative rate is a drift over the root of the number of steps. Noise then moves a parameter as little in a long run
# as in a short one, while a steady gradient moves it further.
_CODE_DRIFT, _FOR_EACH_BIT_LESS = 0.27, 1.5  # of a weight, in steps, from 4 bits up
_FLOAT_DRIFT = 0.037  # as a share of a tensor's size, for outputs whose error is as large as they are
_LEAST_ERROR = 1e-6


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


@torch.no_grad()
def learning_rate(model: nn.Module, bits: int | None, random_weights: bool) -> float:
    """One rate for all tensors. Adam moves each weight by about the rate, so it follows the size of the weights."""
    if random_weights:
        return 1e-3
    size = statistics.median(m.weight.std().item() for m in model.modules() if isinstance(m, nn.Linear))
    # Those moves add up over a layer's inputs, so the rate that suits a narrow model wrecks a wide one.
    width = statistics.median(m.in_features for m in model.modules() if isinstance(m, nn.Linear))
    return _rounded(size * (1e-3 if bits is None else 4e-3 * 3 ** (4 - max(bits, 2)) * min(96 / width, 1) ** 2))


def step_rate(steps: int) -> float:
    return _rounded(min(0.1 / max(steps, 1) ** 0.5, 0.0035))


@torch.no_grad()
def float_rate(model: nn.Module, reference: nn.Module, chunks: list[Tensor], steps: int) -> float:
    """It follows the error on ``chunks`` of images: a rate that mends a poor model would shake a good one."""
    with evaluating(model), evaluating(reference):
        errors = [Features().divergence(outputs(model, x.clone()), outputs(reference, x.clone())) for x in chunks]
    error = torch.cat(errors).mean().nan_to_num(1).clamp(_LEAST_ERROR, 1).item()
    return _rounded(_FLOAT_DRIFT * (error / steps) ** 0.5)


def median_step(model: nn.Module) -> float:
    """Among the quantized weights. Without any, no parameter takes a rate that is made from this."""
    return statistics.median(typical_steps(model).values() or [1.0])


def code_rate(model: nn.Module, bits: int, steps: int) -> float:
    """For the weight whose steps are the median. Only close calls and steady gradients then change a code."""
    drift = _CODE_DRIFT * _FOR_EACH_BIT_LESS ** (4 - min(max(bits, 2), 4))
    return _rounded(drift * median_step(model) / steps**0.5)

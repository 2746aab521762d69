"""Default learning rates, for Adam and its kin."""

import statistics

import torch
from torch import Tensor, nn

from lowvit.quant.running import evaluating, outputs
from lowvit.stepping.optimizer import median_step
from lowvit.tasks.features import Features

# A rate that is a drift over the root of the number of steps lets noise move a parameter as little in a long run as in
# a short one.
_CODE_DRIFT = 0.27  # of a weight, in steps
_FLOAT_DRIFT = 0.037  # as a share of a tensor's size, for outputs whose error is as large as they are
_CODE_TRAVEL = 14  # in steps, for batches of one image
_LONG_RUN = 1000  # steps
_LEAST_ERROR = 1e-6


def _rounded(rate: float) -> float:
    return float(f"{rate:.2g}")


def width(model: nn.Module) -> float:
    return statistics.median(m.in_features for m in model.modules() if isinstance(m, nn.Linear))


@torch.no_grad()
def learning_rate(model: nn.Module, bits: int | None, random_weights: bool) -> float:
    """One rate for all tensors. Adam moves each weight by about the rate, so it follows the size of the weights."""
    if random_weights:
        return 1e-3
    size = statistics.median(m.weight.std().item() for m in model.modules() if isinstance(m, nn.Linear))
    # Those moves add up over a layer's inputs, so the rate that suits a narrow model wrecks a wide one.
    return _rounded(size * (1e-3 if bits is None else 4e-3 * 3 ** (4 - max(bits, 2)) * min(96 / width(model), 1) ** 2))


def within_reach(rate: float, steps: int) -> float:
    """A rate that goes no further in a long run. Straight-through gradients are biased, and their drift adds up."""
    return _rounded(rate * min(_LONG_RUN / steps, 1))


def step_rate(steps: int) -> float:
    return _rounded(min(0.1 / max(steps, 1) ** 0.5, 0.0035))


@torch.no_grad()
def float_rate(model: nn.Module, reference: nn.Module, chunks: list[Tensor], steps: int) -> float:
    """It follows the error on ``chunks`` of images: a rate that mends a poor model would shake a good one."""
    with evaluating(model), evaluating(reference):
        errors = [Features().divergence(outputs(model, x.clone()), outputs(reference, x.clone())) for x in chunks]
    error = torch.cat(errors).mean().nan_to_num(1).clamp(_LEAST_ERROR, 1).item()
    return _rounded(_FLOAT_DRIFT * (error / steps) ** 0.5)


def code_rate(model: nn.Module, steps: int, batch: int) -> float:
    """For the weight whose steps are the median.

    Nearly every weight has a steady gradient, but would only oscillate at the edge of its bin. So a longer run goes no
    further. Adam moves by the gradient over its noise, which falls with the batch's root.
    """
    return _rounded(median_step(model) * min(_CODE_DRIFT / steps**0.5, _CODE_TRAVEL / batch**0.5 / steps))

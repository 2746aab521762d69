"""What acts on quantized weights and widths around each optimizer step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from lowvit.console import log
from lowvit.errors import check_range
from lowvit.quant.bitops import bitops, learned_widths, settle_widths
from lowvit.quant.layers import quantized_weights
from lowvit.quant.quantizer import MAX_BITS, MIN_LEARNED_BITS
from lowvit.stepping.coded_size import CodedSize
from lowvit.stepping.oscillation import Oscillation
from lowvit.stepping.regulariser import ramp, regularise


@dataclass(frozen=True)
class ConstraintOptions:
    reg: bool = False
    """Add the bin regulariser, from a quarter of the way through."""
    reg_weight: float = 0.01
    """The regulariser's weight at the end of its ramp."""
    track_oscillation: bool = True
    """Log the share of oscillating weights in each layer."""
    freeze_above: float | None = None
    """Freeze a weight whose oscillation frequency passes this, such as 0.02."""
    freeze_from: float = 0.5
    """The share of training after which weights may be frozen."""
    bitops_budget: float | None = None
    """Billions of BitOps an image that learned widths may use. Default: what --wbits and --abits use."""
    bitops_scaler: float | None = None
    """Weight of the squared excess over the budget, in billions. Default: 10 / budget^2."""
    settle_widths_at: float = 0.5
    """The share of training after which learned widths are rounded to the budget, and fixed."""

    def __post_init__(self) -> None:
        check_range(self, 0, 1, fields="freeze_above freeze_from settle_widths_at")
        check_range(self, 0, fields="reg_weight bitops_scaler")
        check_range(self, 1e-9, fields="bitops_budget")


def default_budget(model: nn.Module, budget: float | None) -> dict[str, float]:
    """The options that learned widths need."""
    budget = budget or bitops(model).item() / 1e9
    return {"bitops_budget": budget, "bitops_scaler": 10 / budget**2}


class Phase(NamedTuple):
    """What a step does. Steps of one phase differ only in the values of tensors."""

    regularises: bool = False
    learns_widths: bool = False
    settles_widths: bool = False
    freezes: bool = False


class Constraints:
    def __init__(
        self, model: nn.Module, options: ConstraintOptions, steps: int, first_step: int = 0, learns_widths: bool = True
    ) -> None:
        self.model, self.options, self.steps = model, options, steps
        self.widths = [width for width in learned_widths(model) if width.requires_grad]
        self.settle_step = (
            min(max(round(options.settle_widths_at * steps), first_step + 1), steps)
            if self.widths and learns_widths
            else 0
        )
        freezes = options.freeze_above is not None
        tracked = steps and (options.track_oscillation or freezes) and quantized_weights(model)
        self.oscillation = Oscillation(model, freezes) if tracked else None
        self.coded_size, self.phase, self.penalty = CodedSize(model), Phase(), torch.zeros(())
        self.strength = torch.zeros((), device=next(model.parameters()).device)

    def begin(self, step: int) -> Phase:
        o = self.options
        if strength := o.reg and o.reg_weight * ramp((step + 1) / self.steps):
            self.strength.fill_(strength)
        freezes = o.freeze_above is not None and step >= max(o.freeze_from * self.steps, self.settle_step)
        self.phase = Phase(bool(strength), step < self.settle_step, step + 1 == self.settle_step, freezes)
        return self.phase

    def add_gradients(self) -> None:
        """Add the terms that depend on parameters alone. Being equal on all ranks, they need no reduction."""
        o = self.options
        if self.phase.regularises:
            self.penalty = regularise(self.model, self.strength)
        if self.phase.learns_widths:
            assert o.bitops_budget is not None and o.bitops_scaler is not None
            excess = o.bitops_scaler * (bitops(self.model) / 1e9 - o.bitops_budget).relu() ** 2
            for width, gradient in zip(self.widths, torch.autograd.grad(excess, self.widths), strict=True):
                width.grad = gradient if width.grad is None else width.grad.add_(gradient)
        else:
            for width in self.widths:
                width.grad = None  # which optimizers skip

    @torch.no_grad()
    def after_update(self) -> None:
        o = self.options
        for width in self.widths:
            width.clamp_(MIN_LEARNED_BITS - 0.49, MAX_BITS + 0.49)
        if self.phase.settles_widths:
            assert o.bitops_budget is not None
            settle_widths(self.model, o.bitops_budget * 1e9)
            log.warning(
                "Widths are fixed at %.4g G BitOps, for a budget of %.4g.", bitops(self.model) / 1e9, o.bitops_budget
            )
        self.coded_size.hold()
        if self.oscillation:
            self.oscillation.update(o.freeze_above if self.phase.freezes else None)

    @torch.no_grad()
    def metrics(self) -> dict[str, float]:
        metrics = self.oscillation.shares() if self.oscillation else {}
        if self.options.reg:
            metrics["regulariser"] = self.penalty.item()
        if self.widths:
            metrics["gbitops"] = bitops(self.model).item() / 1e9
        return metrics

    def state_dict(self) -> dict[str, Any]:
        """By layer."""
        state = self.oscillation.state_dict() if self.oscillation else {}
        return state | {name: state.get(name, {}) | {"spread": t} for name, t in self.coded_size.spreads.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.oscillation:
            self.oscillation.load_state_dict(state)
        for name, spread in self.coded_size.spreads.items():
            spread.copy_(state[name]["spread"])

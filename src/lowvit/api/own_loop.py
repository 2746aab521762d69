"""What ``lowvit train`` adds to a plain loop, for a loop of one's own."""

from dataclasses import replace
from typing import Any

from torch import nn

from lowvit.errors import LowvitError
from lowvit.quant.bitops import learned_widths
from lowvit.quant.convert import plan_of
from lowvit.stepping.constraints import ConstraintOptions, Constraints, default_budget
from lowvit.stepping.optimizer import OptimizerOptions, parameter_groups
from lowvit.stepping.rates import learning_rate, step_rate
from lowvit.training.source_model import nominal_widths


def _quantized(model: nn.Module, steps: int) -> nn.Module:
    while isinstance(model, nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = next(model.children())
    if not plan_of(model):
        raise LowvitError("The model is not quantized. Call lowvit.quantize first.")
    if steps < 1:
        raise LowvitError(f"steps is the number of optimizer steps in all of training, and cannot be {steps}.")
    return model


def param_groups(
    model: nn.Module,
    steps: int,
    *,
    lr: float | None = None,
    step_lr: float | None = None,
    weight_decay: float = OptimizerOptions.weight_decay,
) -> list[dict[str, Any]]:
    """Groups for Adam or AdamW, with the peak rates that ``lowvit train --teacher`` takes for ``steps`` steps.

    ``lr`` is for weights, and ``step_lr`` for the quantizers' steps and offsets. Only weight matrices are decayed.
    """
    model = _quantized(model, steps)
    options = OptimizerOptions(lr=lr, step_lr=step_lr, weight_decay=weight_decay)
    lr = lr or learning_rate(model, min(filter(None, nominal_widths(model)), default=8), random_weights=False)
    groups = parameter_groups(model, replace(options, lr=lr, step_lr=step_lr or step_rate(steps)), [])
    for group in groups:
        group["lr"] = lr * group.pop("lr_scale")  # timm's schedulers would apply the scale a second time
    return groups


class Regulariser:
    """VVTQ's bin regulariser, with the tracking and freezing of weights that oscillate, over ``steps`` in all.

    ``weight`` is the regulariser's at the end of its ramp, or 0 for none. A weight whose oscillation frequency passes
    ``freeze_above`` is frozen, after the share ``freeze_from`` of training. Learned widths keep to ``bitops_budget``.
    """

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        *,
        weight: float = ConstraintOptions.reg_weight,
        freeze_above: float | None = None,
        freeze_from: float = ConstraintOptions.freeze_from,
        bitops_budget: float | None = None,
    ) -> None:
        model = _quantized(model, steps)
        if bitops_budget is not None and not learned_widths(model):
            raise LowvitError("bitops_budget does nothing unless quantize was given learn_widths.")
        options = ConstraintOptions(
            bool(weight), weight, freeze_above=freeze_above, freeze_from=freeze_from, bitops_budget=bitops_budget
        )
        budget: dict[str, Any] = default_budget(model, bitops_budget) if learned_widths(model) else {}
        self._constraints, self._step = Constraints(model, replace(options, **budget), steps), 0

    def _begin(self) -> None:
        self._constraints.begin(self._step)

    def add_gradients(self) -> None:
        """Call after the last ``backward`` of a step, and after any unscaling."""
        self._begin()
        self._constraints.add_gradients()

    def step(self) -> None:
        """Call after ``optimizer.step``."""
        self._begin()
        self._constraints.after_update()
        self._step += 1

    def metrics(self) -> dict[str, float]:
        """The penalty, and the shares of weights that are ``oscillating`` and ``frozen``."""
        return self._constraints.metrics()

    def state_dict(self) -> dict[str, Any]:
        options = self._constraints.options
        return {"step": self._step, "weights": self._constraints.state_dict(), "bitops_budget": options.bitops_budget}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own = self._constraints
        own.load_state_dict(state["weights"])
        if state["bitops_budget"]:  # its default follows the widths, which have moved since
            budget: dict[str, Any] = default_budget(own.model, state["bitops_budget"])
            own.options = replace(own.options, **budget)
        self._step = state["step"]

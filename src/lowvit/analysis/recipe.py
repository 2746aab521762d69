"""The options that another run needs in order to differ from this one in its widths alone."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from lowvit.calibration.pipeline import CalibrationOptions
from lowvit.calibration.planning import make_plan
from lowvit.errors import LowvitError
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings
from lowvit.quant.convert import Plan, plan_of
from lowvit.quant.mixing import mixers
from lowvit.quant.options import QuantOptions
from lowvit.quant.quantizer import Spec
from lowvit.training.idle_options import changed, refused_options

_LAYOUT = "wbits abits bits target weight_steps attention_steps input_steps offsets softmax act_unsigned".split()


def _layout(plan: Plan, is_placed: bool) -> dict[str, Any]:
    def form(operand: str, spec: Spec) -> Spec:
        return replace(spec, widths=0, bits=0 if operand == "weight" and is_placed else spec.bits)

    return {name: (p.peak, {op: form(op, spec) for op, spec in p.specs.items()}) for name, p in plan.items()}


def quantizer_options(stored: dict[str, Any], model: nn.Module, float_model: nn.Module) -> dict[str, Any]:
    """Those of a run's ``stored`` options that shape and calibrate its quantizers, where they are not the default."""
    given = {name: stored[name] for name in _LAYOUT}
    roles = {plan.role for plan in plan_of(model).values() if any(spec.by_token for spec in plan.specs.values())}
    if roles:  # auto might choose otherwise at other widths
        given["input_steps"] = "all" if "qkv" in roles else "token"
    quant = QuantOptions(**given, override=tuple(stored["override"]), exclude=tuple(stored["exclude"]))
    image = torch.zeros(1, *card_of(model).preprocessing.shape)
    mixings = {name: mixer.mixing for name, mixer in mixers(model).items()}
    again = make_plan(copy.deepcopy(float_model), image, quant, mixings)
    if _layout(again, bool(quant.bits)) != _layout(plan_of(model), bool(quant.bits)):
        raise LowvitError(
            f"This run kept the quantizers of {stored['model']}, so its own options would not make them again. "
            "Analyze the run that calibrated them, or leave --write-config out."
        )
    for name in given.keys() & refused_options(changed(quant)):
        del given[name]
    others = vars(ModelSettings()) | vars(CalibrationOptions())
    given |= {name: stored[name] for name in others}
    defaults = vars(QuantOptions()) | others
    return {name: value for name, value in given.items() if value not in (defaults.get(name), [])}

"""Parameter groups, and a timm optimizer over them."""

import inspect
import statistics
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import torch
from timm.optim import create_optimizer_v2, get_optimizer_info, list_optimizers
from torch import Tensor, nn

from lowvit.errors import LowvitError, check_range, first_line, suggestion
from lowvit.quant.entropy import block_weights, coded_embeddings
from lowvit.quant.layers import quantized_layers, quantized_weights
from lowvit.quant.quantizer import WeightQuantizer, quantizers

_FUSED = ("adam", "adamw", "sgd", "nesterov", "momentum")
_EMBEDDINGS = ("embed", "_token", "position_bias")
_WIDTH_RATE = 0.02  # in bits, at the schedule's peak
_NEW_CLASSIFIER_RATE = 1e-3
_MATRIX_SHARE = 0.5  # of a vector's rate


@dataclass(frozen=True)
class OptimizerOptions:
    opt: str = "adamw"
    """Any timm optimizer that needs no second derivatives."""
    lr: float | None = None
    """Peak learning rate. Default, for Adam and its kin: chosen from the widths and the weights."""
    float_lr: float | None = None
    """Peak learning rate of all that is not rounded, as a share of its size. Rows then learn gains, and each layer's
    --lr follows its steps. Default, without --lr: from the error of a model that learns from its float self."""
    step_lr: float | None = None
    """Peak learning rate of steps and offsets, which move by shares of a step. Default: from the run's length."""
    weight_decay: float = 1e-4
    """Decay of weight matrices. Embeddings, norms, biases, steps and offsets have none."""
    momentum: float = 0.9
    """Momentum of SGD, RMSprop and their kin."""
    opt_eps: float | None = None
    """The optimizer's epsilon."""
    opt_betas: tuple[float, float] | None = None
    """The optimizer's two betas."""
    clip_grad: float | None = None
    """Clip the norm of all gradients to this."""
    fixed_steps: bool = False
    """Keep steps and offsets as calibrated."""
    fixed_codes: bool | None = None
    """Keep the codes of the blocks' weights, whose rows then learn only gains. Default: where --float-lr is chosen,
    with --bits, or in a wide model that calibration rounded to 3 bits or more."""
    scale_step_grads: bool = False
    """Apply VVTQ's module-dependent scaling to the gradients of steps."""

    def __post_init__(self) -> None:
        check_range(self, 1e-12, fields="lr float_lr step_lr clip_grad")
        check_range(self, 0, fields="weight_decay momentum opt_eps")
        if (name := self.opt.lower().removeprefix("lookahead_")) not in list_optimizers():
            raise LowvitError(f"timm has no optimizer {self.opt!r}.{suggestion(self.opt, map(str, list_optimizers()))}")
        if get_optimizer_info(name).second_order:
            raise LowvitError(f"--opt {self.opt} needs second derivatives, which lowvit does not take. Choose another.")
        if self.lr is None and "adam" not in self.opt.lower():
            raise LowvitError(
                f"The default learning rate is made for Adam and its kin. Give --lr with --opt {self.opt}."
            )

    @property
    def learns_gains(self) -> bool:
        return bool(self.float_lr or self.fixed_codes)


def _undecayed(model: Any, name: str, parameter: nn.Parameter) -> bool:
    patterns = [*getattr(model, "no_weight_decay", set)()]
    patterns += [f"*{word}*" for word in getattr(model, "no_weight_decay_keywords", set)()]
    is_embedding = any(word in name.rpartition(".")[2] for word in _EMBEDDINGS)
    return parameter.ndim <= 1 or is_embedding or any(fnmatchcase(name, pattern) for pattern in patterns)


@torch.no_grad()
def _typical_steps(model: nn.Module) -> dict[Tensor, float]:
    """Of each quantized weight."""
    return {
        layer.weight: quantizer.grid(layer.weight).step.median().item()
        for layer, quantizer in quantized_weights(model).values()
    }


def median_step(model: nn.Module) -> float:
    """Among the quantized weights. Without any, no parameter takes a rate that is made from this."""
    return statistics.median(_typical_steps(model).values() or [1.0])


@torch.no_grad()
def _relative_rates(model: nn.Module, lr: float, float_lr: float) -> dict[Tensor, float]:
    """Adam moves every entry by about the rate, though one model's tensors differ in size a hundredfold."""
    sizes: dict[Tensor, float] = {p: p.square().mean().sqrt().item() for p in model.parameters()}
    usual = statistics.median(filter(None, sizes.values()))  # for a tensor of zeros
    rates = {p: float_lr * (size or usual) * (1 if p.ndim == 1 else _MATRIX_SHARE) for p, size in sizes.items()}
    middle = median_step(model)
    return rates | {weight: lr * step / middle for weight, step in _typical_steps(model).items()}


def parameter_groups(model: nn.Module, options: OptimizerOptions, new: list[str]) -> list[dict[str, Any]]:
    """Groups of the trainable parameters. ``lr_scale`` is each group's multiple of the scheduled rate.

    A model may supply groups of its own from a ``param_groups()`` method. ``new`` names untrained classifiers.
    """
    assert options.lr is not None
    settings: dict[nn.Parameter, dict[str, Any]] = {}
    rates = _relative_rates(model, options.lr, options.float_lr) if options.float_lr else {}
    for name, parameter in model.named_parameters():
        least = _NEW_CLASSIFIER_RATE if name.rpartition(".")[0] in new else 0
        settings[parameter] = {
            "lr_scale": max(rates.get(parameter, options.lr), least) / options.lr,
            "weight_decay": 0.0 if _undecayed(model, name, parameter) else options.weight_decay,
        }
    for group in model.param_groups() if callable(getattr(model, "param_groups", None)) else ():  # type: ignore[operator]
        own = {key: value for key, value in group.items() if key not in ("params", "lr")}
        for parameter in group["params"]:
            settings[parameter] |= own | ({"lr_scale": group["lr"] / options.lr} if "lr" in group else {})
    for quantizer in quantizers(model).values():
        gain_rate = options.float_lr if isinstance(quantizer, WeightQuantizer) else None
        # Coded weights' steps set their size, unless the weights move with them.
        is_fixed = options.fixed_steps or (quantizer.spec.coded and not options.learns_gains)
        for parameter in quantizer.parameters():
            rate = _WIDTH_RATE if parameter is quantizer.width else gain_rate or options.step_lr or options.lr
            settings[parameter] = {"lr_scale": rate / options.lr, "weight_decay": 0.0}
            if is_fixed and parameter is not quantizer.width:
                parameter.requires_grad_(False)
    groups: dict[object, dict[str, Any]] = {}
    kept = coded_embeddings(model)  # which would grow the file
    kept |= {layer.weight for layer in block_weights(model).values() if options.fixed_codes}
    for parameter, setting in settings.items():
        if parameter.requires_grad and parameter not in kept:
            # Relative rates come back from the checkpoint, so their groups must not depend on today's values.
            key = parameter if options.float_lr else repr(setting)
            groups.setdefault(key, setting | {"params": []})["params"].append(parameter)
    return list(groups.values())


def build_optimizer(groups: list[dict[str, Any]], options: OptimizerOptions) -> torch.optim.Optimizer:
    extra: dict[str, Any] = {"eps": options.opt_eps, "betas": options.opt_betas, "fused": options.opt in _FUSED or None}
    try:
        optimizer = create_optimizer_v2(
            groups,
            options.opt,
            options.lr,
            options.weight_decay,
            options.momentum,
            **{key: value for key, value in extra.items() if value is not None},
        )
    except (TypeError, ValueError, ImportError, AssertionError) as error:
        raise LowvitError(f"Could not build --opt {options.opt}: {first_line(error)}. Change the options.") from error
    if (
        options.momentum != OptimizerOptions.momentum
        and "momentum" not in inspect.signature(type(optimizer)).parameters
    ):
        raise LowvitError(f"--opt {options.opt} has no --momentum. Use --opt-betas.")
    return optimizer


def is_capturable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it can take its rates as tensors, and keeps all of its counts on the device."""
    return "capturable" in optimizer.defaults and bool(optimizer.defaults.get("fused"))


class StepGradientScaler:
    """VVTQ's module-dependent scaling: ``1/sqrt(hi * L1(W))`` for weights, ``1/(hi * sqrt(elements))`` otherwise."""

    def __init__(self, model: nn.Module, elements: dict[nn.Module, int]) -> None:
        self.model, self.elements = model, elements

    @torch.no_grad()
    def __call__(self) -> None:
        for layer in quantized_layers(self.model).values():
            for operand in layer.OPERANDS:
                quantizer = layer.quantizer(operand)
                if quantizer is None or quantizer.log_gain is None or quantizer.log_gain.grad is None:
                    continue
                hi = 2 ** (quantizer.bits() - int(quantizer.spec.signed)) - 1
                if operand == "weight":
                    sizes = layer.get_parameter("weight").abs().reshape(len(hi), -1).sum(1)
                    quantizer.log_gain.grad /= (hi * sizes).sqrt().clamp_min(1e-6)
                else:
                    quantizer.log_gain.grad /= hi * self.elements[quantizer] ** 0.5

"""The table of options that others leave nothing to do."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

from lowvit.data.augmenting import AugmentOptions
from lowvit.data.crops import CropOptions
from lowvit.data.mixup import MixupOptions
from lowvit.errors import flag
from lowvit.quant.options import Override
from lowvit.stepping.averaging import AveragingOptions
from lowvit.stepping.constraints import ConstraintOptions
from lowvit.stepping.optimizer import OptimizerOptions
from lowvit.stepping.schedule import ScheduleOptions
from lowvit.training.teachers import TeacherOptions

Given = Mapping[str, Any]  # the options that are not at their defaults


class Rule(NamedTuple):
    options: str
    is_idle: Callable[[Given], object]
    reason: str  # follows the option's flag
    is_error: bool = True  # or only a notice, so that one config serves with and without its cause


def _needs(options: str, any_of: str) -> Rule:
    reason = f"does nothing without {' or '.join(map(flag, any_of.split()))}"
    return Rule(options, lambda given: given.keys().isdisjoint(any_of.split()), reason)


def _for_schedules(options: str, schedules: str) -> Rule:
    reason = f"is for --sched {' or '.join(schedules.split())}"
    return Rule(options, lambda given: given.get("sched", ScheduleOptions.sched) not in schedules.split(), reason)


def _for_side(options: str, side: str) -> Rule:
    """Of the quantizers of weights (w) or activations (a)."""

    def stays_float(given: Given) -> bool:
        is_overridden = any(Override.parse(text).bits.get(side) for text in given.get("override", ()))
        return not (is_overridden or given.keys() & {"bits", f"{side}bits"})

    return Rule(options, stays_float, f"does nothing without --{side}bits")


def _lacks_epochs(given: Given) -> bool:
    return given.get("epochs") == 0


def _is_quantized(given: Given) -> bool:
    return bool(given.keys() & {"bits", "wbits", "abits"})


def _ignores_labels(given: Given) -> bool:
    return (_is_quantized(given) or "teacher" in given or "labels" in given) and "task_loss_weight" not in given


_FEEDING = TeacherOptions, CropOptions, AugmentOptions, MixupOptions
_STEPPING = OptimizerOptions, ScheduleOptions, ConstraintOptions, AveragingOptions
_OF_STEPS = " ".join({f.name for group in (*_FEEDING, *_STEPPING) for f in fields(group)} - {"epochs", "teacher"})
_OF_LOOP = "batch_size grad_accum_steps compile exact_gradients save_every log_every preview_every keep_every"
_RULES = (
    _needs("calib calib_images calib_steps rotate mix step_lr fixed_steps scale_step_grads", "wbits abits"),
    _needs("float_lr feature_weight", "wbits abits"),
    _needs("reg freeze_above fixed_codes exact_gradients", "wbits bits"),
    _needs("reg_weight", "reg"),
    _needs("trust_code", "teacher"),
    _needs("freeze_from", "freeze_above"),
    _needs("bitops_budget bitops_scaler settle_widths_at", "learn_widths"),
    _needs("temperature task_loss_weight", "wbits abits teacher labels"),
    _needs("lr_noise_pct lr_noise_std", "lr_noise"),
    _needs("warmup_lr warmup_prefix", "warmup_epochs"),
    _needs("mixup_prob mixup_switch_prob mixup_mode mixup_off_epoch", "mixup cutmix cutmix_minmax"),
    _needs("model_ema_decay model_ema_warmup", "model_ema"),
    _for_side("weight_steps", "w"),
    _for_side("attention_steps input_steps offsets softmax act_unsigned", "a"),
    _for_schedules("decay_epochs", "step wsd rsqrt linear"),
    _for_schedules("decay_milestones", "multistep piecewise"),
    _for_schedules("decay_factors", "piecewise"),
    _for_schedules("decay_rate", "step multistep plateau poly"),
    _for_schedules("patience_epochs", "plateau"),
    _for_schedules("lr_cycle_limit lr_cycle_mul lr_cycle_decay", "cosine tanh poly"),
    _for_schedules("lr_k_decay", "cosine poly"),
    _needs("lr_cycle_mul lr_cycle_decay", "lr_cycle_limit"),
    Rule("exact_gradients", lambda given: given.get("compile") is False, "does nothing with --no-compile"),
    Rule(
        "color_jitter",
        lambda given: "3a" not in given.get("aa", "3a"),
        "is turned off by timm beside --aa. Give one of them",
    ),
    Rule("smoothing", _ignores_labels, "is for the true labels, which a teacher replaces. Add --task-loss-weight"),
    Rule(f"{_OF_STEPS} {_OF_LOOP} val_interval classifier_only drop drop_path", _lacks_epochs, "--epochs 0", False),
    # A teacher still scores a float model on unlabelled images.
    Rule("teacher", lambda given: _lacks_epochs(given) and _is_quantized(given), "--epochs 0", False),
    Rule("step_lr scale_step_grads", lambda given: "fixed_steps" in given, "--fixed-steps", False),
    Rule("drop drop_path", lambda given: "classifier_only" in given, "--classifier-only", False),
)


def changed(*groups: Any) -> dict[str, Any]:
    """The fields of these dataclasses that are not at their defaults."""
    return {f.name: value for group in groups for f in fields(group) if (value := getattr(group, f.name)) != f.default}


def idle_options(given: Given) -> dict[str, Rule]:
    """Each option that would do nothing, whether it is given or not, with the first rule that says so."""
    return {name: rule for rule in reversed(_RULES) if rule.is_idle(given) for name in rule.options.split()}


def refused_options(given: Given) -> dict[str, str]:
    """Those that are an error, with its message."""
    return {name: f"{flag(name)} {rule.reason}." for name, rule in idle_options(given).items() if rule.is_error}

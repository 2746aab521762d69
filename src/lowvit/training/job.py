"""Everything that ``lowvit train`` was asked, as one flat set of options."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, get_type_hints

from lowvit.calibration.pipeline import CalibrationOptions
from lowvit.console import log
from lowvit.data.augmenting import AugmentOptions
from lowvit.data.crops import CropOptions
from lowvit.data.mixup import MixupOptions
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, check_range, flag
from lowvit.options import options_from
from lowvit.paths import moved_along
from lowvit.quant.options import QuantOptions
from lowvit.stepping.averaging import AveragingOptions
from lowvit.stepping.constraints import ConstraintOptions
from lowvit.stepping.optimizer import OptimizerOptions
from lowvit.stepping.schedule import ScheduleOptions
from lowvit.training.run.state import RunState
from lowvit.training.source_model import ModelOptions
from lowvit.training.teachers import TeacherOptions

# Options that leave the result alone, up to rounding, and so may change when a run resumes.
_FREE = (
    "out resume data val_data image_root labels workers skip_unreadable download compile grad_accum_steps "
    "exact_gradients save_every log_every preview_every keep_every trust_code label_column label_separator merge_rows "
    "val_interval"
)
_MODELS = ("model", "teacher", "finetune", "checkpoint", "classes")  # each a name or a path
_MIXES = ("mixup", "cutmix", "cutmix_minmax")
# Options that do nothing unless one of some others is given.
_NEEDS = {
    "calib calib_images calib_steps rotate mix step_lr fixed_steps scale_step_grads": ("wbits", "abits"),
    "float_lr feature_weight": ("wbits", "abits"),
    "reg freeze_above fixed_codes exact_gradients": ("wbits", "bits"),
    "reg_weight": ("reg",),
    "trust_code": ("teacher",),
    "freeze_from": ("freeze_above",),
    "bitops_budget bitops_scaler settle_widths_at": ("learn_widths",),
    "temperature task_loss_weight": ("wbits", "abits", "teacher", "labels"),
    "lr_noise_pct lr_noise_std": ("lr_noise",),
    "warmup_lr warmup_prefix": ("warmup_epochs",),
    "lr_cycle_mul lr_cycle_decay": ("lr_cycle_limit",),
    "mixup_prob mixup_switch_prob mixup_mode mixup_off_epoch": _MIXES,
    "model_ema_decay model_ema_warmup": ("model_ema",),
}
# Options that another leaves nothing to do. That is only a notice, so that one config serves with and without it.
_IDLE_WITH = {"fixed_steps": "step_lr scale_step_grads", "classifier_only": "drop drop_path"}
_FOR_STEPS = (
    "batch_size grad_accum_steps compile exact_gradients save_every log_every preview_every keep_every "
    "val_interval classifier_only drop drop_path"
)


@dataclass(frozen=True)
class RunOptions:
    out: Path
    """The run's folder."""
    batch_size: int | None = None
    """Crops in an optimizer step, over all ranks. Default: 32 on a CPU (64 for tiny images), 128 on a GPU."""
    grad_accum_steps: int | None = None
    """Split each rank's share of a batch into this many passes, to save memory. Default: as few as fit a GPU."""
    seed: int = 0
    """Seed for new weights, calibration, data order, crops and dropout."""
    compile: bool | None = None
    """Compile the blocks. Default: when the run is long enough to repay it."""
    resume: Literal["auto", "must"] | None = None
    """Continue the run in --out: auto starts one if there is none, must fails instead."""
    start_epoch: int = 0
    """Begin this far into the schedule, as when --model was trained elsewhere up to there."""
    val_interval: int | None = None
    """Validate and save after this many epochs. Default: 1, or more where that would take much of a long run."""
    save_every: int | None = None
    """Also save after this many samples."""
    log_every: int | None = None
    """Log metrics after this many samples. Default: 20 batches, or less in short runs."""
    preview_every: int | None = None
    """Save a picture of the batch after this many samples."""
    keep_every: int | None = None
    """Keep a snapshot of the model after this many epochs."""
    exact_gradients: bool = False
    """Keep backward products in float32. By default, compiled blocks on a CPU round gradients to int8 or bf16."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="batch_size grad_accum_steps val_interval")
        check_range(self, 1, fields="save_every log_every preview_every keep_every")
        check_range(self, 0, 2**32 - 1, fields="seed start_epoch")


def _plain(value: Any) -> Any:
    if isinstance(value, Path):
        return str(value.resolve())
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _changed(*groups: Any) -> list[str]:
    """The options that are not at their defaults."""
    return [f.name for group in groups for f in fields(group) if getattr(group, f.name) != f.default]


@dataclass(frozen=True)
class Resolved:
    """The options that have no default until the model and the data are known."""

    batch_size: int
    num_crops: int
    lr: float
    feature_weight: float


@dataclass(frozen=True)
class Job:
    model: ModelOptions
    data: DataOptions
    run: RunOptions
    quant: QuantOptions
    calibration: CalibrationOptions
    teaching: TeacherOptions
    crop: CropOptions
    optimizer: OptimizerOptions
    schedule: ScheduleOptions
    constraints: ConstraintOptions
    augment: AugmentOptions
    mixup: MixupOptions
    averaging: AveragingOptions

    def __post_init__(self) -> None:
        changed = set(_changed(*vars(self).values()))
        for names, needed in _NEEDS.items():
            for name in changed.intersection(names.split()):
                if changed.isdisjoint(needed):
                    raise LowvitError(f"{flag(name)} does nothing without {' or '.join(map(flag, needed))}.")
        if self.teaching.labels and self.crop != CropOptions():
            raise LowvitError("--labels fixes the crops. Give --min-area and --hflip to `lowvit label`.")
        changes = vars(self.augment) | {name: getattr(self.mixup, name) for name in _MIXES}
        if self.teaching.labels and (unfit := [name for name, value in changes.items() if value]):
            raise LowvitError(
                f"Stored labels were made without {' and '.join(map(flag, unfit))}, and would not fit the changed "
                "crops. Give --teacher in place of --labels."
            )
        if self.teaching.smoothing and not (self.is_supervised or self.teaching.task_loss_weight):
            raise LowvitError("--smoothing is for the true labels, which a teacher replaces. Add --task-loss-weight.")
        if (self.run.keep_every or 0) % (self.run.val_interval or 1):
            raise LowvitError("Snapshots are kept after a validation. Make --keep-every a multiple of --val-interval.")
        if self.model.act_layer and self.quant.active and not self.teaching.given:
            raise LowvitError("--act-layer changes the float model, so it cannot teach. Add --teacher MODEL.")
        if self.optimizer.fixed_codes and self.steers_codes:
            raise LowvitError("--reg, --freeze-above and --learn-widths act on codes. Leave --fixed-codes out.")
        if self.quant.learn_widths != "none" and not self.schedule.epochs:
            raise LowvitError("--learn-widths needs training. Raise --epochs, or choose widths with `lowvit analyze`.")

    @property
    def is_supervised(self) -> bool:
        """Whether the model learns from the true labels alone."""
        return not (self.quant.active or self.teaching.given)

    @property
    def copies_float(self) -> bool:
        """Whether a quantized model learns from its float self alone."""
        return self.quant.active and not (self.teaching.given or self.teaching.task_loss_weight)

    @property
    def steers_codes(self) -> bool:
        return self.constraints.reg or self.constraints.freeze_above is not None or self.quant.learn_widths != "none"

    @classmethod
    def of(cls, options: dict[str, Any]) -> "Job":
        """From plain values by option name. An option that is absent or None takes its default."""
        return cls(*options_from("train", options, *get_type_hints(cls).values()))

    def check_new(self) -> None:
        """Checks for a new run alone: one of format version 1 may have begun with such options, and still resumes."""
        self.schedule.check_new()
        for message in self.quant.without_effect().values():
            raise LowvitError(message)
        if self.run.exact_gradients and self.run.compile is False:  # but a run whose compiling failed resumes so
            raise LowvitError("--exact-gradients does nothing with --no-compile, where they are always exact.")
        if self.model.classifier_only and self.quant.learn_widths != "none":
            raise LowvitError("--classifier-only freezes the widths that --learn-widths would train. Give one of them.")
        for cause, names in self._idle().items():
            if names:
                log.warning("With %s, these have no effect: %s.", cause, ", ".join(map(flag, names)))

    def _idle(self) -> dict[str, list[str]]:
        """Under a flag, the options that it leaves nothing to do."""
        changed = _changed(*vars(self).values())
        if self.schedule.epochs:
            given = {cause: names.split() for cause, names in _IDLE_WITH.items() if cause in changed}
            return {flag(cause): [name for name in names if name in changed] for cause, names in given.items()}
        groups: tuple = self.teaching, self.crop, self.augment, self.mixup
        groups += self.optimizer, self.schedule, self.constraints, self.averaging
        # A teacher still scores a float model on unlabelled images.
        idle = {*_changed(*groups), *_FOR_STEPS.split()} - {"epochs", *["teacher"] * (not self.quant.active)}
        return {"--epochs 0": [name for name in changed if name in idle]}

    def flat(self) -> dict[str, Any]:
        """Plain values by option name, with paths made absolute."""
        values = {name: _plain(value) for group in vars(self).values() for name, value in vars(group).items()}
        paths = {name: Path(values[name]) for name in _MODELS if values[name]}
        return values | {name: _plain(path) for name, path in paths.items() if path.exists()}

    def filled(self, values: dict[str, Any]) -> "Job":
        """With ``values`` in the options that were left unset."""
        groups = {}
        for key, group in vars(self).items():
            unset = [name for name, value in vars(group).items() if value is None]
            groups[key] = replace(group, **{name: values[name] for name in unset if name in values})
        return Job(**groups)

    def resolved(self) -> Resolved:
        """Of a job that has been ``filled``."""
        batch, crops, lr = self.run.batch_size, self.teaching.num_crops, self.optimizer.lr
        assert batch and crops and lr
        return Resolved(batch, crops, lr, self.teaching.feature_weight or 0.0)  # a float run has no features to match

    def _earlier(self, name: str, state: RunState) -> Any:
        """An option that is newer than the run had its default."""
        defaults = (_plain(f.default) for group in vars(self).values() for f in fields(group) if f.name == name)
        return state.options.get(name, next(defaults))

    def _agrees(self, name: str, value: Any, state: RunState) -> bool:
        earlier = self._earlier(name, state)
        if name in _FREE.split() or value == earlier or (value is None and name in state.chosen):
            return True
        if name not in _MODELS or not (value and earlier):
            return False
        if name == "teacher" and state.teacher_digest:  # it is known by its weights
            return True
        return Path(value).resolve() in (Path(earlier), moved_along(earlier, state.options["out"], self.run.out))

    def check_continues(self, state: RunState) -> None:
        """Fail unless this asks for the run that left ``state``."""
        differences = [
            f"{flag(name)} was {self._earlier(name, state)} and is now {value}"
            for name, value in self.flat().items()
            if not self._agrees(name, value, state)
        ]
        if differences:
            raise LowvitError(
                f"The run in {self.run.out} has other options: {'; '.join(differences)}. Resume with its "
                "config.yaml, or choose another --out."
            )

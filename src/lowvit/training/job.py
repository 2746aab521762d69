"""Everything that ``lowvit train`` was asked, as one flat set of options."""

from collections import defaultdict
from dataclasses import MISSING, dataclass, fields, replace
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
from lowvit.quant.options import QuantOptions
from lowvit.stepping.averaging import AveragingOptions
from lowvit.stepping.constraints import ConstraintOptions
from lowvit.stepping.optimizer import OptimizerOptions
from lowvit.stepping.schedule import ScheduleOptions
from lowvit.training.idle_options import changed, idle_options, refused_options
from lowvit.training.source_model import ModelOptions
from lowvit.training.teachers import TeacherOptions

MODELS = ("model", "teacher", "finetune", "checkpoint", "classes")  # options that are a name or a path
_MIXES = ("mixup", "cutmix", "cutmix_minmax")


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
        if self.teaching.labels and self.crop != CropOptions():
            raise LowvitError("--labels fixes the crops. Give --min-area and --hflip to `lowvit label`.")
        changes = vars(self.augment) | {name: getattr(self.mixup, name) for name in _MIXES}
        if self.teaching.labels and (unfit := [name for name, value in changes.items() if value]):
            raise LowvitError(
                f"Stored labels were made without {' and '.join(map(flag, unfit))}, and would not fit the changed "
                "crops. Give --teacher in place of --labels."
            )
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

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """As plain values, of the options that have one."""
        own = (field for group in get_type_hints(cls).values() for field in fields(group))
        return {field.name: _plain(field.default) for field in own if field.default is not MISSING}

    def check_new(self) -> None:
        """Checks for a new run. One that has begun goes on with whatever options it has."""
        check_range(self.schedule, 0, fields="decay_milestones decay_factors lr_cycle_decay")
        check_range(self.schedule, 0, 1, fields="lr_noise")
        if self.model.classifier_only and self.quant.learn_widths != "none":
            raise LowvitError("--classifier-only freezes the widths that --learn-widths would train. Give one of them.")
        given = changed(*vars(self).values())
        refused, idle, notices = refused_options(given), idle_options(given), defaultdict(list)
        for name in filter(idle.__contains__, given):
            if name in refused:
                raise LowvitError(refused[name])
            notices[idle[name].reason].append(flag(name))
        for cause, flags in notices.items():
            log.warning("With %s, these have no effect: %s.", cause, ", ".join(flags))

    def flat(self) -> dict[str, Any]:
        """Plain values by option name, with paths made absolute."""
        values = {name: _plain(value) for group in vars(self).values() for name, value in vars(group).items()}
        paths = {name: Path(values[name]) for name in MODELS if values[name]}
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

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from lowvit import devices, distributed
from lowvit.analysis.size import size_in_words
from lowvit.analysis.verdict import run_chance_in_words, run_drop_in_words, training_in_words
from lowvit.calibration.pipeline import CalibrationOptions
from lowvit.cli.config import GENERAL, Config, section
from lowvit.cli.launch import Processes, on_ranks
from lowvit.cli.next_command import data_flags, print_next
from lowvit.cli.tables import print_table, print_widths
from lowvit.data.augmenting import AugmentOptions
from lowvit.data.crops import CropOptions
from lowvit.data.mixup import MixupOptions
from lowvit.data.sources.options import DataOptions
from lowvit.errors import FELL_SHORT, printable
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.paths import PACKED
from lowvit.quant.convert import plan_of
from lowvit.quant.options import QuantOptions
from lowvit.stepping.averaging import AveragingOptions
from lowvit.stepping.constraints import ConstraintOptions
from lowvit.stepping.optimizer import OptimizerOptions
from lowvit.stepping.schedule import ScheduleOptions
from lowvit.tasks.table import task_named
from lowvit.training.job import Job, RunOptions
from lowvit.training.run.state import Summary, chosen_score
from lowvit.training.source_model import ModelOptions, with_own_widths
from lowvit.training.teachers import TeacherOptions
from lowvit.training.train import train


def _print_scores(summary: Summary, quantized: bool) -> None:
    scores: Any = summary["scores"]
    titles = {
        "reference": "float" if summary["reference_is_float"] else "given",
        "start": "calibrated" if quantized else "start",
        **({"last": "last", "best": "best"} if summary["steps"] else {}),
    }
    task = task_named(summary["task"])
    columns = task.shown(min(scores.values(), key=len), brief=True)  # an old run began with fewer
    print_table(
        ["Model", *(column.title for column in columns.values()), "Step"],
        [
            (title, *(column.show(scores[key][name]) for name, column in columns.items()), scores[key].get("step", ""))
            for key, title in titles.items()
            if key in scores
        ],
    )
    if not (task.classifies or summary["labelled"]):
        print(f"These figures compare the outputs with the {titles['reference']} model's.")
    elif not summary["labelled"]:
        print("The images have no labels, so these figures are agreement with the teacher's top class.")


def print_summary(summary: Summary, run: Path, data: DataOptions) -> int | None:
    """Returns a status, if the run is no better than a guess."""
    model = load(run)
    quantized = bool(plan_of(model))
    _print_scores(summary, quantized)
    if setback := training_in_words(summary, "calibrated start" if quantized else "start"):
        print(f"{setback} Try more images, or lower the rates in its config.yaml.")
    chance = run_chance_in_words(summary, len(card_of(model).classes))
    remark = task_named(summary["task"]).remark(chosen_score(summary), card_of(model))
    print("\nThe best checkpoint:" if summary["steps"] else "")
    print(*map(printable, filter(None, (size_in_words(model), run_drop_in_words(summary), remark, chance))), sep="\n")
    if chance:
        print_next("report", run)
        return FELL_SHORT
    if quantized:
        print_next("export", run, "--out", run / PACKED)
    else:
        folder = run.with_name(f"{run.name}-quantized") if run.name not in ("", "..") else run / "quantized"
        print_next("quantize", run, *data_flags(vars(data)), "--out", folder)
    return None


def train_and_print(job: Job, show_widths: bool) -> int | None:
    # Not while calibrating, where keeping what is freed would raise the peak by a gigabyte.
    summary = train(job, devices.current(), before_steps=devices.keep_freed_memory)
    if distributed.rank() != 0:
        return None
    if show_widths:
        print_widths(load(job.run.out))
    return print_summary(summary, job.run.out, job.data)


def command(
    *,
    model: Annotated[ModelOptions, section("Model", 0)],
    data: Annotated[DataOptions, section("Data", 1)],
    run: Annotated[RunOptions, section("Run", 2)],
    quant: Annotated[QuantOptions, section("Quantizers", 3)] = QuantOptions(),
    calibration: Annotated[CalibrationOptions, section("Calibration", 4)] = CalibrationOptions(),
    teaching: Annotated[TeacherOptions, section("Distillation", 5)] = TeacherOptions(),
    crop: Annotated[CropOptions, section("Crops", 6)] = CropOptions(),
    augment: Annotated[AugmentOptions, section("Augmentation", 6)] = AugmentOptions(),
    mixup: Annotated[MixupOptions, section("Mixup and cutmix", 6)] = MixupOptions(),
    schedule: Annotated[ScheduleOptions, section("Schedule", 7)] = ScheduleOptions(),
    optimizer: Annotated[OptimizerOptions, section("Optimizer", 8)] = OptimizerOptions(),
    averaging: Annotated[AveragingOptions, section("Averaging", 8)] = AveragingOptions(),
    constraints: Annotated[ConstraintOptions, section("Oscillation and learned widths", 9)] = ConstraintOptions(),
    show_widths: Annotated[bool, Parameter(group=GENERAL, help="End with each layer's widths and BitOps.")] = False,
    nproc: Processes = 1,
    config: Config = None,
) -> int | None:
    """Train a quantized model at its size. A float one is quantized to the given widths first, or else tuned in float.

    Example: lowvit train --model run --data photos --epochs 50 --out trained
    """
    quant, stepping = with_own_widths(model.model, quant), (optimizer, schedule, constraints)
    job = Job(model, data, run, quant, calibration, teaching, crop, *stepping, augment, mixup, averaging)
    return on_ranks(nproc, lambda: train_and_print(job, show_widths))

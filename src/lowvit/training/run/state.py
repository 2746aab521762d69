"""What a run's last checkpoint holds beside the model, and the summary that is made from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from lowvit import files
from lowvit.checkpoint.container import ModelFile
from lowvit.errors import LowvitError, some
from lowvit.paths import LAST
from lowvit.tasks.drop import Drop, drop_in
from lowvit.tasks.table import task_named
from lowvit.tasks.task import Score, Task
from lowvit.training.run.migration import migrated


class Summary(TypedDict):
    version: int
    steps: int
    epoch_steps: int
    step: int
    seconds: float
    labelled: bool
    reference_is_float: bool
    scores: dict[str, Score]  # under reference, start, last and best
    task: NotRequired[str]  # classes, if absent
    ranks_by_divergence: NotRequired[bool]
    int8: NotRequired[Score | None]


def chosen_score(summary: Summary) -> Score:
    """That of the checkpoint which the run stands for."""
    return summary["scores"].get("best", summary["scores"]["last"])


def headline_drop(score: Score, other: Score, task: Task) -> Drop | None:
    """Between two checkpoints. Their answers are not kept, so the error treats them as independent and errs high."""
    errors = []
    for each in score, other:
        if drop := drop_in(each):
            errors.append(drop.error)
        elif task.classifies:  # that of a share of the images, and at least one image's worth
            spread = abs(each[task.headline] * (100 - each[task.headline]))
            errors.append(max(math.sqrt(spread / each["images"]), 100 / each["images"]))
        else:
            return None
    return Drop(other[task.headline] - score[task.headline], math.hypot(*errors))


def is_worse(score: Score, other: Score, summary: Summary) -> bool:
    task = task_named(summary.get("task", "classes"))
    if summary.get("ranks_by_divergence") and task.divergence_score in score:
        drop = headline_drop(score, other, task) if summary["labelled"] and task.classifies else None
        if drop is None or drop.is_within_noise:  # or else the true labels have spoken clearly
            return score[task.divergence_score] > other[task.divergence_score]
    return score[task.headline] < other[task.headline]


def keeps_up(score: Score, peak: Score, summary: Summary) -> bool:
    """A count of right answers is noisy, so a later checkpoint wins if it is within one standard error."""
    task = task_named(summary["task"])
    drop = None if summary["ranks_by_divergence"] else headline_drop(score, peak, task)
    return not is_worse(score, peak, summary) or (drop is not None and drop.size < drop.error)


def check_scores(scores: dict[str, Score], task: str, source: Path) -> None:
    for name, score in scores.items():
        needed = {task_named(task).headline, "images", *(["step"] * (name != "reference"))}
        lists = {key: value for key, value in score.items() if not isinstance(value, int | float)}
        files.typed(
            source, lists, dict[Literal["class_top1", "class_lost", "class_gained", "class_iou"], list[float | None]]
        )
        if missing := needed - score.keys():
            raise LowvitError(f"Could not read {source}: its {name} score lacks {some(missing)}. Restore the file.")


@dataclass
class RunState:
    options: dict[str, Any]
    chosen: dict[str, Any]  # the options that lowvit picked
    fingerprint: str  # of the training images
    labels: str | None  # the identity of the stored labels
    new_classifier: bool
    labelled: bool  # whether the validation images are
    reference_is_float: bool
    step: Annotated[int, Meta(ge=0)]  # optimizer steps done
    scores: dict[str, Score]
    validation_fingerprint: str | None
    teacher_digest: str | None
    true_labels: str | None  # their digest, since a table's may change while its images do not
    task: str
    ranks_by_divergence: bool  # which is far steadier than top-1, but only fair to a model that copies another
    held_back: Annotated[int, Meta(ge=0)]  # training images that select the best checkpoint
    selects_on_validation: bool = False
    peak: Score | None = None  # the highest score on the held-back images
    in_eval_mode: bool = False  # whether the model trains without dropout, and with BatchNorm's statistics fixed
    int8: Score | None = None  # of the rival, with its bytes and float_bytes, in a run of lowvit quantize
    seconds: float = 0.0
    epoch_seconds: float = 0.0
    stepper: dict[str, Any] | None = None


def read_last(run: Path) -> tuple[ModelFile, RunState]:
    """A run's last checkpoint, and its state."""
    with files.reading(path := run / LAST, KeyError, TypeError):
        file, stored = migrated(ModelFile.read(path))
    state = files.typed(path, stored, RunState)
    check_scores(state.scores, state.task, path)
    return file, state


def read_state(run: Path) -> RunState:
    return read_last(run)[1]

"""A run goes on only with the options, the images and the teachers that it began with."""

from pathlib import Path
from typing import Any

from torch import nn

from lowvit import distributed
from lowvit.data.labels.opening import Labels, identity
from lowvit.data.sources import listing
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, flag
from lowvit.paths import moved_along
from lowvit.training.job import MODELS, Job
from lowvit.training.run.digest import labels_digest, model_digest
from lowvit.training.run.state import RunState

# Options that leave the result alone, up to rounding, and so may change.
_FREE = (
    "out resume data val_data image_root labels workers skip_unreadable download compile grad_accum_steps "
    "exact_gradients save_every log_every preview_every keep_every trust_code label_column label_separator merge_rows "
    "val_interval"
)


def _agrees(name: str, value: Any, state: RunState, run: Path) -> bool:
    earlier = state.options[name]
    if name in _FREE.split() or value == earlier or (value is None and name in state.chosen):
        return True
    if name not in MODELS or not (value and earlier):
        return False
    if name == "teacher" and state.teacher_digest:  # it is known by its weights
        return True
    return Path(value).resolve() in (Path(earlier), moved_along(earlier, state.options["out"], run))


def continued(job: Job, state: RunState) -> Job:
    """``job`` with the defaults that its run chose. Fails unless it asks for that run."""
    differences = [
        f"{flag(name)} was {state.options[name]} and is now {value}"
        for name, value in job.flat().items()
        if not _agrees(name, value, state, job.run.out)
    ]
    if differences:
        raise LowvitError(
            f"The run in {job.run.out} has other options: {'; '.join(differences)}. Resume with its "
            "config.yaml, or choose another --out."
        )
    return job.filled(state.chosen)


def check_images(job: Job, state: RunState, training: ImageSet, validation: ImageSet) -> None:
    state.validation_fingerprint = state.validation_fingerprint or validation.fingerprint()
    for split, images, fingerprint in (
        ("training", training, state.fingerprint),
        ("validation", validation, state.validation_fingerprint),
    ):
        if images.fingerprint() != fingerprint:
            raise LowvitError(
                f"The {split} images have changed since {job.run.out} began. Restore them, or start a new run."
            )
    if distributed.rank() == 0 and not (job.run.out / listing.FILE).exists():
        apart = {} if validation.source is training.source else {"validation": validation}
        listing.write(job.run.out, {"training": training} | apart)


def check_true_labels(job: Job, state: RunState, *splits: ImageSet) -> None:
    if len({state.true_labels, labels_digest(*splits)} - {None}) > 1:
        raise LowvitError(
            f"The images' labels have changed since {job.run.out} began. Restore them, or start a new run."
        )


def check_teachers(
    job: Job, state: RunState, labels: Labels | None, teacher: nn.Module | None, training: ImageSet
) -> None:
    if state.labels != (labels and identity(labels, training)):
        raise LowvitError(f"--labels differs from what {job.run.out} began with. Resume with its config.yaml.")
    if teacher is not None:
        digest = model_digest(teacher)
        if state.teacher_digest not in (None, digest):
            raise LowvitError(
                f"--teacher {job.teaching.teacher} is not the model that {job.run.out} began with. Give that one, or "
                "start a new run."
            )
        state.teacher_digest = digest

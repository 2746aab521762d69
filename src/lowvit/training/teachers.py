"""What a model learns from: stored labels, a live teacher, its float self, or the true labels."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from lowvit.data.labels.codecs import LabelType
from lowvit.data.labels.opening import Labels, open_labels
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, check_range
from lowvit.loading import open_model
from lowvit.models.card import card_of
from lowvit.training.evaluation import check_comparable


@dataclass(frozen=True)
class TeacherOptions:
    labels: Path | None = None
    """Distil from this label store or FKD folder."""
    teacher: str | None = None
    """Distil from this MODEL, run beside the student. With neither, a quantized model learns from its float self,
    and a float one from the images' labels."""
    trust_code: bool = False
    """Open a --teacher that is a C export of an earlier release, which runs the code in its folder."""
    label_type: LabelType | None = None
    """Decode --labels as this type. Default: what the store or the files' shape says."""
    num_crops: int | None = None
    """Crops from each decoded image. Default: up to 4 with --labels, otherwise 1."""
    temperature: float | None = None
    """Soften a live teacher and the student by this. Default: 1, or that of --labels."""
    feature_weight: float | None = None
    """Weight of matching the float model's final features. Default: 1 when it is the teacher, otherwise 0."""
    task_loss_weight: float = 0.0
    """The true labels' share of the loss, from 0 to 1. The teacher has the rest."""
    smoothing: float = 0.0
    """Smooth the true labels by this, such as 0.1."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="num_crops")
        check_range(self, 0.01, fields="temperature")
        check_range(self, 0, fields="feature_weight")
        check_range(self, 0, 1, fields="task_loss_weight smoothing")
        if self.labels and self.teacher:
            raise LowvitError("--labels and --teacher are two sources of the same thing. Give one.")
        if self.label_type and not self.labels:
            raise LowvitError("--label-type needs --labels.")

    @property
    def given(self) -> bool:
        """Whether the user named something to distil from."""
        return bool(self.labels or self.teacher)


def open_teachers(
    options: TeacherOptions, images: ImageSet, student: nn.Module, device: torch.device
) -> tuple[Labels | None, nn.Module | None]:
    """The stored labels or the live teacher that the user named."""
    if options.labels:
        labels = open_labels(options.labels, images, card_of(student), options.label_type)
        if (options.num_crops or 1) > labels.crops:
            raise LowvitError(f"--num-crops {options.num_crops} is more than the {labels.crops} in {options.labels}.")
        if options.temperature not in (None, labels.temperature):
            raise LowvitError(
                f"{options.labels} was made at temperature {labels.temperature}. Leave --temperature out."
            )
        return labels, None
    if options.teacher:
        teacher = open_model(options.teacher, trust_code=options.trust_code)
        check_comparable(teacher, options.teacher, student)
        return None, teacher.to(device)
    return None, None

"""The loss: distillation from stored labels or a live teacher, or plain cross-entropy."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.data.labels.codecs import LabelType
from lowvit.errors import LowvitError, check_range
from lowvit.models.card import Normalize, card_of


@dataclass(frozen=True)
class TeacherOptions:
    labels: Path | None = None
    """Distil from this label store or FKD folder."""
    teacher: str | None = None
    """Distil from this MODEL, run beside the student. With neither, a quantized model learns from its float self,
    and a float one from the class folders."""
    label_type: LabelType | None = None
    """Decode --labels as this type. Default: what the store or the files' shape says."""
    num_crops: int | None = None
    """Crops from each decoded image. Default: up to 4 with --labels, otherwise 1."""
    temperature: float | None = None
    """Soften a live teacher and the student by this. Default: 1, or that of --labels."""
    feature_weight: float | None = None
    """Weight of matching the float model's final features. Default: 1 when it is the teacher, otherwise 0."""

    def __post_init__(self) -> None:
        check_range(self, 1, fields="num_crops")
        check_range(self, 0.01, fields="temperature")
        check_range(self, 0, fields="feature_weight")
        if self.labels and self.teacher:
            raise LowvitError("--labels and --teacher are two sources of the same thing. Give one.")
        if self.label_type and not self.labels:
            raise LowvitError("--label-type needs --labels.")

    @property
    def given(self) -> bool:
        """Whether the user named something to distil from."""
        return bool(self.labels or self.teacher)


class Objective(nn.Module):
    """Holds the student alone as a submodule, so that DDP and ``train()`` leave the teachers be."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module | None,
        float_model: nn.Module | None,
        temperature: float,
        features: float,
    ) -> None:
        """``float_model`` is the float model in the student's basis. It may be the teacher too."""
        super().__init__()
        self.student: Any = student
        self.frozen: tuple[Any, Any] = teacher, float_model if features else None
        self.temperature, self.feature_weight = temperature, features
        self.normalize = Normalize(card_of(student).preprocessing)
        self.normalize_for_teacher = Normalize(card_of(student if teacher is None else teacher).preprocessing)

    def forward(
        self, images: Tensor, labels: Tensor, targets: Tensor | None, teacher_images: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the share of crops whose top class is the true label."""
        (teacher, float_model), x = self.frozen, self.normalize(images)
        with torch.no_grad():
            wanted = None if float_model is None else float_model.forward_features(x)
            if teacher is not None:
                seen = self.normalize_for_teacher(images if teacher_images is None else teacher_images)
                answers = float_model.forward_head(wanted) if teacher is float_model else teacher(seen)
                targets = (answers.float() / self.temperature).softmax(1)
        features = self.student.forward_features(x)
        logits = self.student.forward_head(features).float()
        loss = F.cross_entropy(logits / self.temperature, labels if targets is None else targets) * self.temperature**2
        if wanted is not None:
            loss = loss + self.feature_weight * F.mse_loss(features.float(), wanted.float()) / wanted.float().var()
        return loss, (logits.argmax(1) == labels).float().mean()

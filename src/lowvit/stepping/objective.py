"""The loss: distillation from stored labels or a live teacher, or the loss on true labels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lowvit.models.card import Normalize, card_of
from lowvit.quant.basis.float_basis import rotated
from lowvit.quant.running import LOGITS, Outputs, has_timm_halves, hooked, output_tensor, outputs
from lowvit.tasks.classes import Classes, is_true
from lowvit.tasks.task import Task

METERS = ("loss", "top1", "kl")


@rotated()
def _with_features(model: Any, images: Tensor) -> tuple[Outputs, Tensor]:
    """A classifier's logits, and its features before pooling."""
    if has_timm_halves(model):
        features = model.forward_features(images)
        return {LOGITS: model.forward_head(features)}, features
    # Any other is from transformers, whose first child is the encoder.
    seen: list[Tensor] = []
    with hooked([next(model.children())], after=lambda encoder, args, output: seen.append(output_tensor(output))):
        return outputs(model, images), seen[0]


class Objective(nn.Module):
    """Holds the student alone as a submodule, so that DDP and ``train()`` leave the teachers be."""

    def __init__(
        self,
        student: nn.Module,
        teacher: nn.Module | None,
        reference: nn.Module | None,
        task: Task,
        temperature: float,
        feature_weight: float,
        task_loss_weight: float = 0.0,
        smoothing: float = 0.0,
    ) -> None:
        """``reference`` is the float model in the student's basis. It may be the teacher too."""
        super().__init__()
        self.student, self.task = student, task
        self.frozen = teacher, reference if feature_weight else None
        self.temperature, self.feature_weight = temperature, feature_weight
        self.task_loss_weight, self.smoothing = task_loss_weight, smoothing
        self.normalize = Normalize(card_of(student).preprocessing)
        self.normalize_for_teacher = Normalize(card_of(student if teacher is None else teacher).preprocessing)

    def forward(
        self, images: Tensor, labels: Tensor, targets: Tensor | None, teacher_images: Tensor | None
    ) -> tuple[Tensor, ...]:
        """The loss, and as many of the other ``METERS`` as apply: a classifier's top-1, and its KL from any teacher."""
        (teacher, reference), x, task = self.frozen, self.normalize(images), self.task
        with torch.no_grad():
            if reference is not None:
                expected, expected_features = _with_features(reference, x)
            if teacher is not None and teacher is not reference:
                expected = outputs(
                    teacher, self.normalize_for_teacher(images if teacher_images is None else teacher_images)
                )
        actual, features = (outputs(self.student, x), None) if reference is None else _with_features(self.student, x)
        if teacher is not None:
            loss = task.loss(actual, expected, self.temperature)
        elif targets is not None:
            assert isinstance(task, Classes)
            loss = task.loss_on(actual, targets, self.temperature)
        else:
            loss = None
        distilled = loss
        if loss is None or self.task_loss_weight:
            assert isinstance(task, Classes)
            on_labels = task.loss_on_labels(actual, labels, self.smoothing)
            loss = on_labels if loss is None else loss.lerp(on_labels, self.task_loss_weight)
        if features is not None:
            expected_features = expected_features.float()
            loss = (
                loss + self.feature_weight * F.mse_loss(features.float(), expected_features) / expected_features.var()
            )
        if not task.classifies:
            return (loss,)
        top1 = 100 * is_true(actual[LOGITS].argmax(1, keepdim=True), labels).float().mean()
        if distilled is None:
            return loss, top1
        # A cross-entropy cannot fall below the entropy of its targets. What lies above is the KL divergence.
        if teacher is not None:
            entropy = task.loss(expected, expected, self.temperature)
        else:
            entropy = torch.special.entr(targets).sum(1).mean() * self.temperature**2
        return loss, top1, ((distilled.detach() - entropy) / self.temperature**2).clamp_min(0)

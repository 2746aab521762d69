"""Classifiers, whose logits choose one class, or say yes or no to each."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.saving import save_csv
from lowvit.tasks.task import Answer, Answers, BlindScore, Column, Measures, Score, Task, mean, noise_like

_SOFTENING = 1.5  # so that images which the model is sure of still count
_JUDGING = 2.5
_MANY_CLASSES = 32


def is_true(chosen: Tensor, labels: Tensor) -> Tensor:
    """For some classes of each image. ``labels`` are class numbers, or a 0 or 1 for each class."""
    return chosen == labels[:, None] if labels.ndim == 1 else labels.gather(1, chosen) > 0


def average_precision(scores: Tensor, marks: Tensor) -> float:
    """The mean, over a class's images, of the precision among those that score at least as high."""
    own, everyone = scores[marks].sort().values, scores.sort().values
    hits, taken = (len(ranked) - torch.searchsorted(ranked, own) for ranked in (own, everyone))
    return mean(hits.double() / taken)


class Classes(Task):
    name = "classes"
    columns: ClassVar = {
        "top1": Column("Top-1", 2, "%"),
        "top5": Column("Top-5", 2, "%"),
        "kl": Column("KL", 4),
        "loss": Column("Loss", 4),
        "agreement": Column("Agreement", 2, "%"),
    }
    prediction_columns = ("Class", "Probability")
    divergence_score = "kl"
    divergence_title = "KL divergence"
    classifies = single_label = has_top = True

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """For each image. ``targets`` are class numbers or probabilities."""
        return F.cross_entropy(logits, targets, reduction="none")

    def loss_on_labels(self, actual: Outputs, labels: Tensor, smoothing: float) -> Tensor:
        return F.cross_entropy(actual[LOGITS].float(), labels, label_smoothing=smoothing)

    def loss_on(self, actual: Outputs, targets: Tensor, temperature: float) -> Tensor:
        return self.cross_entropy(actual[LOGITS].float() / temperature, targets).mean() * temperature**2

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.loss_on(actual, self.probabilities(expected[LOGITS].float() / temperature), temperature)

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        theirs = expected[LOGITS].double()
        targets = self.probabilities(theirs)
        return (self.cross_entropy(actual[LOGITS].double(), targets) - self.cross_entropy(theirs, targets)).clamp_min(0)

    def errors(self, actual: Outputs, expected: Outputs) -> Tensor:
        """Most of the plain divergence comes from a few images. Softened, it ranks models alike with half the noise."""
        return self.divergence(*({LOGITS: each[LOGITS] / _JUDGING} for each in (actual, expected)))[:, None]

    def steady_error(self, actual: Outputs, expected: Outputs) -> Tensor:
        """The divergence sees only an image's few likely classes. With many classes, this sees all of them."""
        if actual[LOGITS].shape[1] < _MANY_CLASSES:
            return self.divergence(actual, expected).float()
        ours, theirs = (x[LOGITS].float() - x[LOGITS].float().mean(1, keepdim=True) for x in (actual, expected))
        return 1 - F.cosine_similarity(ours, theirs)

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        probabilities = self.probabilities(actual[LOGITS] / _SOFTENING)
        noise = noise_like(probabilities, generator) * probabilities.sqrt()
        return {LOGITS: noise - probabilities * noise.sum(1, keepdim=True)}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Tensor | None) -> Measures:
        """Without labels, the top class of ``expected`` stands in."""
        logits, compared = actual[LOGITS].float(), {}
        if expected is not None:
            chosen = expected[LOGITS].argmax(1)
            compared = {"kl": self.divergence(actual, expected), "agreement": 100.0 * (logits.argmax(1) == chosen)}
            labels = chosen if labels is None else labels
        assert labels is not None
        hits = 100.0 * is_true(logits.topk(min(5, logits.shape[1])).indices, labels)
        loss = self.cross_entropy(logits, labels).clamp_max(1e4)
        return {"top1": hits[:, 0], "top5": hits.sum(1), "loss": loss, **compared, "label": labels}

    def score(self, measures: Measures, card: Card) -> Score:
        labels, count = measures["label"], len(card.classes)
        totals = zip(*(labels.bincount(w, count).tolist() for w in (measures["top1"].double(), None)), strict=True)
        means = {name: mean(values) for name, values in measures.items() if name != "label"}
        return means | {"class_top1": [round(hits / seen, 2) if seen else None for hits, seen in totals]}

    def answers(self, measures: Measures) -> int:
        return len(measures["label"])

    def changes(self, measures: Measures, float_measures: Measures, card: Card) -> Score:
        """For each class, the images that only the float model got right, and those that only this one did."""
        if (labels := measures["label"]).ndim > 1:
            return {}
        change = measures["top1"] - float_measures["top1"]
        changed = {"class_lost": change < 0, "class_gained": change > 0}
        return {name: labels[rows].bincount(minlength=len(card.classes)).tolist() for name, rows in changed.items()}

    def blind(self, score: Score, classes: int) -> BlindScore | None:
        name = "top1" if "top1" in score else "agreement"
        return BlindScore(name, score[name] / 100, 1 / classes)

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        best = self.probabilities(actual[LOGITS][None])[0].topk(min(top or 5, len(card.classes)))
        pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
        return {"predictions": [{"class": card.classes[index], "probability": p} for index, p in pairs]}

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        return [(found["class"], f"{found['probability']:.1%}") for found in answer["predictions"]]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        def row(path: str, answer: Answer) -> dict[str, Any]:
            ranked = enumerate(answer["predictions"], 1)
            return {"path": path} | {k + f"_{n}" * (n > 1): v for n, found in ranked for k, v in found.items()}

        save_csv(out, ["path", "class", "probability"], (row(*each) for each in answers))


def _as_marks(targets: Tensor, logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter_(1, targets[:, None], 1) if targets.ndim == 1 else targets


class IndependentLabels(Classes):
    name = "labels"
    columns: ClassVar = {"map": Column("mAP", 2, "%")} | {k: c for k, c in Classes.columns.items() if k != "top5"}
    single_label, multi_label = False, True

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, _as_marks(targets, logits), reduction="none").sum(1)

    def loss_on_labels(self, actual: Outputs, labels: Tensor, smoothing: float) -> Tensor:
        marks = _as_marks(labels, actual[LOGITS].float())
        return self.loss_on(actual, marks * (1 - smoothing) + smoothing / marks.shape[1], 1.0)  # as timm smooths

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Tensor | None) -> Measures:
        """Without labels, the top class of ``expected`` stands in, with all others that it says yes to."""
        logits = actual[LOGITS].float()
        if labels is None:
            assert expected is not None
            labels = (expected[LOGITS] >= expected[LOGITS].amax(1, keepdim=True).clamp_max(0)).float()
        measures = super().measure(actual, expected, labels)
        del measures["top5"]
        return measures | {"label": _as_marks(labels, logits) > 0, "logits": logits}

    def score(self, measures: Measures, card: Card) -> Score:
        pairs = zip(measures["logits"].T, measures["label"].T, strict=True)
        precisions = [average_precision(scores, marks) for scores, marks in pairs if marks.any()]
        means = {name: mean(values) for name, values in measures.items() if name not in ("label", "logits")}
        # A blind guess has a class's share of the images for its precision.
        totals = {"map": math.fsum(precisions), "blind_map": measures["label"].sum().item() / len(measures["label"])}
        return {name: 100 * total / max(len(precisions), 1) for name, total in totals.items()} | means

    def blind(self, score: Score, classes: int) -> BlindScore | None:
        return BlindScore("map", score["map"] / 100, score["blind_map"] / 100) if "blind_map" in score else None

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        probabilities = self.probabilities(actual[LOGITS] / _SOFTENING)
        return {LOGITS: noise_like(probabilities, generator) * (probabilities * (1 - probabilities)).sqrt()}

"""Regressors."""

from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.saving import save_csv
from lowvit.tasks.task import Answer, Answers, Column, Measures, Score, Task, mean, noise_like


class Values(Task):
    """A regressor, whose logits are its answer."""

    name = "values"
    columns: ClassVar = {"explained": Column("Explained", 2, "%"), "loss": Column("Loss", 4)}
    prediction_columns = ("Output", "Value")
    divergence_title = "Squared error"

    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        return (actual[LOGITS].float() - expected[LOGITS].float()).square().mean(1)

    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        return self.divergence(actual, expected).mean()

    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        return {LOGITS: noise_like(actual[LOGITS], generator)}

    def measure(self, actual: Outputs, expected: Outputs | None, labels: Tensor | None) -> Measures:
        assert expected is not None
        return {"loss": self.divergence(actual, expected), "wanted": expected[LOGITS]}

    def score(self, measures: Measures, card: Card) -> Score:
        loss, spread = mean(measures["loss"]), measures["wanted"].double().var(0, correction=0).mean().item()
        return {"explained": 100 * (1 - loss / max(spread, 1e-20)), "loss": loss}

    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        pairs = zip(card.classes, actual[LOGITS].tolist(), strict=True)
        return {"predictions": [{"class": name, "value": value} for name, value in pairs]}

    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        return [(found["class"], f"{found['value']:.6g}") for found in answer["predictions"]]

    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        columns = ["path", *(["value"] if len(card.classes) == 1 else (f"value_{n}" for n in range(len(card.classes))))]
        cells = ([path, *(found["value"] for found in answer["predictions"])] for path, answer in answers)
        save_csv(out, columns, (dict(zip(columns, row, strict=True)) for row in cells))

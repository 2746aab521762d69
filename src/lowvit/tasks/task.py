"""What every task provides."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lowvit.models.card import Card
from lowvit.quant.running import Outputs

Measures = dict[str, Tensor]  # each with a row for each image
Score = dict[str, Any]  # numbers, and for a classifier lists by class


class Column(NamedTuple):
    title: str
    digits: int
    unit: str = ""

    @property
    def in_sentence(self) -> str:
        return self.title if self.title[1:].isupper() else self.title.lower()

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def show(self, value: float | None) -> str:
        return "none" if value is None or math.isnan(value) else f"{value:.{self.digits}f}"


class Task(ABC):
    """``found`` is what a model gave for a batch, and ``wanted`` what its float model or teacher gave."""

    name: ClassVar[str]
    columns: ClassVar[dict[str, Column]]
    """The scores to show. The first is the headline: higher is better."""
    divergence_score: ClassVar[str] = "loss"
    """The score that holds the mean ``divergence``. If there is none, the headline picks a run's best checkpoint."""
    prediction_columns: ClassVar[tuple[str, ...]]
    divergence_title: ClassVar[str]
    reads_labels: ClassVar[bool] = False
    """Whether labelled images can score and train it. Otherwise it is matched to a float model."""

    @property
    def headline(self) -> str:
        return next(iter(self.columns))

    def shown(self, score: Score, brief: bool = False) -> dict[str, Column]:
        """The columns that ``score`` has. ``brief`` leaves out the loss, and those after it."""
        names = list(self.columns)
        names = names[: names.index("loss")] if brief and "loss" in names else names
        return {name: self.columns[name] for name in names if name in score}

    def in_words(self, score: Score) -> str:
        return ", ".join(f"{c.in_sentence} {c.show(score[name])}" for name, c in self.shown(score, brief=True).items())

    @abstractmethod
    def loss(self, found: Outputs, wanted: Outputs, temperature: float) -> Tensor:
        """What training minimises."""

    @abstractmethod
    def divergence(self, found: Outputs, wanted: Outputs) -> Tensor:
        """For each image, the harm done. It is 0 for equal outputs."""

    def steady_error(self, found: Outputs, wanted: Outputs) -> Tensor:
        """For each image, a stand-in for the divergence that can be learned from few images."""
        return self.divergence(found, wanted)

    def errors(self, found: Outputs, wanted: Outputs) -> Tensor:
        """(images, kinds): those that must all be as small as another model's, for this one to be as good."""
        return self.divergence(found, wanted)[:, None]

    @abstractmethod
    def directions(self, found: Outputs, generator: torch.Generator) -> Outputs:
        """Random directions along which a squared change of the outputs estimates the divergence."""

    @abstractmethod
    def measure(self, found: Outputs, wanted: Outputs | None, labels: Tensor | None) -> Measures:
        """What ``score`` needs of a batch. There are ``wanted`` outputs, true ``labels``, or both."""

    def score(self, measures: Measures, card: Card) -> Score:
        """From the measures of all images, in any order."""
        return {name: mean(values) for name, values in measures.items()}

    def answers(self, measures: Measures) -> int | None:
        """How many the headline counts as right or wrong. None if it is not a count."""
        return None

    def too_few(self, score: Score) -> str | None:
        """A sentence, if the images gave too few answers for the headline to have an error bar."""
        return None

    def changes(self, measures: Measures, float_measures: Measures, card: Card) -> Score:
        """Any detail on where the two models' measures differ, for the report."""
        return {}

    @abstractmethod
    def predict(self, found: Outputs, card: Card, top: int | None) -> dict[str, Any]:
        """The JSON entry for a batch of one image."""

    @abstractmethod
    def prediction_rows(self, entry: dict[str, Any]) -> list[tuple[str, ...]]:
        """That entry under ``prediction_columns``."""


def mean(values: Tensor) -> float:
    return math.fsum(values.tolist()) / len(values)  # exact, so the order of the images does not matter


def noise_like(output: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(output.shape, generator=generator).to(output)

"""What every task provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional as F

from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.quant.running import Outputs

Measures = dict[str, Tensor]  # each with a row for each image
Score = dict[str, Any]  # numbers, and lists by class
Truth = Any  # of a batch: a classifier's labels as a tensor, a list of annotations, or None
Answer = dict[str, Any]  # for one photo: what JSON can hold, and numpy arrays
Answers = Iterable[tuple[str, Answer]]  # by the photo's name, each computed when it is asked for
Pictures = list[list[tuple[str, Image]]]  # in rows, with captions


class Column(NamedTuple):
    title: str
    digits: int
    unit: str = ""

    @property
    def in_sentence(self) -> str:
        return self.title if self.title[1:2].isupper() else self.title[0].lower() + self.title[1:]

    @property
    def label(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit else self.title

    def show(self, value: float | None) -> str:
        return "none" if value is None or math.isnan(value) else f"{value:.{self.digits}f}"


class BlindScore(NamedTuple):
    """One of a model's scores beside that of a guess, both as shares of 1."""

    name: str
    found: float
    guessed: float


class Task(ABC):
    """``actual`` is what a model gave for a batch, and ``expected`` what its float model or teacher gave."""

    name: ClassVar[str]
    columns: ClassVar[dict[str, Column]]
    """The scores to show. The first is the headline: higher is better."""
    divergence_score: ClassVar[str] = "loss"
    """The score that holds the mean ``divergence``. If there is none, the headline picks a run's best checkpoint."""
    prediction_columns: ClassVar[tuple[str, ...]]
    divergence_title: ClassVar[str]
    architectures: ClassVar[str] = "(?!)"
    """A regex for the classes of transformers that have this task, where their card says only features."""
    classifies: ClassVar[bool] = False
    """Whether images' classes can score and train it. Otherwise it is matched to a float model."""
    single_label: ClassVar[bool] = False
    """Whether it chooses one class. Then labels can be stored, and the KL divergence foretells a drop."""
    multi_label: ClassVar[bool] = False
    annotations: ClassVar[str | None] = None
    """The kind that can score it, if any: a key of ``data.sources.annotations.READERS``."""
    has_top: ClassVar[bool] = False
    """Whether an answer is a list that can be cut to the likeliest."""
    suffix: ClassVar[str] = ".csv"
    """Of the file that ``save`` writes, or nothing for a folder."""
    pictured: ClassVar[int] = 0
    """How many photos ``pictures`` takes."""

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
    def loss(self, actual: Outputs, expected: Outputs, temperature: float) -> Tensor:
        """What training minimises."""

    @abstractmethod
    def divergence(self, actual: Outputs, expected: Outputs) -> Tensor:
        """For each image, the harm done. It is 0 for equal outputs."""

    def steady_error(self, actual: Outputs, expected: Outputs) -> Tensor:
        """For each image, a stand-in for the divergence that can be learned from few images."""
        return self.divergence(actual, expected)

    def errors(self, actual: Outputs, expected: Outputs) -> Tensor:
        """(images, kinds): those that must all be as small as another model's, for this one to be as good."""
        return self.divergence(actual, expected)[:, None]

    @abstractmethod
    def directions(self, actual: Outputs, generator: torch.Generator) -> Outputs:
        """Random directions along which a squared change of the outputs estimates the divergence."""

    @abstractmethod
    def measure(self, actual: Outputs, expected: Outputs | None, labels: Truth) -> Measures:
        """What ``score`` needs of a batch. There are ``expected`` outputs, true ``labels``, or both."""

    def score(self, measures: Measures, card: Card) -> Score:
        """From the measures of all images, in any order."""
        return {name: mean(values) for name, values in measures.items()}

    def headline_of(self, measures: Measures, card: Card) -> float:
        return self.score(measures, card)[self.headline]

    def details(self, score: Score, card: Card) -> Score:
        """What ``eval --json`` adds to the numbers."""
        return {}

    def remark(self, score: Score, card: Card) -> str | None:
        """The same in a sentence."""
        return None

    def blind(self, score: Score, classes: int) -> BlindScore | None:
        """None where a guess has no known score."""
        return None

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
    def answer(self, actual: Outputs, card: Card, frame: Frame, top: int | None) -> Answer:
        """From the outputs for one photo, which are on the CPU and have no axis for the batch."""

    @abstractmethod
    def prediction_rows(self, answer: Answer) -> list[tuple[str, ...]]:
        """That answer under ``prediction_columns``."""

    @abstractmethod
    def save(self, answers: Answers, names: Sequence[str], card: Card, out: Path) -> None:
        """``names`` are of all the photos, so that it can refuse ``out`` before any answer is computed."""

    def pictures(self, photos: list[Image], before: list[Answer], after: list[Answer]) -> Pictures:
        """For the report: the float model's answers beside this one's."""
        return []


def joined(batches: Sequence[Measures]) -> Measures:
    """On the CPU. A measure that lists something for each image is filled up with zeros along its second axis."""

    def join(parts: list[Tensor]) -> Tensor:
        if parts[0].ndim == 3:
            longest = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, 0, 0, longest - part.shape[1])) for part in parts]
        return torch.cat(parts).cpu()

    return {name: join([batch[name] for batch in batches]) for name in batches[0]}


def mean(values: Tensor) -> float:
    return math.fsum(values.tolist()) / len(values)  # exact, so the order of the images does not matter


def noise_like(output: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(output.shape, generator=generator).to(output)

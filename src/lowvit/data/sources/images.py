"""Sets of images. They hold arrays, not an object for each image, so forked loader workers copy nothing."""

import hashlib
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lowvit.errors import LowvitError

MAX_LABELS = 1000  # of one image
SAMPLED = 64  # images whose content goes into a fingerprint


class Source(ABC):
    """Images by number."""

    identity: bytes
    """Changes with the images, but not when they move."""
    removed: frozenset[int] = frozenset()
    """Images that are gone, and keep their place."""
    is_prepared: ClassVar[bool] = False
    """Whether they are already cropped and resized for the model."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray: ...


class Pixels(Source):
    def __init__(self, pixels: np.ndarray) -> None:
        self.array = pixels  # uint8 (images, height, width, 3)
        self.identity = hashlib.sha256(np.ascontiguousarray(pixels).data).digest()
        self.sizes = pixels.sum((1, 2, 3), np.uint32)  # which serve as those of files do, to find copies

    def name(self, index: int) -> str:
        return str(index)

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        return self.array[index].copy()


@dataclass(frozen=True)
class ImageSet:
    source: Source
    members: np.ndarray  # indices into the source
    labels: np.ndarray  # for each member an index into ``classes``, or -1; or a row of them, if any has several
    classes: tuple[str, ...]  # empty if the images are unlabelled
    given_as: Path | None = None  # the --data in which annotations may lie, unless labels are to be ignored
    annotations: Mapping[int, Callable[[], Any]] = field(default_factory=dict)  # what reads each member's

    def __len__(self) -> int:
        return len(self.members)

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def is_labelled(self) -> bool:
        return bool(self.classes or self.annotations)

    def name(self, index: int) -> str:
        return self.source.name(self.members[index])

    def read(self, index: int, sufficient_side: int | None = None, upright: bool = True) -> np.ndarray:
        return self.source.read(self.members[index], sufficient_side, upright)

    def is_removed(self, index: int) -> bool:
        return self.members[index] in self.source.removed

    def targets(self, indices: Sequence[int]) -> np.ndarray:
        """Class numbers, or with several labels an image, a 0 or 1 for each class."""
        labels = self.labels[list(indices)].astype(np.int64)
        if not self.is_multi_label:
            return labels
        marks = np.zeros((len(labels), len(self.classes) + 1), np.float32)
        np.put_along_axis(marks, labels, 1, axis=1)
        return marks[:, :-1]

    def counts(self) -> np.ndarray:
        return np.bincount(self.labels[self.labels >= 0], minlength=len(self.classes))

    def unlabelled(self) -> "ImageSet":
        return replace(self, labels=np.full(len(self), -1, np.int8), classes=())

    def subset(self, picked: np.ndarray) -> "ImageSet":
        return replace(self, members=self.members[picked], labels=self.labels[picked])

    def sample(self, count: int, seed: int) -> "ImageSet":
        return self.subset(np.random.default_rng(seed).permutation(len(self))[:count])

    def fingerprint(self) -> str:
        """Changes when images are added, removed, renamed or resized, but not when their folder moves."""
        return hashlib.sha256(self.source.identity + self.members.astype("<i8").tobytes()).hexdigest()


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents apart from their letters


def sampled_places(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, SAMPLED).astype(int)).tolist()


class LabelList:
    """Collects the class names of one row after another."""

    def __init__(self, declared: Sequence[str] = ()) -> None:
        """``declared`` are classes that keep their order. Any others follow in the order of their names."""
        self._numbers = {name: number for number, name in enumerate(declared)}
        self._declared, self._rows, self._labels, self.count = len(self._numbers), array("i"), array("i"), 0

    def add(self, names: Iterable[str]) -> None:
        for name in names:
            self._rows.append(self.count)
            self._labels.append(self._numbers.setdefault(name, len(self._numbers)))
        self.count += 1

    def images(self, source: Source, members: np.ndarray, owners: np.ndarray | None = None) -> ImageSet:
        """``owners`` has each row's place in ``members``, if an image may have several rows."""
        if not self._labels:
            return ImageSet(source, members, members, ()).unlabelled()
        found = list(self._numbers)
        classes = found[: self._declared] + sorted(found[self._declared :])
        places = np.argsort([self._numbers[name] for name in classes])
        rows = np.frombuffer(self._rows, np.int32) if owners is None else owners[self._rows]
        rows, labels = np.divmod(np.unique(rows * np.int64(len(classes)) + places[self._labels]), len(classes))
        counts = np.bincount(rows, minlength=len(members))
        if counts.max() > MAX_LABELS:
            raise LowvitError(
                f"{source.name(members[counts.argmax()])} has over {MAX_LABELS} labels. Check --label-column."
            )
        if counts.max() == 1:
            if not counts.all():
                raise LowvitError(
                    f"{(counts == 0).sum():,} image(s) have no label, such as {source.name(members[counts.argmin()])}. "
                    "Label or remove them, or pass --ignore-labels."
                )
            return ImageSet(source, members, labels, tuple(classes))
        table = np.full((len(members), counts.max()), -1, np.min_scalar_type(-len(classes)))
        table[rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]] = labels
        return ImageSet(source, members, table, tuple(classes))

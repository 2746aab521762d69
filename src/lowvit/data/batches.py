"""Batches of uint8 images for training, labelling and evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lowvit.console import log
from lowvit.data.augmenting import Augmenter, seeded
from lowvit.data.crops import BOX_UNIT, Cropper, Crops, cut, stack
from lowvit.data.decode import UnreadableImage
from lowvit.data.labels.opening import Labels
from lowvit.data.mixup import MixupOptions, mix
from lowvit.data.order import Order
from lowvit.data.prefetch import prefetch
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError
from lowvit.models.card import Normalize, Preprocessing
from lowvit.models.pixels import centre, resize
from lowvit.tasks.task import Truth


@dataclass
class Reader:
    """Reads images. An unreadable one is an error, or None if the user removed it or asked to skip those."""

    images: ImageSet
    options: DataOptions
    passes_over_bad: bool = False
    """In silence, for a first look. The real work reports them."""
    named: set[int] = field(default_factory=set)

    def read(self, index: int, sufficient_side: int, upright: bool = True) -> np.ndarray | None:
        if self.images.is_removed(index):
            return None
        try:
            return self.images.read(index, sufficient_side, upright)
        except UnreadableImage as error:
            self.reject(index, str(error))
            return None

    def reject(self, index: int, reason: str) -> None:
        if self.images.is_removed(index) or self.passes_over_bad:
            return
        if not self.options.skip_unreadable:
            raise UnreadableImage(f"{reason.removesuffix('.')}, or pass --skip-unreadable.")
        if index not in self.named:
            self.named.add(index)
            log.warning("Skipping an image. %s", reason)


@dataclass
class _Centres:
    reader: Reader
    preprocessing: Preprocessing

    def __call__(self, indices: range) -> tuple[Tensor, Tensor]:
        views, kept, images, view = [], [], self.reader.images, self.preprocessing
        if images.source.is_prepared:
            view = replace(view, crop_pct=1.0)
        with seeded([indices.start]):
            for index in indices:
                if (pixels := self.reader.read(index, view.sufficient_side)) is not None:
                    views.append(centre(pixels, view))
                    kept.append(index)
        return stack(views, view), torch.from_numpy(images.targets(kept))


def inference_batch(preprocessing: Preprocessing, device: torch.device) -> int:
    """A batch size that suits forward passes: on a CPU, small enough for activations to stay in cache."""
    at_224 = 8 if device.type == "cpu" else 128
    return min(max(at_224 * 224**2 // (preprocessing.size[0] * preprocessing.size[1]), 1), 256)


def centre_batches(
    images: ImageSet,
    preprocessing: Preprocessing,
    options: DataOptions,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    size: int = 0,
    passes_over_bad: bool = False,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Normalised evaluation views and their labels, on the device. Batches are the same for any number of ranks."""
    size = size or inference_batch(preprocessing, device)
    keys = [range(start, min(start + size, len(images))) for start in range(0, len(images), size)][rank::ranks]
    normalize = Normalize(preprocessing).to(device)
    make = _Centres(Reader(images, options, passes_over_bad), preprocessing)
    for pixels, labels in prefetch(make, keys, options.workers):
        if len(pixels):
            yield normalize(pixels.to(device, non_blocking=True)), labels.to(device, non_blocking=True)


def batches_with_truth(
    images: ImageSet,
    preprocessing: Preprocessing,
    options: DataOptions,
    device: torch.device,
    rank: int = 0,
    ranks: int = 1,
    size: int = 0,
) -> Iterator[tuple[Tensor, Truth]]:
    """As ``centre_batches``, with what a task's ``measure`` takes for labels."""
    counted = replace(images, labels=images.members) if images.annotations else images
    for x, labels in centre_batches(counted, preprocessing, options, device, rank, ranks, size):
        if images.annotations:
            yield x, [images.annotations[member]() for member in labels.tolist()]
        else:
            yield x, labels if images.classes else None


def centre_views(
    images: ImageSet, preprocessing: Preprocessing, options: DataOptions, device: torch.device
) -> tuple[Tensor, Tensor]:
    """All of ``centre_batches`` at once."""
    views, labels = torch.empty(len(images), *preprocessing.shape, device=device), list[Tensor]()
    for batch, own in centre_batches(images, preprocessing, options, device):
        views[sum(map(len, labels)) :][: len(batch)] = batch
        labels.append(own)
    if not labels:
        raise LowvitError(f"None of the {len(images)} images drawn from {options.data} can be read. Check the folder.")
    return views[: sum(map(len, labels))], torch.cat(labels)


class Batch(NamedTuple):
    images: Tensor  # uint8 (crops, height, width, 3)
    labels: Tensor  # class numbers, which are -1 where unknown, or each class's share, from 0 to 1
    targets: Tensor | None  # stored probabilities
    teacher_images: Tensor | None  # the same crops, for a teacher that takes another size or filter


@dataclass
class TrainingBatches:
    """Makes one rank's batch for any step.

    Crops depend on the seed, the image and the pass. Augmentation depends on the seed, the step and the rank.
    """

    reader: Reader
    order: Order
    source: Cropper | Labels
    student: Preprocessing
    teacher: Preprocessing | None = None
    rank: int = 0
    ranks: int = 1
    augmenter: Augmenter | None = None
    places: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """Of the images that ``order`` counts, rising. Default: all."""
    mixup: MixupOptions = field(default_factory=MixupOptions)
    mixed_steps: range = range(0)

    def __post_init__(self) -> None:
        self.places = self.places if len(self.places) else np.arange(self.order.images)

    def _stored_crops(self, stored: int, index: int, visit: int, count: int) -> np.ndarray:
        """All of an image's stored crops are used before any repeats."""
        turns = self.order.crops_before(int(self.places.searchsorted(index)), visit) + np.arange(count)
        return np.random.default_rng([self.order.seed, 0, index]).permutation(stored)[turns % stored]

    def _load(self, index: int, visit: int, count: int) -> tuple[np.ndarray, Crops, np.ndarray | None] | None:
        size = max(self.student.size, (self.teacher or self.student).size)
        if isinstance(self.source, Cropper):
            pixels = self.reader.read(index, self.source.sufficient_side(size))
            rng = np.random.default_rng([self.order.seed, visit, index])
            return None if pixels is None else (pixels, self.source.draw(pixels.shape, count, rng), None)
        records = self.source.records(index)[self._stored_crops(self.source.crops, index, visit, count)]
        boxes = records["box"] / BOX_UNIT
        if not boxes.any():
            name = self.reader.images.name(index)
            self.reader.reject(index, f"{name} was unreadable when labelled. Remove it, or replace it and label again.")
            return None
        pixels = self.reader.read(index, int(max(size) / max(boxes[:, 2:].min(), 0.01)), self.source.upright)
        return None if pixels is None else (pixels, Crops(boxes, records["flip"]), records)

    @property
    def _takers(self) -> list[Preprocessing]:
        """The student, and a teacher that needs views of its own."""
        return [self.student, self.teacher] if self.teacher else [self.student]

    def _views(self, pixels: np.ndarray, crops: Crops, mixes: bool) -> list[list[np.ndarray]]:
        if self.augmenter is None and not mixes:
            return [cut(pixels, crops, taker) for taker in self._takers]
        # Both must see the same changes, so they are made once, at the larger size.
        views = cut(pixels, crops, max(self._takers, key=lambda taker: taker.size))
        return [list(map(self.augmenter, views)) if self.augmenter else views]

    def __call__(self, step: int) -> Batch:
        with seeded([self.order.seed, step, self.rank]):
            return self._batch(step)

    def _batch(self, step: int) -> Batch:
        count, images = self.order.crops_at(step), self.reader.images
        views, teacher_views, stored = (list[np.ndarray]() for _ in range(3))
        shown: list[int] = []
        for first, visit in self.order.share(step, self.rank, self.ranks):
            for skipped in range(len(self.places)):  # the next readable image stands in, with its own labels
                index = int(self.places[(first + skipped) % len(self.places)])
                if loaded := self._load(index, visit, count):
                    break
            else:
                raise LowvitError("None of the training images can be read. Check the folder.")
            pixels, crops, records = loaded
            for kept, more in zip(
                (views, teacher_views), self._views(pixels, crops, step in self.mixed_steps), strict=False
            ):
                kept += more
            shown += [index] * count
            stored += [] if records is None else [records]
        targets = None
        if not isinstance(self.source, Cropper):
            targets = torch.from_numpy(self.source.codec.decode(np.concatenate(stored)))
        labels = torch.from_numpy(images.targets(shown))
        if step in self.mixed_steps:
            mixed, shares = mix(torch.from_numpy(np.stack(views)), self.mixup)
            views = list(mixed.numpy())
            if images.classes:
                labels = shares @ (F.one_hot(labels, len(images.classes)) if labels.ndim == 1 else labels).float()
        if self.augmenter or step in self.mixed_steps:
            resized = [[resize(view, taker.size, taker.interpolation) for view in views] for taker in self._takers]
            views, teacher_views = resized[0], resized[-1]
        seen_by_teacher = stack(teacher_views, self.teacher) if self.teacher else None
        return Batch(stack(views, self.student), labels, targets, seen_by_teacher)

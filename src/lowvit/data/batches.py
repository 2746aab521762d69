"""Batches of uint8 images for training, labelling and evaluation."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lowvit import distributed
from lowvit.console import log
from lowvit.data.crops import BOX_UNIT, Cropper, Crops, centre, cut, stack
from lowvit.data.decode import UnreadableImage
from lowvit.data.images import ImageSet
from lowvit.data.labels import Labels
from lowvit.data.order import Order
from lowvit.data.sources import DataOptions
from lowvit.errors import LowvitError
from lowvit.models.card import Normalize, Preprocessing

T = TypeVar("T")


class _Work(Dataset):
    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __getitem__(self, key: Any) -> Any:
        try:
            return [self.make(key)]
        except LowvitError as error:  # raising in a worker would bury the message in a traceback
            return [error]


def _leave_signals_to_parent(worker: int) -> None:
    # Ctrl-C reaches the whole process group, and the parent still needs its workers to finish the step.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _unwrap(item: list) -> Any:
    return item[0]


def prefetch(make: Callable[[Any], T], keys: Sequence[Any], workers: int | None) -> Iterator[T]:
    """``map(make, keys)``, computed ahead by ``workers`` processes."""
    on_gpu = distributed.device().type == "cuda"
    if workers is None:
        workers = min(8, (os.cpu_count() or 1) // torch.cuda.device_count()) if on_gpu else 0
    for item in DataLoader(
        _Work(make),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unwrap,
        pin_memory=on_gpu,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
    ):
        if isinstance(item, LowvitError):
            raise item
        yield item


@dataclass
class Reader:
    """Reads images. An unreadable one is an error, or None if the user asked to skip those."""

    images: ImageSet
    options: DataOptions
    named: set[int] = field(default_factory=set)

    def read(self, index: int, enough: int, upright: bool = True) -> np.ndarray | None:
        try:
            return self.images.read(index, enough, upright)
        except UnreadableImage as error:
            self.reject(index, str(error))
            return None

    def reject(self, index: int, reason: str) -> None:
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
        views, kept = [], []
        for index in indices:
            if (pixels := self.reader.read(index, self.preprocessing.enough)) is not None:
                views.append(centre(pixels, self.preprocessing))
                kept.append(index)
        return stack(views, self.preprocessing), torch.from_numpy(self.reader.images.labels[kept])


def inference_batch(preprocessing: Preprocessing) -> int:
    """A batch size that suits forward passes: on a CPU, small enough for activations to stay in cache."""
    at_224 = 128 if distributed.device().type == "cuda" else 8
    return min(max(at_224 * 224**2 // (preprocessing.size[0] * preprocessing.size[1]), 1), 256)


def centre_batches(
    images: ImageSet, preprocessing: Preprocessing, options: DataOptions, rank: int = 0, ranks: int = 1, size: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Normalised evaluation views and their labels, on the device. Batches are the same for any number of ranks."""
    size, device = size or inference_batch(preprocessing), distributed.device()
    keys = [range(start, min(start + size, len(images))) for start in range(0, len(images), size)][rank::ranks]
    normalize = Normalize(preprocessing).to(device)
    for pixels, labels in prefetch(_Centres(Reader(images, options), preprocessing), keys, options.workers):
        if len(pixels):
            yield normalize(pixels.to(device, non_blocking=True)), labels.to(device, non_blocking=True)


class Batch(NamedTuple):
    images: Tensor  # uint8 (crops, height, width, 3)
    labels: Tensor  # -1 where unknown
    targets: Tensor | None  # stored probabilities
    teacher_images: Tensor | None  # the same crops, for a teacher that takes another size or filter


@dataclass
class TrainingBatches:
    """Makes one rank's batch for any step. Crops depend on the seed, the image and the pass, and on nothing else."""

    reader: Reader
    order: Order
    source: Cropper | Labels
    student: Preprocessing
    teacher: Preprocessing | None = None
    rank: int = 0
    ranks: int = 1

    def _load(self, index: int, visit: int, count: int) -> tuple[np.ndarray, Crops, np.ndarray | None] | None:
        rng = np.random.default_rng([self.order.seed, visit, index])
        size = max(self.student.size, (self.teacher or self.student).size)
        if isinstance(self.source, Cropper):
            pixels = self.reader.read(index, self.source.enough(size))
            return None if pixels is None else (pixels, self.source.draw(pixels.shape, count, rng), None)
        records = self.source.records(index)[rng.permutation(self.source.crops)[:count]]
        boxes = records["box"] / BOX_UNIT
        if not boxes.any():
            self.reader.reject(index, f"{self.reader.images.name(index)} was unreadable when labelled. Label again.")
            return None
        pixels = self.reader.read(index, int(max(size) / max(boxes[:, 2:].min(), 0.01)), self.source.upright)
        return None if pixels is None else (pixels, Crops(boxes, records["flip"]), records)

    def __call__(self, step: int) -> Batch:
        count, images = self.order.crops_at(step), self.reader.images
        views, teacher_views, stored = (list[np.ndarray]() for _ in range(3))
        labels: list[int] = []
        for first, visit in self.order.share(step, self.rank, self.ranks):
            for skipped in range(len(images)):  # the next readable image stands in, with its own labels
                index = (first + skipped) % len(images)
                if loaded := self._load(index, visit, count):
                    break
            else:
                raise LowvitError("None of the training images can be read. Check the folder.")
            pixels, crops, records = loaded
            views += cut(pixels, crops, self.student)
            labels += [images.labels[index]] * count
            stored += [] if records is None else [records]
            if self.teacher:
                teacher_views += cut(pixels, crops, self.teacher)
        targets = None
        if not isinstance(self.source, Cropper):
            targets = torch.from_numpy(self.source.codec.decode(np.concatenate(stored)))
        seen_by_teacher = stack(teacher_views, self.teacher) if self.teacher else None
        return Batch(stack(views, self.student), torch.tensor(labels), targets, seen_by_teacher)

"""From ``--data`` to training and validation images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torchvision import datasets

from lowvit import distributed
from lowvit.console import log
from lowvit.data.sources.images import Files, ImageSet, Pixels, scan, visible
from lowvit.data.sources.listing import Listing
from lowvit.errors import LowvitError, check_range, first_line, some
from lowvit.models.card import Card
from lowvit.models.classes import match_classes
from lowvit.tasks.table import task_of

_TRAINING = ("train", "training")
_VALIDATION = ("val", "valid", "validation", "test")
_HELD_OUT, _MOST_HELD_OUT = 0.1, 10_000
_NAMED = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "svhn": datasets.SVHN,
    "stl10": datasets.STL10,
    "fashion-mnist": datasets.FashionMNIST,
}


@dataclass(frozen=True)
class DataOptions:
    data: Path
    """A folder with train and val folders, with class folders, or with unlabelled images. With --dataset, its root."""
    dataset: Literal["cifar10", "cifar100", "svhn", "stl10", "fashion-mnist"] | None = None
    """Read this torchvision data set under --data."""
    download: bool = False
    """Download --dataset if it is not there."""
    skip_unreadable: bool = False
    """Name each unreadable image and carry on without it."""
    workers: int | None = None
    """Loader processes for each rank. Default: none on a CPU, up to 8 beside a GPU."""

    def __post_init__(self) -> None:
        check_range(self, 0, fields="workers")
        if self.download and not self.dataset:
            raise LowvitError("--download needs --dataset, to say what to download.")
        if not self.download and not self.data.is_dir():
            raise LowvitError(f"--data {self.data} is not a folder. Give the folder that holds your images.")


def _named(options: DataOptions, train: bool) -> ImageSet:
    kind: Any = _NAMED[str(options.dataset)]
    channels_first = options.dataset in ("svhn", "stl10")
    split = {"split": "train" if train else "test"} if channels_first else {"train": train}

    def read(download: bool) -> Any:
        try:
            return kind(options.data, download=download, **split)
        except (RuntimeError, OSError) as error:
            fix = "Check the network" if download else "Point --data at its root, or add --download"
            reason = first_line(error).partition(". You can use")[0]
            raise LowvitError(f"Could not open {options.dataset} under {options.data}: {reason}. {fix}.") from error

    if options.download:
        distributed.on_first(lambda: len(read(download=True)))
    found = read(download=False)
    pixels = np.asarray(found.data)
    if channels_first:
        pixels = pixels.transpose(0, 2, 3, 1)
    elif pixels.ndim == 3:
        pixels = np.broadcast_to(pixels[..., None], (*pixels.shape, 3))
    labels = np.asarray(found.labels if channels_first else found.targets, dtype=np.int64)
    classes = getattr(found, "classes", None) or map(str, range(10))
    return ImageSet(Pixels(pixels), np.arange(len(labels)), labels, tuple(classes))


def _subfolder(root: Path, names: tuple[str, ...]) -> Path | None:
    folders = {entry.name.lower(): entry.path for entry in visible(root) if entry.is_dir()}
    return next((Path(folders[name]) for name in names if name in folders), None)


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    if len(images) < 2:
        raise LowvitError("One image cannot be split into training and validation. Add more images.")
    # The seed is fixed, so that labelling, training and evaluation agree on the split.
    order = np.random.RandomState(0).permutation(len(images))
    count = min(max(round(len(images) * _HELD_OUT), 1), _MOST_HELD_OUT)
    log.warning("There is no validation folder, so %d of the %d images are held out at random.", count, len(images))
    return images.subset(np.sort(order[count:])), images.subset(np.sort(order[:count]))


def _open_folder(folder: Path, options: DataOptions, split: str = "", earlier: Listing | None = None) -> ImageSet:
    images = scan(folder)
    assert isinstance(images.source, Files)
    if not options.skip_unreadable and (empty := np.flatnonzero(images.source.sizes == 0).tolist()):
        raise LowvitError(
            f"{folder} has empty files or dangling links: {some(map(images.name, empty))}. Replace or remove them, or "
            "pass --skip-unreadable."
        )
    return earlier.apply(split, images) if earlier else images


def open_splits(options: DataOptions, earlier: Listing | None = None) -> tuple[ImageSet, ImageSet]:
    """Training and validation images, in the places that they had ``earlier``."""
    if options.dataset:
        return _named(options, train=True), _named(options, train=False)
    training, validation = (_subfolder(options.data, names) for names in (_TRAINING, _VALIDATION))
    if validation and not training:
        raise LowvitError(f"{options.data} has {validation.name} but no train folder. Put training images in one.")
    images = _open_folder(training or options.data, options, "training", earlier)
    return (images, _open_folder(validation, options, "validation", earlier)) if validation else _hold_out(images)


def open_validation(options: DataOptions) -> ImageSet:
    """The images to score: the validation folder, the held-out part of a lone train folder, or else all."""
    if options.dataset:
        return _named(options, train=False)
    if validation := _subfolder(options.data, _VALIDATION):
        return _open_folder(validation, options)
    if training := _subfolder(options.data, _TRAINING):
        return _hold_out(scan(training))[1]
    log.warning("%s has no validation folder, so all of its images are scored.", options.data)
    return _open_folder(options.data, options)


def unknown_classes(images: ImageSet, card: Card) -> list[str]:
    return [
        name for name, index in zip(images.classes, match_classes(images.classes, card), strict=True) if index is None
    ]


def relabel(images: ImageSet, card: Card) -> ImageSet:
    """The same images, labelled with the model's class numbers. For any model but a classifier, they have no labels."""
    if not task_of(card).reads_labels:
        return replace(images, labels=np.full(len(images), -1), classes=())
    if unknown := unknown_classes(images, card):
        raise LowvitError(
            f"No one class of the model fits the folders {some(unknown)}. Name them after its classes "
            f"({some(card.classes, 3)}) or by WordNet id, or tune the model on them with `lowvit train` in float."
        )
    if not images.classes:
        return images
    return replace(images, labels=np.array(match_classes(images.classes, card))[images.labels], classes=card.classes)

"""torchvision's named data sets, and any map-style ``Dataset`` from Python."""

import copy
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset
from torchvision import datasets

from lowvit import distributed
from lowvit.console import track
from lowvit.data.augmenting import seeded
from lowvit.data.decode import to_rgb
from lowvit.data.sources.cells import LabelCells
from lowvit.data.sources.images import ImageSet, Pixels, Source, sampled_places
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, first_line
from lowvit.models.card import Preprocessing

_NAMED = {
    "cifar10": datasets.CIFAR10,
    "cifar100": datasets.CIFAR100,
    "svhn": datasets.SVHN,
    "stl10": datasets.STL10,
    "fashion-mnist": datasets.FashionMNIST,
}
_OVERSHOOT = 64  # grey levels, as from bicubic resizing


def named_set(options: DataOptions, train: bool) -> ImageSet:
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


def _pair(item: Any) -> tuple[Any, Any]:
    """An item's image and label."""
    if isinstance(item, Mapping):
        groups = ("pixel_values", "image", "img"), ("label", "labels")
        image, label = (next((item[key] for key in keys if key in item), None) for keys in groups)
        return image, label
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def _channels_last(image: Any) -> np.ndarray:
    """As PIL, numpy and torch each hold an image."""
    if isinstance(image, Image.Image):
        return to_rgb(image)
    values = image.detach().cpu().numpy() if isinstance(image, torch.Tensor) else np.asarray(image)
    values = values[..., None] if values.ndim == 2 else values
    if values.ndim == 3 and values.shape[-1] not in (1, 3):
        values = values.transpose(1, 2, 0)
    if values.ndim != 3 or values.shape[-1] not in (1, 3) or not (values.dtype == np.uint8 or values.dtype.kind == "f"):
        raise LowvitError(
            f"The data set gives {type(image).__name__} of shape {values.shape} for an image. Give PIL images, uint8 "
            "arrays, or float tensors as the model takes them, each alone or with its label."
        )
    return values


class Items(Source):
    def __init__(self, dataset: Any) -> None:
        self.dataset, digest = dataset, hashlib.sha256(b"%d" % len(dataset))
        with seeded([0]):
            for index in sampled_places(len(dataset)):
                digest.update(self.values(index).tobytes())
        self.identity = digest.digest()

    def values(self, index: int) -> np.ndarray:
        return _channels_last(_pair(self.dataset[int(index)])[0])

    def name(self, index: int) -> str:
        return f"item {index}"

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        values = self.values(index)
        return np.broadcast_to(values, (*values.shape[:2], 3))


class NormalisedItems(Items):
    """Batches are bytes until they reach the device, so these go back to the pixels that they were made from."""

    is_prepared = True
    preprocessing: Preprocessing

    def for_model(self, preprocessing: Preprocessing) -> "NormalisedItems":
        prepared = copy.copy(self)
        prepared.preprocessing = preprocessing
        if not hasattr(self, "preprocessing") and min(preprocessing.mean) > 0:
            with seeded([0]):
                if all(self.values(index).min() >= 0 for index in sampled_places(len(self.dataset))):
                    raise LowvitError(
                        f"The data set's tensors have no negative values, so they are not normalised by mean "
                        f"{preprocessing.mean} and std {preprocessing.std}. Add that Normalize, or give PIL or uint8 "
                        "images. If the model takes them as they are, give mean=0 and std=1."
                    )
        return prepared

    def read(self, index: int, sufficient_side: int | None, upright: bool) -> np.ndarray:
        values, view = self.values(index), self.preprocessing
        if values.shape == (*view.size, len(view.mean)):
            levels = 255 * (values * view.std + view.mean)
            if levels.min() >= -_OVERSHOOT and levels.max() <= 255 + _OVERSHOOT:
                return np.broadcast_to(levels.clip(0, 255).round().astype(np.uint8), (*view.size, 3))
        raise LowvitError(
            f"Item {index} of the data set is not an image of shape {view.shape}, normalised by mean {view.mean} and "
            f"std {view.std}. Give the img_size, mean and std that it has, or leave its transform out."
        )


def _listed(dataset: Any) -> tuple[Sequence[Any] | None, Sequence[Any]]:
    """The labels and the class names, as far as the data set has them at hand."""
    if type(dataset) is Subset:
        labels, classes = _listed(dataset.dataset)
        return None if labels is None else [labels[index] for index in dataset.indices], classes
    if getattr(dataset, "target_transform", None):
        return None, ()
    is_stock = type(dataset).__module__.startswith("torchvision.")  # a subclass may give other labels
    return getattr(dataset, "targets", None) if is_stock else None, getattr(dataset, "classes", ())


def _plain(label: Any) -> Any:
    """Without numpy's and torch's types."""
    return list(map(_plain, label)) if isinstance(label, list | tuple) else getattr(label, "tolist", lambda: label)()


def from_dataset(dataset: Any, ignores_labels: bool) -> ImageSet:
    if isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and len(dataset)
    ):
        raise LowvitError(f"Give a path, or a Dataset that has a length and items, not this {type(dataset).__name__}.")
    with seeded([0]):
        image, label = _pair(dataset[0])
        source = (Items if _channels_last(image).dtype == np.uint8 else NormalisedItems)(dataset)
        listed, names = _listed(dataset)
        count, classes = len(dataset), list(map(str, names))
        cells = LabelCells("The data set", "\0", classes)
        numbers = {name: number for number, name in enumerate(classes)}  # a class may be called "3"
        if label is not None and not ignores_labels:
            read = (_pair(dataset[index])[1] for index in track(range(count), "Reading labels", count, "items"))
            for each in read if listed is None else listed:
                cells.add(numbers.get(each, each) if isinstance(each, str) else _plain(each))
    return cells.read()[0].images(source, np.arange(count))

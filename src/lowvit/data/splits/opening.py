"""From ``--data`` to training and validation images."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from lowvit.console import log
from lowvit.data.sources.folders import Files
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.listing import Listing
from lowvit.data.sources.options import COLUMN_OPTIONS, DataOptions
from lowvit.data.sources.torch_datasets import from_dataset, named_set
from lowvit.data.splits.layout import Layout, Part, find_layout
from lowvit.data.splits.unseen import check_unseen, without_shared
from lowvit.errors import LowvitError, flag, some
from lowvit.models.card import Seen

_HELD_OUT, _MOST_HELD_OUT = 0.1, 10_000
_CLASSES_SHOWN = 12


class _Data:
    """The parts that the options name. Each is opened once, if at all."""

    def __init__(self, options: DataOptions, datasets: tuple[Any, Any]) -> None:
        self.options, (training, validation) = options, datasets
        if options.dataset:
            parts: Any = {
                r: Part(options.dataset, functools.partial(named_set, options, r == "train")) for r in ("train", "val")
            }
            layouts = [Layout("folders", parts)]
        else:
            layouts = [self._layout(options.data, training)]
        own = layouts[0].parts
        self.is_split = None not in own
        self.training = own.get("train") or own.get(None)
        self.candidates = [own[role] for role in ("val", "test") if role in own]
        self.is_given = bool(options.val_data or validation is not None)
        if self.is_given:
            layouts.append(self._layout(options.val_data, validation))
            self.candidates = [
                next(layouts[1].parts[r] for r in ("val", "test", None, "train") if r in layouts[1].parts)
            ]
        for name in COLUMN_OPTIONS:
            if getattr(options, name) and not any(layout.takes(name) for layout in layouts):
                raise LowvitError(f"{flag(name)} is for tables, and does nothing for these images. Leave it out.")
        if ignored := [name for layout in layouts for name in layout.ignored]:
            log.warning("Ignoring what is in no split of %s: %s.", options.data, some(ignored))
        self.open = functools.cache(self._open)

    def _layout(self, path: Any, dataset: Any) -> Layout:
        if dataset is None:
            return find_layout(path, self.options)
        read = functools.partial(from_dataset, dataset, self.options.ignore_labels)
        return Layout("folders", {None: Part(type(dataset).__name__, read)})

    def _open(self, part: Part) -> ImageSet:
        images = part.open()
        empty = np.flatnonzero(images.source.sizes == 0).tolist() if isinstance(images.source, Files) else []
        if empty and not self.options.skip_unreadable:
            raise LowvitError(
                f"{part.title} has empty or missing files, or dangling links: {some(map(images.source.name, empty))}. "
                "Replace or remove them, or pass --skip-unreadable."
            )
        if self.options.ignore_labels:
            return images.unlabelled()
        is_apart = self.is_given and part in self.candidates
        return replace(images, given_as=self.options.val_data if is_apart else self.options.data)

    def _lacks_labels(self, part: Part) -> bool:
        """Beside labelled training images. A lone folder such as val/images is no class."""
        if self.is_given or self.training is None or len(classes := self.open(part).classes) > 1:
            return False
        known = self.open(self.training).classes
        return len(known) > 1 and not set(classes) & set(known)

    def usable(self) -> Iterator[Part]:
        for part in self.candidates:
            if self._lacks_labels(part):
                log.warning("%s has no labels, so it is not used for validation. --val-data would use it.", part.title)
            else:
                yield part


def _tell(use: str, images: ImageSet, origin: str) -> ImageSet:
    labels = "no labels"
    if images.classes:
        counts = images.counts()
        seen = np.flatnonzero(counts)
        labels = f"{len(seen):,} classes" + ", several an image" * images.is_multi_label
        if is_long := len(seen) > _CLASSES_SHOWN:
            labels += f", of {counts[seen].min():,} to {counts.max():,} images"
        each = (f"{images.classes[number]}: {counts[number]:,}" for number in seen)
        labels += f" ({some(each, 4 if is_long else _CLASSES_SHOWN)})"
    log.warning("%s: %s images from %s, with %s.", use, f"{len(images):,}", origin, labels)
    return images


def _hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    if len(images) < 2:
        raise LowvitError("One image cannot be split into training and validation. Add more images.")
    # The seed is fixed, so that labelling, training and evaluation agree on the split.
    order = np.random.RandomState(0).permutation(len(images))
    count = min(max(round(len(images) * _HELD_OUT), 1), _MOST_HELD_OUT)
    return images.subset(np.sort(order[count:])), images.subset(np.sort(order[:count]))


def open_splits(
    options: DataOptions,
    earlier: Listing | None = None,
    begun_with: Callable[[], str | None] = lambda: None,
    datasets: tuple[Any, Any] = (None, None),
) -> tuple[ImageSet, ImageSet]:
    """Training and validation images, in the places that they had ``earlier``.

    ``begun_with`` gives the fingerprint of the training images in the run or store that goes on. ``datasets`` take
    the place of ``--data`` and ``--val-data``.
    """
    data = _Data(options, datasets)
    if data.training is None:
        raise LowvitError(f"{options.data} has validation images but no train split. Put training images in one.")

    def opened(split: str, part: Part) -> ImageSet:
        return earlier.apply(split, data.open(part)) if earlier else data.open(part)

    training, part = opened("training", data.training), next(data.usable(), None)
    if part is None and data.candidates and begun_with() == training.fingerprint():
        part = data.candidates[0]  # it began with all of the training images, so none can be held out now
    if part is None:
        training, validation = _hold_out(training)
    else:
        validation = opened("validation", part)
    _tell("Training", training, data.training.title)
    return training, _tell("Validation", validation, part.title if part else "the same, held out at random")


def open_validation(options: DataOptions, seen: Seen = Seen(), dataset: Any = None) -> ImageSet:
    """The images to score: those for validation, the held-out part of a train split or of a model's own, or all."""
    data = _Data(options, (dataset, None))
    part, training = next(data.usable(), None), None
    if part:
        images, origin = data.open(part), part.title
        with suppress(LowvitError):  # then they are not the model's own, and scoring does not need them
            training = data.open(data.training) if seen.sets and data.training else None
    else:
        assert data.training
        images, origin = data.open(data.training), f"all of {data.training.title}"
        if data.is_split or (len(images) > 1 and _hold_out(images)[0].fingerprint() in seen.sets):
            (training, images), origin = _hold_out(images), f"{data.training.title}, held out at random"
    if training and training.fingerprint() in seen.sets:
        images = without_shared(images, training)
    if not (training and seen.sets[-1:] == (training.fingerprint(),)):  # or they are its run's own validation images
        check_unseen(images, seen)
    return _tell("Scoring", images, origin)

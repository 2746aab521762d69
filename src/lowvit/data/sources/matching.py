"""Match the classes of some images to those of a model."""

from dataclasses import replace
from pathlib import PurePath

import numpy as np
from timm.utils import natural_key

from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.torch_datasets import Items, NormalisedItems
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card
from lowvit.models.classes import as_numbers, is_unnamed, match_classes
from lowvit.models.settings import named
from lowvit.tasks.table import task_of


def _own_numbers(images: ImageSet, card: Card) -> list[int] | None:
    """The images' classes, if they are numbers that the model has."""
    numbers = as_numbers(images.classes)
    return numbers if numbers and max(numbers) < len(card.classes) and len(set(numbers)) == len(numbers) else None


def _matches(images: ImageSet, card: Card) -> list[int | None]:
    by_name = match_classes(images.classes, card)
    is_nameless = is_unnamed(card.classes) or all(match is None for match in by_name)
    return list(numbers) if is_nameless and (numbers := _own_numbers(images, card)) else by_name


def unknown_classes(images: ImageSet, card: Card) -> list[str]:
    """Those that have images, and fit none of the model's."""
    found = zip(images.classes, _matches(images, card), images.counts(), strict=True)
    return [name for name, match, count in found if match is None and count]


def _are_class_numbers(images: ImageSet, card: Card) -> bool:
    """Whether labels that are numbers can only be the model's own."""
    if not _own_numbers(images, card):
        return False
    if card.class_order == "numbers" or isinstance(images.source, Items):
        return True
    # ImageFolder puts the folder 10 before 2, so with those a number need not be its class's.
    widths = {len(name) for name in images.classes} | {len(str(len(card.classes) - 1))}
    is_folder = images.classes[images.labels.flat[0]] in PurePath(images.name(0)).parts[:-1]
    is_whole = len(images.classes) == len(card.classes)
    return (is_whole or is_unnamed(card.classes)) and (len(widths) == 1 or not is_folder)


def _in_order(images: ImageSet, card: Card) -> list[str] | None:
    """The images' classes as the model's, if their order is known."""
    if len(images.classes) != len(card.classes) or card.class_order == "numbers":
        return None
    if card.class_order:
        return sorted(images.classes, key=natural_key if card.class_order == "natural" else None)
    return list(images.classes) if isinstance(images.source, Items) and not as_numbers(images.classes) else None


def is_order_unknown(images: ImageSet, card: Card) -> bool:
    """Whether the images may have the model's classes, and nothing says which is which."""
    if is_unnamed(card.classes):
        could_fit = len(images.classes) == len(card.classes) or bool(_own_numbers(images, card))
        return could_fit and not (_in_order(images, card) or _are_class_numbers(images, card))
    return _matches(images, card) != match_classes(images.classes, card) and not _are_class_numbers(images, card)


def completed(card: Card, images: ImageSet) -> Card:
    """``card``, with the class names that the images give it. Fails where that would be a guess."""
    if not (task_of(card).classifies and images.classes):
        return card
    if images.is_multi_label and not task_of(card).multi_label:
        raise LowvitError(
            "Some images have several labels, and the model is not known to give several. If it has a sigmoid for "
            "each class, add --multi-label. Otherwise give each image one label, or pass --ignore-labels."
        )
    if is_order_unknown(images, card):
        fixes = ["--classes FILE, with its class names one on each line"]
        if is_unnamed(card.classes) and len(images.classes) == len(card.classes):
            fixes.insert(0, f"--class-order sorted if it was trained on {some(sorted(images.classes))} in that order")
        if _own_numbers(images, card):
            fixes.insert(0, "--class-order numbers if the label 2 is its class number 2")
        raise LowvitError(f"Nothing says which of the model's classes each label is. Add {'; or '.join(fixes)}.")
    if is_unnamed(card.classes) and (names := _in_order(images, card)):
        return named(card, names, "The data")
    # So that a part of the same images needs no flag later.
    is_by_number = _matches(images, card) == _own_numbers(images, card)
    return replace(card, class_order="numbers") if is_by_number else card


def relabel(images: ImageSet, card: Card) -> ImageSet:
    """The same images, labelled with the model's class numbers. Only a classifier keeps any."""
    if isinstance(images.source, NormalisedItems):
        images = replace(images, source=images.source.for_model(card.preprocessing))
    if not (task_of(card).classifies and images.classes):
        return images.unlabelled()
    if images.classes == card.classes:
        return images
    if unknown := unknown_classes(images, card):
        raise LowvitError(
            f"No one class of the model fits each of {some(unknown)}. Name them after its classes "
            f"({some(card.classes, 3)}) or by WordNet id, name its classes with --classes FILE or --class-order "
            "imagenet, or tune it on them with `lowvit train` in float. If they are not classes, pass --ignore-labels."
        )
    numbers = np.array([-1 if match is None else match for match in (*_matches(images, card), None)])
    labels = numbers.astype(np.min_scalar_type(-len(card.classes)))[images.labels]
    return replace(images, labels=labels, classes=card.classes)

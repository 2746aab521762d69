"""Match the classes of some images to those of a model."""

from dataclasses import replace

import numpy as np

from lowvit.console import log
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.torch_datasets import NormalisedItems
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card
from lowvit.models.classes import as_numbers, is_unnamed, match_classes
from lowvit.tasks.table import task_of

_OTHER_ORDER = "--classes FILE gives another order, with one name on each line."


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


def is_matched_by_number(images: ImageSet, card: Card) -> bool:
    """Whether only their numbers tie the images' classes to a model that has names for its own."""
    return not is_unnamed(card.classes) and _matches(images, card) != match_classes(images.classes, card)


def completed(card: Card, images: ImageSet, are_classes_given: bool) -> Card:
    """``card``, with what the images say and it does not: class names, and whether an image has several classes."""
    if not (task_of(card).reads_labels and images.classes):
        return card
    if images.is_multi_label and task_of(card).name != "labels":
        log.warning("Some images have several labels. As a guess, the model says yes or no to each class.")
        card = replace(card, task="labels")
    numbers = as_numbers(images.classes)
    if is_matched_by_number(images, card):
        log.warning("As a guess, the labels are the model's class numbers: 0 is %s. %s", card.classes[0], _OTHER_ORDER)
    elif are_classes_given or not is_unnamed(card.classes):
        pass
    elif _own_numbers(images, card):
        if (in_text_order := sorted(images.classes)) != sorted(images.classes, key=int):
            log.warning(
                "The model has no class names. As a guess, the labels are its class numbers. If it was trained on them "
                "in the order of text (%s), as ImageFolder has it, list them so in a file and give that as --classes.",
                some(in_text_order, 5),
            )
    elif len(images.classes) == len(card.classes) and unknown_classes(images, card):
        card = replace(card, classes=tuple(sorted(images.classes, key=int)) if numbers else images.classes)
        log.warning("The model has no class names. As a guess, they are %s. %s", some(card.classes, 12), _OTHER_ORDER)
    return card


def relabel(images: ImageSet, card: Card) -> ImageSet:
    """The same images, labelled with the model's class numbers. For any model but a classifier, they have no labels."""
    if isinstance(images.source, NormalisedItems):
        images = replace(images, source=images.source.for_model(card.preprocessing))
    if not (task_of(card).reads_labels and images.classes):
        return images.unlabelled()
    if images.classes == card.classes:
        return images
    if unknown := unknown_classes(images, card):
        raise LowvitError(
            f"No one class of the model fits each of {some(unknown)}. Name them after its classes "
            f"({some(card.classes, 3)}) or by WordNet id, name its classes with --classes FILE, or tune it on them "
            "with `lowvit train` in float. If they are not classes, pass --ignore-labels."
        )
    numbers = np.array([-1 if match is None else match for match in (*_matches(images, card), None)])
    labels = numbers.astype(np.min_scalar_type(-len(card.classes)))[images.labels]
    return replace(images, labels=labels, classes=card.classes)

"""Class names, and matching folder names to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from lowvit.models.card import Card


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _aliases(name: str) -> set[str]:
    return {_key(part) for part in re.split(r"[,/]", name)}


def name_classes(count: int, given: Sequence[str] | None) -> tuple[tuple[str, ...], ...]:
    """Names and WordNet ids for ``count`` classes. Without names, an ImageNet-sized classifier is ImageNet's."""
    subset = infer_imagenet_subset({"num_classes": count})
    if subset:
        info = ImageNetInfo(subset)
        ids = tuple(info.label_names())
        names = tuple(info.label_name_to_description(wordnet_id) for wordnet_id in ids)
        if not given or tuple(given) == ids:
            return names, ids
        if sum(bool(_aliases(a) & _aliases(b)) for a, b in zip(given, names, strict=True)) > 0.9 * count:
            return tuple(given), ids
    return tuple(map(str, given or range(count))), ()


def numbered(count: int) -> tuple[str, ...]:
    """The classes of a model that has no names for them."""
    return tuple(map(str, range(count)))


def in_class_order(names: Sequence[Any] | Mapping[Any, Any]) -> list[str]:
    """From a list of names, a mapping from numbers to names, or the reverse. Nothing if the numbers have gaps."""
    if not isinstance(names, Mapping):
        return list(map(str, names))
    is_reversed = all(type(value) is int for value in names.values())
    by_number = {str(v if is_reversed else k): str(k if is_reversed else v) for k, v in names.items()}
    numbers = list(map(str, range(len(names))))
    return [by_number[number] for number in numbers] if by_number.keys() == set(numbers) else []


def is_unnamed(classes: Sequence[str]) -> bool:
    return all(name.removeprefix("LABEL_") == str(number) for number, name in enumerate(classes))


def as_numbers(names: Sequence[str]) -> list[int] | None:
    return list(map(int, names)) if all(re.fullmatch(r"[0-9]{1,9}", name) for name in names) else None


def match_classes(names: Sequence[str], card: Card) -> list[int | None]:
    """The model's class for each name, or None where no one class fits. Two names never share a class."""
    # Tried in order: the exact name, one of its synonyms exactly, the name however spelt, and a synonym however spelt.
    exact, listed, spelt, synonyms = (defaultdict[str, set[int]](set) for _ in range(4))
    for index, name in [*enumerate(card.classes), *enumerate(card.wordnet_ids)]:
        exact[name].add(index)
        spelt[_key(name)].add(index)
        for alias in name.split(","):
            listed[alias.strip()].add(index)
        for alias in _aliases(name):
            synonyms[alias].add(index)

    claims = defaultdict[int, list[tuple[int, int]]](list)  # by class: how good each match is, and whose
    for place, name in enumerate(names):
        tries = exact[name], listed[name], spelt[_key(name)], set().union(*(synonyms[a] for a in _aliases(name)))
        rank, found = next(((rank, found) for rank, found in enumerate(tries) if found), (0, set()))
        if len(found) == 1:
            claims[min(found)].append((rank, place))
    matches: list[int | None] = [None] * len(names)
    for index, rivals in claims.items():
        (rank, place), *others = sorted(rivals)
        if not others or rank < others[0][0]:
            matches[place] = index
    return matches

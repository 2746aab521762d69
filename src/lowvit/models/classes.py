"""Class names, and matching folder names to them."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from timm.data import ImageNetInfo, infer_imagenet_subset

from lowvit.models.card import Card


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _aliases(name: str) -> set[str]:
    return {_key(part) for part in re.split(r"[,/]", name)}


def name_classes(count: int, given: Sequence[str] | None, pretrained: bool = True) -> tuple[tuple[str, ...], ...]:
    """Names and WordNet ids for ``count`` classes. Without names, an ImageNet-sized classifier is ImageNet's."""
    subset = infer_imagenet_subset({"num_classes": count})
    if subset and (given or pretrained):
        info = ImageNetInfo(subset)
        ids = tuple(info.label_names())
        names = tuple(info.label_name_to_description(wordnet_id) for wordnet_id in ids)
        if not given or tuple(given) == ids:
            return names, ids
        if sum(bool(_aliases(a) & _aliases(b)) for a, b in zip(given, names, strict=True)) > 0.9 * count:
            return tuple(given), ids
    return tuple(map(str, given or range(count))), ()


def match_classes(folders: Sequence[str], card: Card) -> list[int | None]:
    """The model's class for each folder name, or None where no one class fits."""
    # Tried in order: the exact name, the name or id however spelt, and one of several synonyms.
    exact, spelt, synonyms = (defaultdict[str, set[int]](set) for _ in range(3))
    for index, name in [*enumerate(card.classes), *enumerate(card.wordnet_ids)]:
        exact[name].add(index)
        spelt[_key(name)].add(index)
        for alias in _aliases(name):
            synonyms[alias].add(index)

    def find(folder: str) -> int | None:
        found = exact[folder] or spelt[_key(folder)] or set().union(*(synonyms[alias] for alias in _aliases(folder)))
        return min(found) if len(found) == 1 else None

    return [find(folder) for folder in folders]

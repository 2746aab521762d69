"""Labels that are more than classes. They only score a model, which still learns from its float self."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowvit.data.annotations.coco import find_boxes
from lowvit.data.annotations.masks import find_masks
from lowvit.data.sources.folders import Files
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card
from lowvit.tasks.table import task_of

# From photos, the --data that they came from and the card: for each photo a function that reads its truth, or None.
READERS: dict[str, Callable[[list[Path], Path, Card], Sequence[Callable[[], Any] | None]]] = {
    "masks": find_masks,
    "coco": find_boxes,
}


def annotated(images: ImageSet, card: Card) -> ImageSet:
    """With any annotations that lie beside them, of the kind that the model's task takes."""
    kind, source = task_of(card).annotations, images.source
    if not (kind and images.given_as and isinstance(source, Files)) or images.annotations:
        return images
    members = [member for member in images.members.tolist() if member not in source.removed]
    found = READERS[kind]([source.root / source.name(member) for member in members], images.given_as, card)
    if any(found) and (bare := [source.name(member) for member, own in zip(members, found, strict=True) if not own]):
        raise LowvitError(
            f"Some of the images have labels, but not {some(bare, 3)}. Label or remove those, or pass --ignore-labels."
        )
    return replace(images, annotations={m: own for m, own in zip(members, found, strict=True) if own})

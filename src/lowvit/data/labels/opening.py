"""From ``--labels`` to stored labels of either kind."""

import hashlib
from pathlib import Path

from lowvit.data.labels.codecs import Codec
from lowvit.data.labels.fkd import FkdFolder
from lowvit.data.labels.manifest import MANIFEST
from lowvit.data.labels.store import Store
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card
from lowvit.models.classes import as_numbers, is_unnamed, match_classes

Labels = Store | FkdFolder


def check_same_classes(names: list[str] | tuple[str, ...], count: int, student: Card, source: object) -> None:
    one_is_unnamed = is_unnamed(names) != is_unnamed(student.classes) and not as_numbers([*names, *student.classes])
    if one_is_unnamed and names and count == len(student.classes) and student.class_order != "numbers":
        raise LowvitError(
            f"Only one of {source} and the model names its classes, so they may be in another order. If they are in "
            "the same, add --class-order numbers."
        )
    found = [] if one_is_unnamed or tuple(names) == student.classes else match_classes(names, student)
    # A few names may be worded too differently to match, but none may match out of place.
    agree = all(match in (index, None) for index, match in enumerate(found)) and found.count(None) <= len(found) // 20
    if count != len(student.classes) or not agree:
        theirs = f"{count} ({some(names, 2)})" if names else count
        raise LowvitError(
            f"The classes of {source} are not the model's: {theirs} against {len(student.classes)} "
            f"({some(student.classes, 2)}). Use a teacher with the same classes, in the same order."
        )


def identity(labels: Labels, images: ImageSet) -> str:
    """Tells these labels from others, wherever they have moved and whichever form they are in."""
    return hashlib.sha256(labels.records(0).tobytes() + labels.records(len(images) - 1).tobytes()).hexdigest()


def read_as(labels: Labels, kind: str | None) -> None:
    """Decode ``labels`` as another type with the same records, as renormalised top-5 has with smoothed top-5."""
    if kind:
        codec = Codec(kind, labels.codec.classes)
        if codec.dtype != labels.codec.dtype:
            raise LowvitError(f"The labels are of type {labels.codec.kind}, not {kind}. Leave the type out.")
        labels.codec = codec


def open_labels(folder: Path, images: ImageSet, student: Card, kind: str | None) -> Labels:
    if not folder.is_dir():
        raise LowvitError(f"--labels {folder} is not a folder. Make one with `lowvit label`.")
    labels: Labels
    if (folder / MANIFEST).exists():
        labels = Store(folder, images)
        check_same_classes(labels.manifest.classes, labels.manifest.num_classes, student, folder)
    else:
        labels = FkdFolder(folder, images, len(student.classes))
    read_as(labels, kind)
    return labels

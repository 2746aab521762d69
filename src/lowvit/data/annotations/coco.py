"""A detector's true boxes, from a JSON file in COCO's format."""

import functools
import mmap
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

import msgspec
import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_convert

from lowvit import files
from lowvit.data.sources.folders import entries, index
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card, class_names_of
from lowvit.models.classes import match_classes
from lowvit.models.frame import Frame
from lowvit.tasks.boxes import CROWD

_Side = Annotated[float, msgspec.Meta(ge=1, le=1e6)]
_MOST_FILES = 20  # more JSON files in a folder are notes, one for each image


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: _Side
    width: _Side

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(self.file_name.replace("\\", "/"))


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: int | bool = 0


class _Category(msgspec.Struct):
    id: int
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def _read(path: Path) -> _File:
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=_File, strict=False)
    except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise LowvitError(
            f"Could not read {path} as COCO's boxes: {error}. Mend it, or give only the images."
        ) from error


def _has_boxes(path: Path) -> bool:
    """Unlike COCO's files of captions, and its files of people's keypoints, whose boxes are not all there are."""
    with files.reading(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        return min(text.find(b'"bbox"'), text.find(b'"categories"')) >= 0 > text.find(b'"num_keypoints"')


def _files_in(folder: Path) -> list[Path]:
    found = [e for e in entries(folder) if e.name.lower().endswith(".json") and e.is_file()] if folder.is_dir() else []
    few = found if len(found) <= _MOST_FILES else []
    return sorted(Path(entry.path) for entry in few if entry.stat().st_size and _has_boxes(Path(entry.path)))


def read_images(path: Path, image_root: Path | None) -> ImageSet:
    """Those that it lists. They lie beside it, or in a folder that is in or beside its own."""
    if not (names := [str(image.path) for image in _read(path).images]):
        raise LowvitError(f"{path} lists no images. Give another file.")
    near = [path.parent, path.parent / ".."]
    near += sorted(Path(entry.path) for folder in near for entry in entries(folder) if entry.is_dir())
    roots = {root.resolve() for root in ([image_root] if image_root else near) if (root / names[0]).is_file()}
    if path.parent.resolve() in roots:
        roots = {path.parent}
    if len(roots) != 1:
        raise LowvitError(
            f"{path} lists {names[0]}, which is in {some(roots) or 'no folder near it'}. Give --image-root."
        )
    root = roots.pop()
    source = index(root, ((name, (root / name).stat().st_size if (root / name).is_file() else 0) for name in names))
    return ImageSet(source, np.arange(len(names)), np.arange(len(names)), ()).unlabelled()


@dataclass(frozen=True)
class TrueBoxes:
    rows: list[tuple[float, ...]]  # left, top, width, height, class, and 1 or CROWD
    size: tuple[int, int]
    card: Card

    def __call__(self) -> Tensor:
        rows = torch.tensor(self.rows).view(-1, 6)
        shares = box_convert(rows[:, :4], "xywh", "xyxy") / torch.tensor(self.size[::-1]).repeat(2)
        return torch.column_stack(
            [Frame(self.size, self.card.preprocessing).corners_in_view(shares).float(), rows[:, 4:]]
        )


def _class_numbers(path: Path, file: _File, card: Card) -> dict[int, int]:
    """By category. Names decide, since ids may start at 0 or 1, and have gaps."""
    used, names = {annotation.category_id for annotation in file.annotations}, class_names_of(card)
    named = {number: f"id {number}" for number in used} | {c.id: c.name for c in file.categories if c.id in used}
    numbers = dict(zip(named, match_classes(list(named.values()), Card("", card.preprocessing, names)), strict=True))
    if unknown := [named[category] for category, number in numbers.items() if number is None]:
        raise LowvitError(
            f"No class of the model ({some(names, 3)}) fits {some(unknown)} in {path}. Name its classes with "
            "--classes FILE, or pass --ignore-labels."
        )
    return {category: number or 0 for category, number in numbers.items()}


def _boxes_in(path: Path, photos: list[Path], card: Card) -> dict[Path, TrueBoxes]:
    """Of the ``photos`` that it lists, by as much of their path as it gives, or else by their name."""
    file, by_path, by_name = _read(path), dict[tuple[str, ...], _Image](), defaultdict[str, list[_Image]](list)
    for image in file.images:
        by_path[image.path.parts] = image
        by_name[image.path.name].append(image)
    listed = {}
    for photo in photos:
        endings = (photo.parts[start:] for start in range(len(photo.parts)))
        images = [by_path[ending] for ending in endings if ending in by_path][:1] or by_name[photo.name]
        if len(images) == 1:
            listed[photo] = images[0]
    if not listed:
        return {}
    rows, numbers = defaultdict[int | str, list](list), _class_numbers(path, file, card)
    for each in file.annotations:
        rows[each.image_id].append((*each.bbox, numbers[each.category_id], CROWD if each.iscrowd else 1))
    return {photo: TrueBoxes(rows[i.id], (round(i.height), round(i.width)), card) for photo, i in listed.items()}


def find_boxes(photos: list[Path], data: Path, card: Card) -> list[TrueBoxes | None]:
    """``data`` is a COCO file, or a folder. Then the nearest such file to each photo counts, or one in annotations/."""
    if data.suffix.lower() == ".json":
        return list(map(_boxes_in(data, photos, card).get, photos))
    top, photos = Path(os.path.abspath(data)), [Path(os.path.abspath(photo)) for photo in photos]  # noqa: PTH100
    under, found, listing = defaultdict[Path, list[Path]](list), dict[Path, TrueBoxes](), functools.cache(_files_in)
    for photo in photos:
        for folder in photo.parents[: len(photo.parts) - len(top.parts)] if photo.is_relative_to(top) else ():
            under[folder].append(photo)
    for folder in sorted(under, key=lambda folder: -len(folder.parts)):
        left, sources = [photo for photo in under[folder] if photo not in found], dict[Path, Path]()
        for path in (*listing(folder), *listing(folder / "annotations")) if left else ():
            for photo, boxes in _boxes_in(path, left, card).items():
                if sources.setdefault(photo, path) != path:
                    raise LowvitError(f"{sources[photo]} and {path} both list {photo.name}. Give one as --data.")
                found[photo] = boxes
    return list(map(found.get, photos))

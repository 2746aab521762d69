"""The masks that lie beside a segmenter's images: in a folder such as masks/ beside images/, or as 0_mask.png."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lowvit import files
from lowvit.data.decode import MAX_PIXELS
from lowvit.data.sources.file_kinds import MASK_FILE, mask_folders, stem
from lowvit.data.sources.folders import entries
from lowvit.errors import LowvitError, some
from lowvit.models.card import Card
from lowvit.models.frame import Frame
from lowvit.tasks.masks import NO_CLASS, mask_classes

_WHITE = 255
_NOT_CLASSES = "depth", "object", "instance"  # other maps that data sets publish beside their masks


def _bad(path: Path, reason: str) -> LowvitError:
    return LowvitError(f"The mask {path} {reason}. Give a PNG of class numbers, or pass --ignore-labels.")


@dataclass(frozen=True)
class Mask:
    path: Path
    card: Card

    def __call__(self) -> tuple[Tensor, Frame]:
        with files.reading(self.path, Image.DecompressionBombError), Image.open(self.path, formats=["PNG"]) as image:
            if image.width * image.height > MAX_PIXELS:
                raise _bad(self.path, f"has more than {MAX_PIXELS:,} pixels")
            levels = np.atleast_3d(np.asarray(image))[..., : 3 if image.mode.startswith("RGB") else 1]
        if (levels != levels[..., :1]).any():
            raise _bad(self.path, "holds colours")
        numbers, count = torch.from_numpy(levels[..., 0].astype(np.int32)), len(mask_classes(self.card))
        is_white = (numbers == _WHITE) & (count <= _WHITE)
        if count == 2 and not (numbers == 1).any():  # white on black
            numbers = numbers.masked_fill(is_white, 1)
        else:
            numbers = (numbers - int(self.card.reduces_labels)).masked_fill(is_white, NO_CLASS)
        if (highest := int(numbers.max())) >= count:
            raise _bad(self.path, f"has the class {highest}, and the model has {count} classes")
        return numbers.long(), Frame((len(numbers), numbers.shape[1]), self.card.preprocessing)


def find_masks(photos: list[Path], data: Path, card: Card) -> list[Mask | None]:
    """A mask has its photo's stem, and the same path from its own folder."""

    @functools.cache
    def pngs(folder: Path, only_marked: bool) -> dict[str, Path]:
        names = [e.name for e in entries(folder) if e.name.lower().endswith(".png")] if folder.is_dir() else []
        marked = {MASK_FILE.sub("", name): folder / name for name in sorted(names)[::-1] if MASK_FILE.search(name)}
        return marked if only_marked else marked | {stem(name): folder / name for name in names}

    @functools.cache
    def beside(folder: Path) -> list[Path]:
        """The folders of masks that match it."""
        if folder == folder.parent or not folder.is_relative_to(top):
            return []
        names = [
            e.name for e in entries(folder.parent) if e.is_dir() and mask_folders([folder.name, e.name]) == {e.name}
        ]
        own = [folder.parent / name for name in sorted(names) if not any(w in name.lower() for w in _NOT_CLASSES)]
        return own + [each / folder.name for each in beside(folder.parent)]

    def find(photo: Path) -> Mask | None:
        places = [pngs(photo.parent, True), *(pngs(folder, False) for folder in beside(photo.parent))]
        found = [place[photo.stem] for place in places if photo.stem in place]
        if len(found) > 1:
            raise LowvitError(f"{photo} has several masks: {some(found)}. Keep one, or pass --ignore-labels.")
        return Mask(found[0], card) if found else None

    top = Path(os.path.abspath(data if data.is_dir() else data.parent))  # noqa: PTH100  (links stay as they are)
    return [find(Path(os.path.abspath(photo))) for photo in photos]  # noqa: PTH100

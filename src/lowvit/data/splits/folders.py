"""Which folders of images are wrappers, which are splits, and which are classes."""

import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowvit.data.sources.file_kinds import is_photo, mask_folders
from lowvit.data.sources.folders import entries, walk
from lowvit.data.sources.split_names import EXACT, Role, role_of, roles_in
from lowvit.errors import LowvitError, some

_NO_CLASS = re.compile(r"(?i)(jpeg)?(images|imgs)[\W_\d]*")


class Folder(NamedTuple):
    path: Path
    has_masks: bool  # then the folders in it are places or scenes, and not classes


def images_under(folder: Path, most: int = 1) -> int:
    return len(list(islice((name for name, _ in walk(folder, in_order=False) if is_photo(name)), most)))


def has_loose_images(folder: Path) -> bool:
    return any(is_photo(entry.name) and not entry.is_dir() for entry in entries(folder))


def _folders_and_masks(folder: Path) -> tuple[list[Path], bool]:
    found = sorted(Path(entry.path) for entry in entries(folder) if entry.is_dir() and images_under(Path(entry.path)))
    masks = mask_folders([path.name for path in found])
    return [path for path in found if path.name not in masks], bool(masks)


def image_folders(folder: Path) -> list[Path]:
    return _folders_and_masks(folder)[0]


def _innermost(folder: Path, has_masks: bool = False) -> Folder:
    """Past the folders that unpacking an archive leaves around its content, and into images beside masks."""
    while True:
        inner, are_masks_here = _folders_and_masks(folder)
        has_masks |= are_masks_here
        if len(inner) != 1 or has_loose_images(folder) or role_of(inner[0].name) not in (None, role_of(folder.name)):
            return Folder(folder, has_masks)
        if has_loose_images(inner[0]) and not are_masks_here:
            return Folder(folder, has_masks)
        folder = inner[0]


def _splits_among(root: Path, folders: list[Path]) -> dict[Role | None, Path]:
    """Nothing if ``folders`` are classes, of which one may well be called train or test_tube."""
    folders = [folder for folder in folders if len(roles_in(folder.name)) < 2]  # train_val is neither
    named = [folder for folder in folders if role_of(folder.name)]
    exact = [folder for name in EXACT for folder in named if folder.name.lower() == name]
    roles = [role_of(folder.name) for folder in named]
    has_rivals = len(named) < len(folders) or len(set(roles)) < len(roles)
    is_pair = len({role_of(folder.name) for folder in exact}) > 1
    if has_rivals and not is_pair and all(has_loose_images(folder) for folder in named):
        return {}
    if not exact and len(folders) > 2 * len(named):
        return {}
    chosen: dict[Role | None, Path] = {}
    for role in dict.fromkeys(roles):
        own = [f for f in exact if role_of(f.name) == role][:1] or [f for f in named if role_of(f.name) == role]
        if len(own) > 1:
            raise LowvitError(f"{root} has {some(f.name for f in own)}. Give one as --data, and one as --val-data.")
        chosen[role] = own[0]
    return chosen


def find_splits(path: Path) -> tuple[dict[Role | None, Folder], list[str]]:
    """The folder of each split, or under None that of all images; and the folders that are in no split."""
    root = _innermost(path)
    folders = image_folders(root.path)
    if not (splits := _splits_among(root.path, folders)):
        return {None: root}, []
    ignored = [folder.name for folder in folders if folder not in splits.values()]
    return {role: _innermost(folder, root.has_masks) for role, folder in splits.items()}, ignored


def check_are_classes(root: Path) -> None:
    folders = image_folders(root)
    for folder in folders if len(folders) > 1 else ():
        if _NO_CLASS.fullmatch(folder.name):
            raise LowvitError(
                f"{root} has {some(f.name for f in folders)}, and {folder.name} is hardly a class. Give --data "
                f"{folder}, or pass --ignore-labels to take them all."
            )
        roles = set() if has_loose_images(folder) else {role_of(inner.name) for inner in image_folders(folder)}
        if "train" in roles and roles & {"val", "test"}:
            raise LowvitError(
                f"{folder} has splits of its own. Give --data {folder}, or if it is a class, put its images in "
                f"train/{folder.name} and val/{folder.name}."
            )

"""What a path holds: which kind of data, and which splits."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lowvit.console import log
from lowvit.data.decode import is_image
from lowvit.data.sources.columns import Role, role_of
from lowvit.data.sources.csv_files import CsvFile
from lowvit.data.sources.folders import entries, scan, walk
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.shards import read_shards
from lowvit.data.sources.tables import Table, columns_of, read_table, splits_in
from lowvit.errors import LowvitError, some

_KINDS = {".csv": "CSV", ".tsv": "CSV", ".parquet": "Parquet", ".tar": "tar", ".tgz": "tar", ".tar.gz": "tar"}
_OPTIONS = {"folders": "", "tar": "image_column label_column label_separator"}  # tables take all
_EXACT = ("train", "training", "val", "valid", "validation", "test")  # in the order of preference
_FEW = 3  # images, such as those of a README


class Part(NamedTuple):
    title: str
    open: Callable[[], ImageSet]


@dataclass
class Layout:
    kind: str
    parts: dict[Role | None, Part]  # under None, images that are not split
    ignored: list[str] = field(default_factory=list)

    def takes(self, option: str) -> bool:
        return option in _OPTIONS.get(self.kind, option)


def _kind(name: str) -> str | None:
    return next((kind for suffix, kind in _KINDS.items() if name.lower().endswith(suffix)), None)


def _images_under(folder: Path, most: int = 1) -> int:
    return len(list(islice((name for name, _ in walk(folder, in_order=False) if is_image(name)), most)))


def _has_loose_images(folder: Path) -> bool:
    return any(is_image(entry.name) and not entry.is_dir() for entry in entries(folder))


def _image_folders(folder: Path) -> list[Path]:
    return sorted(Path(entry.path) for entry in entries(folder) if entry.is_dir() and _images_under(Path(entry.path)))


def _innermost(folder: Path) -> Path:
    """Past the folders that unpacking an archive leaves around its content."""
    while len(inner := _image_folders(folder)) == 1 and not _has_loose_images(folder):
        if _has_loose_images(inner[0]) or role_of(inner[0].name) not in (None, role_of(folder.name)):
            break
        folder = inner[0]
    return folder


def _split_folders(root: Path, folders: list[Path]) -> dict[Role | None, Path]:
    """Nothing if ``folders`` are classes, of which one may well be called train or test_tube."""
    named = [folder for folder in folders if role_of(folder.name)]
    exact = [folder for name in _EXACT for folder in named if folder.name.lower() == name]
    roles = [role_of(folder.name) for folder in named]
    has_rivals = len(named) < len(folders) or len(set(roles)) < len(roles)
    is_pair = len({role_of(folder.name) for folder in exact}) > 1
    if has_rivals and not is_pair and all(_has_loose_images(folder) for folder in named):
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


def _of_folders(root: Path, options: DataOptions) -> Layout:
    root = _innermost(root)
    folders = _image_folders(root)
    chosen = {role: _innermost(folder) for role, folder in _split_folders(root, folders).items()} or {None: root}
    ignored = [f.name for f in folders if None not in chosen and not any(p.is_relative_to(f) for p in chosen.values())]
    for folder in folders[:_FEW] if None in chosen else ():
        if {"train", "val"} <= {role_of(inner.name.replace("test", "val")) for inner in _image_folders(folder)}:
            log.warning("%s has splits of its own, but is taken for a class. If it is none, give it as --data.", folder)
    parts = {
        role: Part(str(path), functools.partial(scan, path, options.ignore_labels)) for role, path in chosen.items()
    }
    return Layout("folders", parts, ignored)


def _table_parts(table: Table, title: str, role: Role | None, options: DataOptions) -> Layout:
    columns, kind = columns_of(table, options), "CSV" if isinstance(table, CsvFile) else "Parquet"
    read = functools.partial(read_table, table, columns, options)
    if not columns.split:
        return Layout(kind, {role: Part(f"{title} ({columns})", read)})
    found = splits_in(table, columns.split)
    ignored = [f"rows whose split is {value!r}" for value in found.pop(None, [])]
    if not found:
        raise LowvitError(
            f"{title} has only {some(ignored)}. Write train, val or test, or give another --split-column."
        )
    parts = {own: Part(f"{title} ({columns})", functools.partial(read, values)) for own, values in found.items()}
    return Layout(kind, parts, ignored)


def _of_group(kind: str, paths: list[Path], role: Role | None, options: DataOptions) -> Layout:
    title = some(paths, 1)
    if kind == "tar":
        return Layout(kind, {role: Part(title, functools.partial(read_shards, paths, options))})
    if kind == "Parquet":
        from lowvit.data.sources.parquet import ParquetFiles  # pyarrow is large, and only this needs it

        return _table_parts(ParquetFiles(paths), title, role, options)
    if len(paths) > 1:
        raise LowvitError(f"There are several tables: {some(paths)}. Give one as --data, and one as --val-data.")
    return _table_parts(CsvFile(paths[0], options.image_column), title, role, options)


def _of_files(root: Path, kind: str, names: Iterable[str], options: DataOptions) -> Layout:
    """A file's split is in its name, or else in that of a folder."""
    groups, homes = defaultdict[Role | None, list[Path]](list), set()
    for name in names:
        steps = name.split("/")
        place = next((place for place in reversed(range(len(steps))) if role_of(steps[place])), None)
        groups[None if place is None else role_of(steps[place])].append(root / name)
        if place is not None and role_of(steps[place]) == "train":
            homes.add(root.joinpath(*(step for step in steps[:place] if not role_of(step))))
    if len(homes) > 1:
        raise LowvitError(f"{root} holds several data sets: {some(sorted(homes))}. Give one of them.")
    layout = Layout(kind, {}, [path.name for path in groups.pop(None, [])] if "train" in groups else [])
    for role, paths in groups.items():
        own = _of_group(kind, paths, role, options)
        layout.parts, layout.ignored = own.parts | layout.parts, layout.ignored + own.ignored
    return layout


def _tables_label(root: Path, tables: list[str], folders: Layout) -> bool:
    """Whether the tables beside some folders of images hold their labels, as they do beside a lone ``images``."""
    inner = _image_folders(root)
    if None in folders.parts and len(inner) > 1:
        return False
    if None in folders.parts and inner:
        return not _has_loose_images(root)
    if not any(map(_image_folders, inner)):
        log.warning(
            "The images' folders give no labels. If %s does, give it as --data.",
            root / min(tables, key=lambda name: role_of(name) != "train"),
        )
    return False


def find_layout(path: Path, options: DataOptions) -> Layout:
    if not path.is_dir():
        kind = "CSV" if path.suffix.lower() == ".txt" else _kind(path.name)
        if not (kind and path.is_file()):
            raise LowvitError(f"{path} is not a folder, or a CSV, Parquet or tar file. Unpack it, or save it as CSV.")
        return _of_group(kind, [path], None, options)
    if _images_under(path, _FEW) < _FEW:
        names = [name for name, _ in walk(path)]
        for kind in "Parquet", "tar":
            if found := [name for name in names if _kind(name) == kind]:
                return _of_files(path, kind, found, options)
    tables = sorted(entry.name for entry in entries(path) if _kind(entry.name) == "CSV")
    layout = _of_folders(path, options)
    if tables and (not _images_under(path) or (not options.ignore_labels and _tables_label(path, tables, layout))):
        return _of_files(path, "CSV", tables, options)
    return layout

"""What a path holds: which kind of data, and which splits."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from lowvit.data.annotations.coco import read_images
from lowvit.data.sources.cells import quoted
from lowvit.data.sources.folders import scan
from lowvit.data.sources.images import ImageSet
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.shards import read_shards
from lowvit.data.sources.split_names import Role, files_by_split
from lowvit.data.splits.companions import labelling_tables, shards_under
from lowvit.data.splits.folders import check_are_classes, find_splits
from lowvit.data.tables.table import columns_of, read_table, splits_in
from lowvit.data.tables.table_files import kind_of, open_table
from lowvit.errors import LowvitError, some

_OPTIONS = {"folders": "", "coco": "image_root", "tar": "image_column label_column label_separator"}  # tables take all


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


def _of_group(paths: list[Path], role: Role | None, options: DataOptions, has_split_folders: bool = False) -> Layout:
    if kind_of(paths[0].name) == "tar":
        return Layout("tar", {role: Part(some(paths, 1), functools.partial(read_shards, paths, options))})
    columns = columns_of(table := open_table(paths, options), options)
    if has_split_folders and not (role or columns.split):
        columns = columns._replace(split=columns.image)
    title, read = f"{some(paths, 1)} ({columns})", functools.partial(read_table, table, columns, options)
    if not columns.split:
        return Layout("table", {role: Part(title, read)})
    found = splits_in(table, columns)
    ignored = [f"rows whose split is {quoted(value)}" for value in found.pop(None, [])]
    if not found and columns.split == columns.image:
        raise LowvitError(
            f"{paths[0]} does not say which split's folder each image is in. Give --data {paths[0]}, or pass "
            "--ignore-labels."
        )
    if not found:
        raise LowvitError(
            f"{paths[0]} has only {some(ignored)}. Write train, val or test, or give another --split-column."
        )
    return Layout(
        "table", {own: Part(title, functools.partial(read, values)) for own, values in found.items()}, ignored
    )


def _of_files(root: Path, names: Iterable[str], options: DataOptions, has_split_folders: bool = False) -> Layout:
    groups, ignored = files_by_split(root, names)
    layout = Layout("", {}, ignored)
    for role, paths in groups.items():
        own = _of_group(paths, role, options, has_split_folders)
        if twice := own.parts.keys() & layout.parts.keys():
            raise LowvitError(
                f"{paths[0]} and another table both have a {twice.pop()} split. Give one as --data, and one as "
                "--val-data."
            )
        layout = Layout(own.kind, layout.parts | own.parts, layout.ignored + own.ignored)
    return layout


def find_layout(path: Path, options: DataOptions) -> Layout:
    if path.suffix.lower() == ".json" and path.is_file():
        return Layout("coco", {None: Part(str(path), functools.partial(read_images, path, options.image_root))})
    if not path.is_dir():
        if not (kind_of(path.name) and path.is_file()):
            raise LowvitError(
                f"{path} is not a folder, or a CSV, COCO, Parquet or tar file. Unpack it, or save it as CSV."
            )
        return _of_group([path], None, options)
    if shards := shards_under(path, options):
        return _of_files(path, shards, options)
    splits, ignored = find_splits(path)
    if tables := labelling_tables(path, splits, options):
        return _of_files(path, tables, options, None not in splits)
    parts = {}
    for role, (folder, has_masks) in splits.items():
        if not (is_unlabelled := has_masks or options.ignore_labels):
            check_are_classes(folder)
        parts[role] = Part(str(folder), functools.partial(scan, folder, is_unlabelled, options.skip_unreadable))
    return Layout("folders", parts, ignored)

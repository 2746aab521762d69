"""Tables with a row for each image: their splits, their labels, and the files that their paths name."""

import functools
import os
import stat
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lowvit.console import log
from lowvit.data.decode import SUFFIXES
from lowvit.data.sources.cells import LabelCells, as_text, marks_in, quoted
from lowvit.data.sources.columns import Columns, choose_columns, role_in_column
from lowvit.data.sources.file_kinds import is_photo, is_unreadable_kind, mask_folders, unreadable
from lowvit.data.sources.folders import entries, index
from lowvit.data.sources.images import ImageSet, Source
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.split_names import Role, role_of, variants_among
from lowvit.errors import LowvitError, some

_PEEKED, _TRIED = 200, 20  # rows
_MOST_PEEKED = 200_000  # cells
_LONGEST_PATH = 1024


class Table(ABC):
    path: Path  # of its first file
    names: list[str]  # of its columns

    @abstractmethod
    def rows(self, columns: Sequence[str]) -> Iterator[Sequence[Any]]: ...

    def embedded(self, column: str) -> Source | None:
        """The images themselves, if the column holds more than their paths."""
        return None

    def holds_content(self, column: str) -> bool:
        return False

    def class_names(self, column: str) -> list[str]:
        """What the column's numbers stand for, if the table says."""
        return []


def _values(table: Table, column: str) -> Iterator[str]:
    return (str(cell) for (cell,) in table.rows([column]))


def _split_of(cell: Any, columns: Columns) -> str:
    """Where the paths serve for the splits, the split is the first folder that is named for one."""
    if columns.split != columns.image:
        return "" if cell is None else str(cell)
    return next(filter(role_of, as_path(cell).split("/")[:-1]), "")


def columns_of(table: Table, options: DataOptions) -> Columns:
    holding = [name for name in table.names if table.holds_content(name)]
    light = [name for name in table.names if name not in holding]
    first = list(islice(table.rows(light), max(min(_PEEKED, _MOST_PEEKED // len(light)), 1))) if light else []
    cells: dict[str, list[Any]] = {name: [] for name in table.names}
    cells |= {name: [row[place] for row in first] for place, name in enumerate(light)}
    holding = holding or [n for n in cells if any(isinstance(c, str) and is_photo(c.strip()) for c in cells[n])]
    return choose_columns(table.path, cells, dict.fromkeys(holding), functools.partial(_values, table), options)


def splits_in(table: Table, columns: Columns) -> dict[Role | None, list[str]]:
    """The values of the splits' column, by what they stand for."""
    found: dict[Role | None, list[str]] = {}
    column = columns.split or ""
    values = dict.fromkeys(_split_of(cell, columns) for (cell,) in table.rows([column]))
    variants = variants_among(list(filter(role_of, values)))
    for value in values:
        found.setdefault(None if value in variants else role_in_column(column, value), []).append(value)
    return found


def _size(path: str) -> int:
    try:
        found = os.stat(path)  # noqa: PTH116  (several times faster)
    except (OSError, ValueError):
        return 0
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


def as_path(cell: Any) -> str:
    return ("" if cell is None else str(cell)).strip().replace("\\", "/")


def _locate(table: Path, first: list[str], role: Role | None, options: DataOptions) -> tuple[Path, str]:
    """The folder that the paths start from, and the suffix that they lack."""
    suffixes = [""] if any(map(is_photo, first)) else ["", *sorted(SUFFIXES), ".JPG", ".JPEG", ".PNG"]
    inner = sorted(Path(entry.path) for entry in entries(table.parent) if entry.is_dir())
    inner = [folder for folder in inner if not mask_folders([folder.name, "images"])]
    role = role or role_of(table.stem)
    own = [folder for folder in inner if role and role_of(folder.name) == role]
    above = [folder for folder in table.parents[1:] if folder.is_relative_to(options.data)]
    tries = [table.parent], own, inner, above, [Path()]
    for roots in [[options.image_root]] if options.image_root else tries:
        counts = {
            (root, end): sum(bool(_size(f"{root / name}{end}")) for name in first) for root in roots for end in suffixes
        }
        best = [place for place, count in counts.items() if 0 < count == max(counts.values())]
        if len({root for root, _ in best}) > 1:
            raise LowvitError(
                f"The paths in {table} fit {some(root for root, _ in best)}. Choose one with --image-root."
            )
        if len(ends := sorted({end.lower() for _, end in best})) > 1:
            raise LowvitError(f"The paths in {table} fit files that end in {some(ends)}. Write them with their suffix.")
        if best:
            return best[0]
    raise LowvitError(
        f"{table} lists {some(map(quoted, first), 2)}, which are not in {options.image_root or table.parent}. "
        "Give their folder with --image-root, or another --image-column."
    )


def _distinct(keys: array, source: object) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows that name an image first, and if any image has more, each row's place among those."""
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return np.arange(len(keys)), None
    _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
    log.warning("%d row(s) of %s repeat an image, which counts once.", len(keys) - len(firsts), source)
    return np.sort(firsts), np.argsort(np.argsort(firsts))[owners]


def read_table(table: Table, columns: Columns, options: DataOptions, values: Sequence[Any] | None = None) -> ImageSet:
    """The images whose split is one of ``values``, or all."""
    declared = columns.labels if len(columns.labels) > 1 else [n for c in columns.labels for n in table.class_names(c)]
    cells = LabelCells(table.path, options.label_separator, declared)
    source = table.embedded(columns.image)
    read = [*([] if source else [columns.image]), *([columns.split] if columns.split else []), *columns.labels]
    start, role = len(read) - len(columns.labels), role_in_column(columns.split or "", values[0]) if values else None

    def chosen() -> Iterator[tuple[int, Sequence[Any]]]:
        rows = enumerate(table.rows(read))
        return ((place, row) for place, row in rows if not values or _split_of(row[start - 1], columns) in values)

    def add_labels(row: Sequence[Any]) -> None:
        if len(columns.labels) > 1:
            cells.add(marks_in(columns.labels, row[start:], table.path))
        else:
            cells.add(row[start] if columns.labels else None)

    def files(root: Path, suffix: str) -> Iterator[tuple[str, int]]:
        for _, row in chosen():
            if not (name := as_path(row[0])):
                shown = some(quoted(as_text(cell)) for cell in row[1:])
                raise LowvitError(f"{table.path} has a row without a path: {shown}. Remove it.")
            if len(name) > _LONGEST_PATH:
                raise LowvitError(
                    f"{table.path} has {quoted(name)} for a path, of over {_LONGEST_PATH:,} characters. "
                    "Check --image-column."
                )
            if is_unreadable_kind(name) and not options.skip_unreadable:
                raise unreadable(table.path, [name])
            add_labels(row)
            keys.append(hash(os.path.normpath(name) if "./" in name or "//" in name else name))
            yield name + suffix, _size(os.path.join(root, name + suffix))  # noqa: PTH118  (faster)

    if not (first := [row for _, row in islice(chosen(), _TRIED)]):
        raise LowvitError(f"{table.path} has no rows. Give a table with a row for each image.")
    keys, owners = array("q"), None
    if source:
        for place, row in chosen():
            add_labels(row)
            keys.append(place)
        members = np.array(keys)
    else:
        root, suffix = _locate(table.path, [as_path(row[0]) for row in first], role, options)
        source = index(root, files(root, suffix))
        members, owners = _distinct(keys, table.path)
    labels, kinds = cells.read()
    if owners is not None and not options.merge_rows and (differs := kinds != kinds[members][owners]).any():
        raise LowvitError(
            f"{table.path} has rows with different labels for {quoted(source.name(int(differs.argmax())))}. Remove the "
            "wrong ones, or pass --merge-rows if an image has them all."
        )
    return labels.images(source, members, owners)

"""Tables with a row for each image: their splits, their labels, and the files that their paths name."""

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
from lowvit.data.decode import SUFFIXES, is_image
from lowvit.data.sources.columns import (
    Columns,
    Role,
    as_text,
    check_not_joined,
    choose_columns,
    labels_in,
    marked,
    role_in_column,
    role_of,
)
from lowvit.data.sources.folders import entries, index
from lowvit.data.sources.images import ImageSet, LabelList, Source
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, some

_PEEKED, _TRIED = 200, 20  # rows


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


def columns_of(table: Table, options: DataOptions) -> Columns:
    light = [name for name in table.names if not table.holds_content(name)]
    first = list(islice(table.rows(light), _PEEKED)) if light else []
    cells = {name: [row[light.index(name)] for row in first] if name in light else [] for name in table.names}
    holding = [name for name in table.names if name not in light]
    holding = holding or [
        name for name in light if any(isinstance(c, str) and is_image(c.strip()) for c in cells[name])
    ]
    return choose_columns(table.path, cells, holding, options)


def splits_in(table: Table, column: str) -> dict[Role | None, list[Any]]:
    """The values of the column, by what they stand for."""
    found: dict[Role | None, list[Any]] = {}
    for value in dict.fromkeys(row[0] for row in table.rows([column])):
        found.setdefault(role_in_column(column, value), []).append(value)
    return found


def _size(path: str) -> int:
    try:
        found = os.stat(path)  # noqa: PTH116  (several times faster)
    except (OSError, ValueError):
        return 0
    return found.st_size if stat.S_ISREG(found.st_mode) else 0


def _as_path(cell: Any) -> str:
    return ("" if cell is None else str(cell)).strip().replace("\\", "/")


def _locate(table: Path, first: list[str], role: Role | None, options: DataOptions) -> tuple[Path, str]:
    """The folder that the paths start from, and the suffix that they lack."""
    suffixes = [""] if any(map(is_image, first)) else ["", *sorted(SUFFIXES), ".JPG", ".JPEG", ".PNG"]
    inner = sorted(Path(entry.path) for entry in entries(table.parent) if entry.is_dir())
    own = [folder for folder in inner if role_of(folder.name) == (role or role_of(table.stem) or "train")]
    for roots in [[options.image_root]] if options.image_root else ([table.parent], own, inner, [Path()]):
        counts = {
            (root, end): sum(bool(_size(f"{root / name}{end}")) for name in first) for root in roots for end in suffixes
        }
        best = [place for place, count in counts.items() if 0 < count == max(counts.values())]
        if len({root for root, _ in best}) > 1:
            raise LowvitError(
                f"The paths in {table} fit {some(root for root, _ in best)}. Choose one with --image-root."
            )
        if best:
            return best[0]
    raise LowvitError(
        f"{table} lists {some(map(repr, first), 2)}, which are not in {options.image_root or table.parent}. Give their "
        "folder with --image-root, or another --image-column."
    )


def _distinct(keys: array, source: object) -> tuple[np.ndarray, np.ndarray | None]:
    """The rows that name an image first, and if any image has more, each row's place among those."""
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():
        return np.arange(len(keys)), None
    _, firsts, owners = np.unique(keys, return_index=True, return_inverse=True)
    log.warning(
        "%d row(s) of %s repeat an image. It counts once, with all its labels.", len(keys) - len(firsts), source
    )
    return np.sort(firsts), np.argsort(np.argsort(firsts))[owners]


def read_table(table: Table, columns: Columns, options: DataOptions, values: Sequence[Any] | None = None) -> ImageSet:
    """The images whose split is one of ``values``, or all."""
    declared = columns.labels if len(columns.labels) > 1 else [n for c in columns.labels for n in table.class_names(c)]
    labels, by_number = LabelList(declared), {str(number): name for number, name in enumerate(declared)}
    source = table.embedded(columns.image)
    read = [*([] if source else [columns.image]), *([columns.split] if columns.split else []), *columns.labels]
    start, role = len(read) - len(columns.labels), role_in_column(columns.split or "", values[0]) if values else None

    def chosen() -> Iterator[tuple[int, Sequence[Any]]]:
        return ((place, row) for place, row in enumerate(table.rows(read)) if not values or row[start - 1] in values)

    def add_labels(row: Sequence[Any]) -> None:
        if len(columns.labels) == 1:
            names = labels_in(row[start], options.label_separator)
            labels.add([by_number.get(name, name) for name in names] if declared else names)
        else:
            labels.add(marked(columns.labels, row[start:], table.path))

    def files(root: Path, suffix: str) -> Iterator[tuple[str, int]]:
        for _, row in chosen():
            if not (name := _as_path(row[0])):
                raise LowvitError(f"{table.path} has a row without a path: {some(map(as_text, row[1:]))}. Remove it.")
            add_labels(row)
            keys.append(hash(name))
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
        root, suffix = _locate(table.path, [_as_path(row[0]) for row in first], role, options)
        source = index(root, files(root, suffix))
        members, owners = _distinct(keys, table.path)
    images = labels.images(source, members, owners)
    if not (declared or options.label_separator):
        check_not_joined(images.classes, table.path)
    return images

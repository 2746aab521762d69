"""What a column of labels says. Only all its cells show whether each is a name, several, or a mark for each class."""

import ast
import functools
import math
import re
import warnings
from array import array
from collections.abc import Collection, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np

from lowvit.data.sources.images import LabelList, composed
from lowvit.errors import LowvitError

LONGEST_LABEL, _SHOWN = 500, 60  # characters
MARKS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}

_IN_LISTS = {"0": False, "1": True, "False": False, "True": True, "false": False, "true": True}
_NUMBER = re.compile(r"-?\d+(\.\d*)?(e-?\d+)?")
_ITEM = re.compile(rf"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|{_NUMBER.pattern}|[Tt]rue|[Ff]alse)""")
_OTHER_COLUMN = "Name another --label-column, or pass --ignore-labels."


def quoted(value: object) -> str:
    """Users' text, short enough for a message."""
    text = str(value)
    return repr(text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]}...{text[-_SHOWN // 2 :]}")


def _stripped(cell: Any) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    text = cell.decode("utf-8-sig", "replace") if isinstance(cell, bytes) else str(cell)
    return composed(text.replace("\0", "").strip())


def as_text(cell: Any) -> str:
    """pandas writes 3 as 3.0 in a column that has gaps."""
    return re.sub(r"^(-?[0-9]+)(\.0*|,0+)$", r"\1", _stripped(cell))


_as_name = functools.lru_cache(maxsize=2**14, typed=True)(as_text)


def marks_in(columns: Sequence[str], cells: Sequence[Any], origin: object) -> list[int]:
    """A 0 or 1 for each column."""
    marks = [
        MARKS.get(cell) if type(cell) is str and cell in MARKS else MARKS.get(as_text(cell).lower()) for cell in cells
    ]
    if None in marks:
        place = marks.index(None)
        raise LowvitError(
            f"{origin} has {quoted(cells[place])} under {quoted(columns[place])}, where 0 or 1 belongs. Check "
            "--label-column."
        )
    return [1 if mark else 0 for mark in marks]


def _written_list(text: str) -> list[Any] | None:
    """The items of a list as Python, numpy or JSON writes it."""
    is_list = text[:1] + text[-1:] == "[]" or (text[:1] + text[-1:] in ("()", "{}") and text[1] in "'\"")
    if is_list and not _ITEM.sub("", text[1:-1]).strip(", \r\n"):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) if item[0] in "'\"" else item for item, *_ in _ITEM.findall(text)]
    return None


def _default_separator(texts: Collection[str], origin: object) -> str:
    """Semicolons, commas and spaces stand inside names as well as between them."""

    def unclear(text: str, separator: str) -> LowvitError:
        return LowvitError(
            f"The label {quoted(text)} in {origin} could be one class or several. Give --label-separator "
            f"'{separator}' for several, or --label-separator '|' for one."
        )

    separator = "|"
    if joined := [text for text in texts if ";" in text]:
        is_borne_out = any(part in texts for text in joined for part in text.split(";"))
        if not is_borne_out or any("; " in text or "|" in text for text in texts):
            raise unclear(joined[0], ";")
        separator = ";"
    names = dict.fromkeys(_as_name(part) for text in texts for part in text.split(separator))
    for other in ",", " ":
        for name in (name for name in names if other in name):
            parts = [part.strip() for part in name.split(other)]
            is_list = name[0] + name[-1] == "[]" or ", " not in name  # prose has a space after its commas
            if all(part in names or _NUMBER.fullmatch(part) for part in parts) or (other == "," and is_list):
                raise unclear(name, other)
    return separator


class LabelCells:
    """Collects one cell after another. None, NaN and -1 stand for no label."""

    def __init__(self, origin: object, separator: str | None, declared: Sequence[str] = ()) -> None:
        """``declared`` are the classes that numbers, and the places in a list of marks, stand for."""
        self._origin, self._separator, self._declared = origin, separator, declared
        # Each distinct cell is kept once: text as it is, and a list as a tuple of its items joined, which is small.
        self._distinct, self._rows = dict[str | tuple[str], int](), array("i")
        self._seen = dict[str | int | bytes, int]()  # a shortcut past the tidying, for a million rows

    def add(self, cell: Any) -> None:
        if type(cell) in (str, int, bytes) and (number := self._seen.get(cell)) is not None:
            self._rows.append(number)
            return
        items = cell if isinstance(cell, list | tuple) else [cell]
        if not all(kind is type(None) or issubclass(kind, str | bytes | Real) for kind in set(map(type, items))):
            raise LowvitError(f"{self._origin} has {quoted(cell)}, which is not a label. {_OTHER_COLUMN}")
        key = ("\0".join(map(_as_name, items)),) if items is cell else _stripped(cell)
        self._rows.append(self._distinct.setdefault(key, len(self._distinct)))
        if type(cell) in (str, int, bytes):
            self._seen[cell] = self._rows[-1]

    def _joined(self) -> list[str]:
        """The items of each distinct cell, with a NUL between them."""
        lists = {
            key: found for key in self._distinct if isinstance(key, str) and (found := _written_list(key)) is not None
        }
        texts = dict.fromkeys(key for key in self._distinct if isinstance(key, str) and key and key not in lists)
        separator = self._separator or ("|" if self._declared else _default_separator(texts, self._origin))
        return [
            key[0] if isinstance(key, tuple) else "\0".join(map(_as_name, lists.get(key, key.split(separator))))
            for key in self._distinct
        ]

    def _names(self) -> tuple[Sequence[str], list[list[str]]]:
        """The classes that have an order of their own, and the names in each distinct cell."""
        cells, classes = self._joined(), self._declared
        width, *others = {cell.count("\0") + 1 for cell in cells if cell} or {0}
        is_even = width > 1 and not others
        if is_even and len(classes) in (0, width) and all(set(c.split("\0")) <= _IN_LISTS.keys() for c in cells if c):
            classes = classes or [str(number) for number in range(width)]
            return classes, [[classes[n] for n, mark in enumerate(c.split("\0")) if _IN_LISTS.get(mark)] for c in cells]
        found = [[name for name in cell.split("\0") if name not in ("", "-1")] for cell in cells]
        for names in found:
            is_numbers = len(names) > 1 and all(map(_NUMBER.fullmatch, names))
            if is_numbers and (not all(map(str.isdigit, names)) or (is_even and len(set(names)) < len(names))):
                raise LowvitError(
                    f"{self._origin} has the label {quoted(' '.join(names))}, which is neither class numbers nor a 0 "
                    f"or 1 for each class. {_OTHER_COLUMN}"
                )
        by_number = {str(number): name for number, name in enumerate(classes)}
        return classes, [[by_number.get(name, name) for name in names] for names in found]

    def read(self) -> tuple[LabelList, np.ndarray]:
        """The labels, and for each row a number that rows with the same labels share."""
        classes, found = self._names()
        if (
            len(longest := max((name for names in (classes, *found) for name in names), key=len, default=""))
            > LONGEST_LABEL
        ):
            raise LowvitError(
                f"The label {quoted(longest)} in {self._origin} has over {LONGEST_LABEL} characters. {_OTHER_COLUMN}"
            )
        labels, kinds = LabelList(classes), dict[frozenset[str], int]()
        for row in self._rows:
            labels.add(found[row])
        numbers = np.array([kinds.setdefault(frozenset(names), len(kinds)) for names in found], np.int32)
        return labels, numbers[np.frombuffer(self._rows, np.int32)]

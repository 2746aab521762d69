"""Which of a table's columns hold the images, the labels and the splits, and what a cell of labels says."""

import ast
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple, cast

from lowvit.console import log
from lowvit.data.sources.images import composed
from lowvit.data.sources.options import DataOptions
from lowvit.errors import LowvitError, flag, some

Role = Literal["train", "val", "test"]

_IMAGE = re.compile(r"((image|img|file|photo|picture)s?(file)?(name|path|id)?|path|relpath|relativepath|fname|jpg|png)")
_LABEL = re.compile(r"(label|class|classe|category|categorie|target|tag)s?(name|id|idx|index)?|cls|y")
_SPLIT = re.compile(r"split|set|subset|partition|dataset|isvalid|isval")
_NUMBERING = re.compile(r"|unnamed\d*|index|idx|id|indexlevel\d")
_ROLES = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?:set|data)?(?![a-z])")
_MARKS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


def role_of(name: str) -> Role | None:
    """The split that a name such as train, seg_test, val2017 or train-00000-of-00004 stands for."""
    found = _ROLES.findall(unicodedata.normalize("NFKC", name).lower())
    return cast(Role, "".join(found[-1])) if found else None


def role_in_column(column: str, cell: Any) -> Role | None:
    if plain_name(column).startswith("isval"):
        is_validation = _MARKS.get(as_text(cell).lower())
        return None if is_validation is None else "val" if is_validation else "train"
    return "val" if as_text(cell).lower() in ("dev", "eval") else role_of(as_text(cell))


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).casefold())


def names_images(column: str) -> bool:
    return bool(_IMAGE.fullmatch(plain_name(column)))


def names_labels(column: str) -> bool:
    return bool(_LABEL.fullmatch(plain_name(column)))


def as_text(cell: Any) -> str:
    """pandas writes 3 as 3.0 in a column that has gaps."""
    text = (
        ""
        if cell is None
        else composed((cell.decode("utf-8-sig", "replace") if isinstance(cell, bytes) else str(cell)).strip())
    )
    return re.sub(r"^(-?[0-9]+)[.,]0+$", r"\1", text)


class Columns(NamedTuple):
    image: str
    labels: tuple[str, ...]  # one of names, or several of marks
    split: str | None

    def __str__(self) -> str:
        labels = f"labels in {some(map(repr, self.labels), 3)}" if self.labels else "no labels"
        return f"images in {self.image!r}, {labels}" + (f", splits in {self.split!r}" if self.split else "")


def choose_columns(
    source: object, first_rows: dict[str, list[Any]], holding_images: Collection[str], options: DataOptions
) -> Columns:
    """``holding_images`` are the columns whose first cells are images, or the names of image files."""
    names = list(first_rows)

    def refuse(problem: str, option: str) -> LowvitError:
        return LowvitError(
            f"{source} {problem}. Its columns are {some(map(repr, names), 20)}. Name one with {flag(option)}."
        )

    def given(name: str, option: str) -> str:
        alike = [name] if name in names else [other for other in names if plain_name(other) == plain_name(name)]
        if len(alike) != 1:
            raise refuse(f"has no column {name!r}", option)
        return alike[0]

    def only(candidates: Sequence[str], what: str, option: str) -> str | None:
        if len(candidates) > 1:
            raise refuse(f"could have its {what} in {' or '.join(map(repr, candidates))}", option)
        return next(iter(candidates), None)

    if options.image_column:
        image: str | None = given(options.image_column, "image_column")
    else:
        usual = [name for name in names if names_images(name)]
        tries = (
            [n for n in usual if n in holding_images],
            list(holding_images),
            usual,
            [n for n in names if plain_name(n) == "id"],
        )
        image = only(next((found for found in tries if found), []), "images", "image_column")
    if image is None:
        raise refuse("has no column that is plainly its images", "image_column")
    labels = tuple(given(name, "label_column") for name in options.label_column)
    rest = [name for name in names if name != image and name not in labels]
    split = (
        given(options.split_column, "split_column")
        if options.split_column
        else only(
            [
                n
                for n in rest
                if _SPLIT.fullmatch(plain_name(n)) and any(role_in_column(n, cell) for cell in first_rows[n])
            ],
            "splits",
            "split_column",
        )
    )
    rest = [n for n in rest if n != split and not names_images(n) and not _NUMBERING.fullmatch(plain_name(n))]
    if labels or options.ignore_labels or not rest:
        return Columns(image, labels, split)
    if label := only([name for name in rest if names_labels(name)], "labels", "label_column"):
        return Columns(image, (label,), split)
    if len(rest) > 1 and not all(as_text(cell).lower() in _MARKS for name in rest for cell in first_rows[name]):
        raise LowvitError(
            f"{refuse('has no column that is plainly its labels', 'label_column')} Or pass --ignore-labels."
        )
    log.warning(
        "As a guess, the labels of %s are in %s. --label-column names others.", source, some(map(repr, rest), 3)
    )
    return Columns(image, tuple(rest), split)


@functools.lru_cache(maxsize=2**14, typed=True)
def _names_in(cell: Any, separator: str | None) -> tuple[str, ...]:
    text = as_text(cell)
    parts: Iterable[Any] = text.split(separator) if separator else re.split("[|;]", text)
    if text.startswith("[") and text.endswith("]"):  # a list, as Python or JSON writes it
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            parts = list(ast.literal_eval(text))
    return tuple(name for name in map(as_text, parts) if name not in ("", "-1"))


def labels_in(cell: Any, separator: str | None) -> Sequence[str]:
    """None and -1 stand for no label."""
    if not isinstance(cell, (list, dict)):
        return _names_in(cell, separator)
    if isinstance(cell, dict) or any(isinstance(item, list | dict) for item in cell):
        raise LowvitError(f"{str(cell)[:60]} is not a label. Name another --label-column, or pass --ignore-labels.")
    return [name for item in cell for name in _names_in(item, "\0")]


def marked(columns: Sequence[str], cells: Sequence[Any], source: object) -> list[str]:
    """The names of the columns whose cell is 1."""
    marks = [_MARKS.get(cell) or _MARKS.get(as_text(cell).lower()) for cell in cells]
    if None in marks:
        place = marks.index(None)
        raise LowvitError(
            f"{source} has {cells[place]!r} under {columns[place]!r}, where 0 or 1 belongs. Check --label-column."
        )
    return [name for name, mark in zip(columns, marks, strict=True) if mark]


def check_not_joined(classes: Sequence[str], source: object) -> None:
    """Commas and spaces stand inside names as well as between them."""
    known = set(classes)
    for separator in ",", " ":
        for name in classes:
            if separator in name and known.issuperset(part.strip() for part in name.split(separator)):
                raise LowvitError(
                    f"The label {name!r} in {source} could be one class or several. Give --label-separator "
                    f"'{separator}' for several, or --label-separator '|' for one."
                )

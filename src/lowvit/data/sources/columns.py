"""Which of a table's columns hold the images, the labels and the splits."""

import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from lowvit.data.sources.cells import MARKS, as_text, quoted
from lowvit.data.sources.options import DataOptions
from lowvit.data.sources.split_names import Role, role_of
from lowvit.errors import LowvitError, flag, some

_IMAGE = re.compile(r"((image|img|file|photo|picture)s?(file)?(name|path|id)?|path|relpath|relativepath|fname|jpg|png)")
_LABEL = re.compile(r"(label|class|classe|category|categorie|target|tag)s?(name|id|idx|index)?|cls|y")
_SPLIT = re.compile(r"split|set|subset|partition|dataset|isvalid|isval")
_NUMBERING = re.compile(r"|unnamed\d*|index|idx|id|indexlevel\d")
_NO_CLASS = re.compile(r"k?fold\d*|istrain(ing)?|(is)?(val|valid|validation|test)|column\d+")  # a train may be one
_SECOND = "column 2"  # of a table without a header


class UnclearLabels(LowvitError):
    """The table lists images, and has columns that may or may not be their labels."""


def role_in_column(column: str, cell: Any) -> Role | None:
    if plain_name(column).startswith("isval"):
        is_validation = MARKS.get(as_text(cell).lower())
        return None if is_validation is None else "val" if is_validation else "train"
    return "val" if as_text(cell).lower() in ("dev", "eval") else role_of(as_text(cell))


def plain_name(column: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", column).casefold())


def names_images(column: str) -> bool:
    return bool(_IMAGE.fullmatch(plain_name(column)))


def names_labels(column: str) -> bool:
    return bool(_LABEL.fullmatch(plain_name(column)))


class Columns(NamedTuple):
    image: str
    labels: tuple[str, ...]  # one of names, or several of marks
    split: str | None

    def __str__(self) -> str:
        labels = f"labels in {some(map(quoted, self.labels), 3)}" if self.labels else "no labels"
        return f"images in {quoted(self.image)}, {labels}" + (f", splits in {quoted(self.split)}" if self.split else "")


def _are_marks(columns: Sequence[str], first_rows: dict[str, list[Any]]) -> bool:
    """Whether these are a column of 0 and 1 for each class."""
    cells = {str(cell) for name in columns for cell in first_rows[name] if cell is not None}
    are_classes = len(columns) > 1 and not any(_NO_CLASS.fullmatch(plain_name(name)) for name in columns)
    return are_classes and all(as_text(cell).lower() in MARKS for cell in cells)


def choose_columns(
    source: object,
    first_rows: dict[str, list[Any]],
    holding_images: Collection[str],
    values_of: Callable[[str], Iterable[Any]],
    options: DataOptions,
) -> Columns:
    """``holding_images`` are the columns whose first cells are images, or the names of image files."""
    names = list(first_rows)

    def refuse(problem: str, option: str) -> str:
        return f"{source} {problem}. Its columns are {some(map(quoted, names), 20)}. Name one with {flag(option)}"

    def given(name: str, option: str) -> str:
        alike = [name] if name in first_rows else [other for other in names if plain_name(other) == plain_name(name)]
        if len(alike) != 1:
            raise LowvitError(refuse(f"has no column {quoted(name)}", option) + ".")
        return alike[0]

    def only(candidates: Sequence[str], what: str, option: str, error: type[LowvitError] = LowvitError) -> str | None:
        if len(candidates) > 1:
            raise error(refuse(f"could have its {what} in {' or '.join(map(quoted, candidates[:4]))}", option) + ".")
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
        raise LowvitError(refuse("has no column that is plainly its images", "image_column") + ".")
    labels = tuple(given(name, "label_column") for name in options.label_column)
    rest = [name for name in names if name not in (image, *labels)]
    if options.split_column:
        split: str | None = given(options.split_column, "split_column")
    else:
        usual = [name for name in rest if _SPLIT.fullmatch(plain_name(name))]
        split = only([n for n in usual if any(role_in_column(n, v) for v in values_of(n))], "splits", "split_column")
    rest = [name for name in rest if name != split and name not in holding_images]  # masks are no labels
    rest = [name for name in rest if not names_images(name) and not _NUMBERING.fullmatch(plain_name(name))]
    if labels or options.ignore_labels or not rest:
        return Columns(image, labels, split)
    if label := only([name for name in rest if names_labels(name)], "labels", "label_column", UnclearLabels):
        return Columns(image, (label,), split)
    is_pair = len(names) == 2 and rest == [_SECOND] and not all(role_of(as_text(c)) for c in first_rows[_SECOND])
    if is_pair or _are_marks(rest, first_rows):
        return Columns(image, tuple(rest), split)
    example = f" {shlex.quote(rest[0])}" if len(rest) == 1 and len(rest[0]) < 60 else ""
    problem = refuse("has no column that is plainly its labels", "label_column")
    raise UnclearLabels(f"{problem}{example}, or pass --ignore-labels.")

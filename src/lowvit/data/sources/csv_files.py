"""A table as a spreadsheet or a script saves it in text."""

import codecs
import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from lowvit.data.decode import is_image
from lowvit.data.sources.columns import names_images, plain_name
from lowvit.data.sources.tables import Table
from lowvit.errors import LowvitError, first_line, some

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES, _LONGEST_LINE = 30, 2**20


def _cells(line: str) -> tuple[str, list[str]]:
    """The delimiter that cuts the line most often, and the cells."""
    tries = {
        delimiter: next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for delimiter in _DELIMITERS
    }
    delimiter = max(tries, key=lambda delimiter: len(tries[delimiter]))
    return delimiter, [cell.strip() for cell in tries[delimiter]]


class CsvFile(Table):
    def __init__(self, path: Path, image_column: str | None) -> None:
        self.path = path
        with self._open() as file:
            lines = [_cells(file.readline(_LONGEST_LINE)) for _ in range(_MOST_TITLE_LINES)]
        filled = [place for place, (_, cells) in enumerate(lines) if any(cells)]
        if not filled:
            raise LowvitError(f"{path} is empty. Give a table with a row for each image.")
        # Titles may stand above the header, which names the images' column, or else is the line above the first image.
        first_image = next((place for place in filled if any(map(is_image, lines[place][1]))), len(lines))
        above, wanted = [place for place in filled if place < first_image], plain_name(image_column or "id")
        named = [p for p in above if any(names_images(c) or plain_name(c) == wanted for c in lines[p][1] if c)]
        header = (named or above)[-1 if first_image < len(lines) else 0] if above else None
        self._delimiter, cells = lines[first_image if header is None else header]
        self._skipped = 0 if header is None else header + 1
        self.names = [f"column {number}" for number in range(1, len(cells) + 1)] if header is None else cells
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise LowvitError(f"{path} has several columns called {some(map(repr, twice))}. Rename or remove one.")

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            with self.path.open("rb") as raw:
                is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # a spreadsheet's "Unicode text"
            with self.path.open(encoding="utf-16" if is_wide else "utf-8-sig", newline="") as file:
                yield file
        except (OSError, UnicodeError, csv.Error) as error:
            raise LowvitError(f"Could not read {self.path}: {first_line(error)}. Save it as CSV in UTF-8.") from error

    def rows(self, columns: Sequence[str]) -> Iterator[list[str]]:
        places, width = [self.names.index(name) for name in columns], len(self.names)
        with self._open() as file:
            reader = csv.reader(islice(file, self._skipped, None), delimiter=self._delimiter, skipinitialspace=True)
            for row in reader:
                if len(row) > width and "".join(row[width:]).strip():
                    raise LowvitError(
                        f"Line {self._skipped + reader.line_num} of {self.path} has {len(row)} cells, and its header "
                        f"{width}. Put quotes around a cell that holds {self._delimiter!r}."
                    )
                if "".join(row).strip() and row != self.names:  # joined files repeat their header
                    row += [""] * (width - len(row))
                    yield [row[place] for place in places]

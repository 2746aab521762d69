"""A table as a spreadsheet or a script saves it in text."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

from lowvit.data.sources.cells import quoted
from lowvit.data.sources.columns import names_images, plain_name
from lowvit.data.sources.file_kinds import is_photo
from lowvit.data.tables.table import Table
from lowvit.errors import LowvitError, first_line, some

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES, _LONGEST_LINE, _TRIED = 30, 4_000_000, 10_000  # the last two in characters


def _delimiter(line: str) -> str:
    """The one that sets a photo apart, or else cuts the line most often. csv.Sniffer would take any comma."""
    cuts = {delimiter: _cells(line[:_TRIED], delimiter) for delimiter in _DELIMITERS}
    return max(cuts, key=lambda delimiter: (any(map(is_photo, cuts[delimiter])), len(cuts[delimiter])))


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _with_tab(line: str) -> str:
    """``path label`` with a tab between the two. Both may hold spaces, so the path ends at its suffix."""
    ends = (found.end() for found in re.finditer(r"\.\w+(?=[ \t]+\S)", line) if is_photo(found[0]))
    end = next(ends, len(words[0]) if len(words := line.split(" ")) == 2 and names_images(words[0]) else None)
    return line if end is None else f"{line[:end]}\t{line[end:].lstrip()}"


class CsvFile(Table):
    def __init__(self, path: Path, image_column: str | None) -> None:
        self.path = path
        with self._open() as file:
            texts = [file.readline(_LONGEST_LINE + 1) for _ in range(_MOST_TITLE_LINES)]
        if max(map(len, texts)) > _LONGEST_LINE:
            raise LowvitError(f"{path} has a line of over {_LONGEST_LINE:,} characters. Remove the columns not needed.")
        lines = self._cut(texts)
        # A list of "path label" lines has no image in a cell of its own, and no header with several cells.
        has_cells = any(is_photo(c) or (len(cells) > 1 and names_images(c)) for _, cells in lines for c in cells)
        self._is_spaced = not has_cells and any(is_photo(_with_tab(text).partition("\t")[0]) for text in texts)
        if self._is_spaced:
            lines = self._cut(list(map(_with_tab, texts)), "\t")
        filled = [place for place, (_, cells) in enumerate(lines) if any(cells)]
        if not filled:
            raise LowvitError(f"{path} is empty. Give a table with a row for each image.")
        # Titles may stand above the header, which names the images' column, or else is the line above the first image.
        first_image = next((place for place in filled if any(map(is_photo, lines[place][1]))), len(lines))
        above, wanted = [place for place in filled if place < first_image], plain_name(image_column or "id")
        named = [p for p in above if any(names_images(c) or plain_name(c) == wanted for c in lines[p][1] if c)]
        self._has_suffixes = first_image < len(lines)
        header = (named or above)[-1 if self._has_suffixes else 0] if above else None
        self._delimiter, cells = lines[first_image if header is None else header]
        self._skipped = 0 if header is None else header + 1
        self.names = [f"column {number}" for number in range(1, len(cells) + 1)] if header is None else cells
        if twice := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise LowvitError(f"{path} has several columns called {some(map(quoted, twice))}. Rename or remove one.")

    def _cut(self, texts: list[str], delimiter: str | None = None) -> list[tuple[str, list[str]]]:
        lines = []
        try:
            for text in texts:
                lines.append((own := delimiter or _delimiter(text), _cells(text, own)))
        except csv.Error as error:
            raise self._too_long(len(lines) + 1) from error
        return lines

    def _too_long(self, line: int) -> LowvitError:
        return LowvitError(
            f"Line {line} of {self.path} has a cell of over {csv.field_size_limit():,} characters, or a quote that "
            "is not closed. Shorten or close it."
        )

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        try:
            with self.path.open("rb") as raw:
                is_wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # a spreadsheet's "Unicode text"
            with self.path.open(encoding="utf-16" if is_wide else "utf-8-sig", newline="") as file:
                yield file
        except (OSError, UnicodeError) as error:
            raise LowvitError(f"Could not read {self.path}: {first_line(error)}. Save it as CSV in UTF-8.") from error

    def _holds_rows(self, cell: str) -> bool:
        """A quoted cell may have several lines, but a stray quote makes one of the rows that follow."""
        if len(cell.splitlines()) < 2:
            return False
        if not self._has_suffixes:
            return self._delimiter in cell
        return any(is_photo(part.strip(' "')) for part in re.split(f"[\r\n{self._delimiter}]", cell))

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the number of its first line."""
        with self._open() as file:
            lines = islice(map(_with_tab, file) if self._is_spaced else file, self._skipped, None)
            reader, line = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True), self._skipped + 1
            try:
                for row in reader:
                    last = self._skipped + reader.line_num
                    if last > line and any(map(self._holds_rows, row)):
                        raise LowvitError(
                            f"Line {line} of {self.path} opens a quote that takes in the rows up to line {last}. "
                            "Close or remove it."
                        )
                    yield line, row
                    line = last + 1
            except csv.Error as error:
                raise self._too_long(line) from error

    def rows(self, columns: Sequence[str]) -> Iterator[list[str]]:
        place_of, width = {name: place for place, name in enumerate(self.names)}, len(self.names)
        places = [place_of[name] for name in columns]
        for line, row in self._records():
            if len(row) > width and "".join(row[width:]).strip():
                raise LowvitError(
                    f"Line {line} of {self.path} has {len(row)} cells, and its header {width}. Put quotes around a "
                    f"cell that holds {self._delimiter!r}."
                )
            if "".join(row).strip() and row != self.names:  # joined files repeat their header
                row += [""] * (width - len(row))
                yield [row[place] for place in places]

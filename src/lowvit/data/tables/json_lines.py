"""A table with a JSON object on each line, as a Hugging Face image folder's metadata.jsonl is."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowvit.data.tables.table import Table
from lowvit.errors import LowvitError, first_line


class JsonLines(Table):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.names = list(dict.fromkeys(key for record in self._records() for key in record))

    def _records(self) -> Iterator[dict[str, Any]]:
        number = 1
        try:
            with self.path.open("rb") as file:
                for number, line in enumerate(file, 1):  # noqa: B007  (for the message)
                    if line.strip():
                        yield {**json.loads(line)}
        except (OSError, ValueError, TypeError, RecursionError) as error:
            raise LowvitError(
                f"Could not read line {number} of {self.path}: {first_line(error)}. Write a JSON object on each line."
            ) from error

    def rows(self, columns: Sequence[str]) -> Iterator[list[Any]]:
        return ([record.get(name) for name in columns] for record in self._records())

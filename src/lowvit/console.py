"""Notices and progress. Both go to standard error, which leaves standard output for results."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")

# Notices are logged as warnings, so that a program that never set up logging still shows them.
log = logging.getLogger("lowvit")


class StderrHandler(logging.Handler):
    """Prints above any progress bar, to whatever standard error is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stderr)


def bar(description: str, total: int, unit: str, done: int = 0) -> tqdm:
    """A progress bar with rate and time left, on the first process only."""
    hidden = os.environ.get("RANK", "0") != "0"
    interval = 0.2 if os.isatty(2) else 30  # a log file needs no animation
    return tqdm(
        desc=description,
        total=total,
        initial=done,
        unit=f" {unit}",
        disable=hidden,
        leave=False,
        mininterval=interval,
        maxinterval=30,
        delay=interval,
    )


def track(items: Iterable[T], description: str, total: int, unit: str) -> Iterator[T]:
    with bar(description, total, unit) as progress:
        for item in items:
            yield item
            progress.update()

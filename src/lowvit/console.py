"""Notices and progress. Both go to standard error, which leaves standard output for results."""

import logging
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TextIO, TypeVar

from tqdm import tqdm

from lowvit.errors import printable

T = TypeVar("T")

# Notices are logged as warnings, so that a program that never set up logging still shows them.
log = logging.getLogger("lowvit")


class Unfailing:
    """Stands in for standard error. A closed terminal or pipe then loses notices, and not the work."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            silence(self._stream)
        return len(text)


def silence(stream: TextIO) -> None:
    """Send ``stream`` nowhere, with whatever it still holds: Python would fail on that when it exits."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class StderrHandler(logging.Handler):
    """Prints above any progress bar, to whatever standard error is at that moment."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(printable(self.format(record)), file=sys.stderr)


def as_argument(word: object) -> str:
    """A path is written so that it cannot be taken for a flag."""
    return f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)


def command_line(*words: object) -> str:
    """As it would be typed in a shell."""
    return printable(shlex.join(["lowvit", *map(as_argument, words)]))


def _bar(description: str, total: float, **options: Any) -> tqdm:
    hidden = os.environ.get("RANK", "0") != "0"
    interval = 0.2 if os.isatty(2) else 30  # a log file needs no animation
    timing = {"mininterval": interval, "maxinterval": 30, "delay": interval, "miniters": 0}
    return tqdm(desc=description, total=total, disable=hidden, leave=False, **timing, **options)


Stages = list[tuple[str, float]]  # in order: the description of each one's bar, and its expected cost
_job: ContextVar[tuple[tqdm, Stages] | None] = ContextVar("job", default=None)


@contextmanager
def one_bar(stages: Stages) -> Iterator[None]:
    """Show the bars within as stages of one, which tells the time left for them all."""
    form = "{l_bar}{bar}| {elapsed}, about {remaining} left"
    with _bar("Starting", sum(cost for _, cost in stages), bar_format=form, smoothing=0) as whole:
        token = _job.set((whole, list(stages)))
        try:
            yield
        finally:
            _job.reset(token)


class _Stage(tqdm):
    def __init__(self, whole: tqdm, coming: Stages, description: str, total: int, done: int) -> None:
        super().__init__(disable=True)
        passed = next((index + 1 for index, (name, _) in enumerate(coming) if name == description), 0)
        self.whole, self.each = whole, coming[passed - 1][1] / max(total, 1) if passed else 0
        del coming[:passed]
        whole.total = 1.001 * (whole.n + self.each * (total - done) + sum(cost for _, cost in coming))
        if total:
            whole.set_description_str(description, refresh=False)

    def update(self, n: float | None = 1) -> None:
        self.whole.update(self.each * (n or 0))


def bar(description: str, total: int, unit: str, done: int = 0) -> tqdm:
    """A progress bar with rate and time left, on the first process only."""
    if job := _job.get():
        return _Stage(*job, description, total, done)
    return _bar(description, total, initial=done, unit=f" {unit}")


def track(items: Iterable[T], description: str, total: int, unit: str) -> Iterator[T]:
    with bar(description, total, unit) as progress:
        for item in items:
            yield item
            progress.update()

"""The one error that users see, and helpers that word it."""

import difflib
import math
import re
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class LowvitError(Exception):
    """Something the user can put right. The message is one line that names the cause and the fix."""


FELL_SHORT = 3  # the exit status


class FellShort(LowvitError):
    """A job wrote its result, but that does not serve its purpose, or could not be checked."""


def optional(module: str, who: str, extra: str = "") -> Any:
    """Import a library that only some users need. ``who`` starts the sentence that says so."""
    if not find_spec(module):
        raise LowvitError(f"{who} needs {module}. Run `pip install 'lowvit[{extra or module}]'`.")
    return import_module(module)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def check_range(options: object, low: float, high: float = math.inf, *, fields: str) -> None:
    """Check that each of the space-separated ``fields`` is unset, or holds finite numbers within ``low..high``."""
    for field in fields.split():
        given = getattr(options, field)
        for value in given if isinstance(given, tuple) else [given]:
            if value is not None and not (low <= value <= high and math.isfinite(value)):
                bounds = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
                raise LowvitError(f"{flag(field)} must be {bounds}, not {value}.")


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def some(names: Iterable[object], limit: int = 4) -> str:
    """The first few of ``names``, and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def printable(text: str) -> str:
    """Users' text with its control codes written out, so that it cannot steer a terminal. Lines stay lines."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda code: f"\\x{ord(code[0]):02x}", text)


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")

"""Requests to stop: Ctrl-C, a scheduler's SIGTERM, and the SIGHUP of a closed terminal."""

import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lowvit.errors import LowvitError

STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_REPEAT_SECONDS = 2  # torchrun passes on a signal that its ranks have often had already


class Stopped(KeyboardInterrupt):
    """Not an ``Exception``, which libraries catch and carry on from."""

    def __init__(self, number: int, message: str = "Stopped.") -> None:
        super().__init__(number, message)
        self.number, self.message = number, message

    def __str__(self) -> str:
        return self.message


@dataclass
class _State:
    handling: bool = False
    deferring: bool = False
    received: int = 0
    raised_at: float = -_REPEAT_SECONDS


_state = _State()


def received() -> int:
    """The number of the first signal that asked this command to stop, or 0."""
    return _state.received


def check() -> None:
    if _state.received:
        _state.raised_at = time.monotonic()
        raise Stopped(_state.received)


def _handle(number: int, frame: Any) -> None:
    _state.received = _state.received or number
    if not _state.deferring and time.monotonic() - _state.raised_at >= _REPEAT_SECONDS:
        check()


def heeded() -> list[signal.Signals]:
    """The signals that whoever started this process has not turned off, as nohup does."""
    return [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]


def ignore() -> None:
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def explaining_crashes() -> Iterator[None]:
    """After a request to stop, a crash is only its effect: it has killed a compiler, say, or another rank."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, LowvitError):
            check()
        raise


@contextmanager
def handling() -> Iterator[None]:
    """Raise ``Stopped`` when asked to stop."""
    global _state
    if _state.handling or threading.current_thread() is not threading.main_thread():
        yield
        return
    _state, report = _State(handling=True), sys.unraisablehook

    def unraisable(failure: Any) -> None:
        if isinstance(failure.exc_value, Stopped):  # it landed in a destructor; the next check raises it again
            _state.raised_at = -_REPEAT_SECONDS
        elif not _state.received:
            report(failure)

    previous = {number: signal.signal(number, _handle) for number in heeded()}
    sys.unraisablehook = unraisable
    try:
        with explaining_crashes():
            yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, handler)
        _state, sys.unraisablehook = _State(), report


@contextmanager
def deferred() -> Iterator[None]:
    """Only note a request to stop. It is acted on at a ``check``, or at the end of the block."""
    outer, _state.deferring = _state.deferring, True
    try:
        yield
    finally:
        _state.deferring = outer
    if not outer:
        check()


@contextmanager
def fatal() -> Iterator[None]:
    """Let these signals end the process outright. Python runs no handler while it waits inside a library."""
    previous = {number: signal.signal(number, signal.SIG_DFL) for number in heeded()} if _state.handling else {}
    try:
        check()
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def hidden_from_children() -> Iterator[None]:
    """A process started in this block gets none of these signals, even before it can call ``ignore``."""
    with deferred():
        if not hasattr(signal, "pthread_sigmask"):  # Windows
            yield
            return
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

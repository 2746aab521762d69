"""Compute batches ahead in worker processes, which leave it to their parent to decide when to stop."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader, Dataset

from lowvit import devices, signals
from lowvit.errors import LowvitError, first_line

T = TypeVar("T")
_workers = WeakSet[BaseProcess]()


class _Work(Dataset):
    def __init__(self, make: Callable[[Any], Any]) -> None:
        self.make = make

    def __getitem__(self, key: Any) -> Any:
        try:
            return [self.make(key)]
        except LowvitError as error:  # raising in a worker would bury the message in a traceback
            return [error]


def _ignore_signals(worker: int) -> None:
    # A scheduler signals every process of a job, and the parent needs its workers until it has saved.
    signals.ignore()


def _unwrap(item: list) -> Any:
    return item[0]


@atexit.register
def _kill_workers() -> None:
    """On exit, multiprocessing sends its children SIGTERM, and would wait for ever for these."""
    for worker in list(_workers):
        worker.kill()


@contextmanager
def _starting_workers() -> Iterator[None]:
    earlier = multiprocessing.active_children()
    on_death = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    with signals.hidden_from_children():
        try:
            yield
        finally:
            _workers.update(child for child in multiprocessing.active_children() if child not in earlier)
            # torch's handler raises wherever the parent is, even halfway through an update of the weights.
            # Without it, a dead worker is noticed when its batch is asked for.
            if on_death is not None and signal.getsignal(signal.SIGCHLD) != on_death:
                signal.signal(signal.SIGCHLD, on_death)


def prefetch(make: Callable[[Any], T], keys: Sequence[Any], workers: int | None) -> Generator[T, None, None]:
    """``map(make, keys)``, computed ahead by ``workers`` processes."""
    on_gpu = devices.current().type == "cuda"
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))) if on_gpu else 0
    loader = DataLoader(
        _Work(make),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unwrap,
        pin_memory=on_gpu,
        worker_init_fn=_ignore_signals,
        generator=torch.Generator(),  # or the loader would draw from the generator that dropout uses
    )
    with _starting_workers():
        items = iter(loader)
    try:
        for item in items:
            if isinstance(item, LowvitError):
                raise item
            yield item
    except (RuntimeError, OSError, EOFError) as error:
        if not workers:
            raise
        raise LowvitError(
            f"A loader process failed: {first_line(error)}. It may have run out of memory, or of shared memory in "
            "/dev/shm. Continue with fewer --workers."
        ) from error

"""Ranks under torchrun. Everything here also works in a lone process."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lowvit import devices, signals
from lowvit.errors import LowvitError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def agree_on_attempt(store: dist.Store, me: int, size: int) -> str:
    """A name for this start of the job, the same on all ranks.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and its count of restarts differs between
    machines. So each rank leaves a fresh question in the store, and rank 0 answers it.
    """
    fresh = secrets.token_hex(8)
    if me:
        store.set(f"lowvit/question/{me}", fresh)
        attempt = store.get(f"lowvit/answer/{fresh}").decode()
        store.set(f"lowvit/{attempt}/heard/{me}", "")
        return attempt
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"lowvit/{fresh}/heard/{other}"])]:
        for other in waiting:  # the question may still be a dead rank's
            store.set(f"lowvit/answer/{store.get(f'lowvit/question/{other}').decode()}", fresh)
        time.sleep(0.02)
    return fresh


@contextmanager
def joined(backend: str | None = None) -> Iterator[None]:
    """Join the process group that torchrun describes, if it started this process."""
    if "RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if on_gpu := devices.current().type == "cuda":
        devices.check_enough_for(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        torch.cuda.set_device(devices.current())
    # Ranks wait while the first one calibrates. A dead peer needs no timeout: its closed socket ends the wait.
    timeout = timedelta(hours=6)
    backend = "cpu:gloo,cuda:nccl" if on_gpu and backend != "gloo" and dist.is_nccl_available() else "gloo"
    with signals.fatal():
        store, me, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore(agree_on_attempt(store, me, size), store)
        dist.init_process_group(backend, store=store, rank=me, world_size=size, timeout=timeout)
    yield
    # Not after an error: with NCCL, this waits for ranks that are waiting for this one.
    dist.destroy_process_group()


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """Sum ``tensor`` over all ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def gathered(value: T) -> list[T]:
    """Each rank's ``value``, on all of them."""
    values = [value] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def first_problem(problem: BaseException | None) -> BaseException | None:
    """Tell each rank whether any has a problem: its own, or else that of the lowest rank."""
    if not dist.is_initialized() or not summed(torch.tensor(int(problem is not None))):
        return problem
    problems = gathered(problem)
    return problem or next(other for other in problems if other is not None)


def on_first(work: Callable[[], T]) -> T:
    """Run ``work`` on rank 0 while the others wait, and give every rank its result or its error."""
    if not dist.is_initialized():
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except LowvitError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, device=torch.device("cpu"))
    if isinstance(outcome[0], LowvitError):
        raise outcome[0]
    return outcome[0]


def copy_from_first(tensors: Iterable[torch.Tensor]) -> None:
    if dist.is_initialized():
        for tensor in tensors:
            dist.broadcast(tensor, 0)

"""Ranks under torchrun. Everything here also works in a lone process."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lowvit.errors import LowvitError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


@contextmanager
def joined(backend: str | None = None) -> Iterator[None]:
    """Join the process group that torchrun describes, if it started this process."""
    if "RANK" not in os.environ or dist.is_initialized():
        yield
        return
    if device().type == "cuda":
        torch.cuda.set_device(device())
    # Ranks wait while the first one calibrates. A dead peer needs no timeout: its closed socket ends the wait.
    timeout = timedelta(hours=6)
    store, me, size = next(dist.rendezvous("env://", timeout=timeout))
    # torchrun's store outlives a restart, and still holds the dead ranks' addresses.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    backend = "cpu:gloo,cuda:nccl" if device().type == "cuda" and backend != "gloo" else "gloo"
    dist.init_process_group(backend, store=store, rank=me, world_size=size, timeout=timeout)
    try:
        yield
    finally:
        dist.destroy_process_group()


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """Sum ``tensor`` over all ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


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

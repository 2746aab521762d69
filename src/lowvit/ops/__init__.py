"""The operators that quantized layers call. ``reference.py`` defines them, and a back end makes them faster."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lowvit import torch_private
from lowvit.ops.cpu.backend import Cpu
from lowvit.ops.functional import Grid
from lowvit.ops.operands import Attention, Linear
from lowvit.ops.portable import Portable
from lowvit.ops.reference import Reference

_CPU, _PORTABLE = Cpu(), Portable()


class _Override(threading.local):
    def __init__(self) -> None:
        self.backend: Reference | None = None


_override = _Override()


@contextmanager
def using(backend: Reference) -> Iterator[None]:
    """In this thread, send every operator to ``backend``. An exporter's records them."""
    before, _override.backend = _override.backend, backend
    try:
        yield
    finally:
        _override.backend = before


def _backend(x: Tensor) -> Reference:
    if _override.backend is not None:
        return _override.backend
    if torch_private.is_exporting() or torch.jit.is_tracing():  # for some other machine
        return _PORTABLE
    if x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        return _CPU
    return _PORTABLE


def fake_quantize(x: Tensor, grid: Grid, stops_clipped: bool = True) -> Tensor:
    return _backend(x).fake_quantize(x, grid, stops_clipped)


def qlinear(layer: Linear, x: Tensor) -> Tensor:
    return _backend(x).qlinear(layer, x)


def qattention(
    layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, dropout: float
) -> Tensor:
    return _backend(q).qattention(layer, q, k, v, mask, scale, dropout)


def qattention_product(layer: Attention, left: Tensor, right: Tensor, is_second: bool) -> Tensor:
    return _backend(right).qattention_product(layer, left, right, is_second)

"""Replay a step as a CUDA graph. A block is a hundred small kernels, which Python launches slower than a GPU runs."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from lowvit.console import log

_WARM_UP = 2  # calls: one compiles and makes the optimizer's state, and one is watched


class Captured:
    """Calls ``work``, whose only results are one tensor and changes to tensors that it holds."""

    def __init__(self, work: Callable[..., Tensor]) -> None:
        self.work, self.stream = work, torch.cuda.Stream()
        self.phase: object = None
        self.calls, self.is_possible = 0, True
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, phase: object, *inputs: Tensor | None) -> Tensor:
        """``phase`` stands for all that ``work`` does in Python. When it changes, a new graph is captured."""
        phase = phase, [None if x is None else (x.shape, x.dtype) for x in inputs]
        if phase != self.phase:
            self.phase, self.calls, self.graph = phase, 0, None
        self.calls += 1
        if not self.is_possible:
            return self.work(*inputs)
        if self.calls <= _WARM_UP:
            return self._warm_up(inputs)
        if self.graph is None:
            self._capture(inputs)
        for own, given in zip(self.inputs, inputs, strict=True):
            if own is not None and given is not None:
                own.copy_(given)
        assert self.graph is not None
        self.graph.replay()
        return self.result.clone()

    def _warm_up(self, inputs: tuple[Tensor | None, ...]) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = self._watched(inputs) if self.calls == _WARM_UP else self.work(*inputs)
        torch.cuda.current_stream().wait_stream(self.stream)
        return result

    def _watched(self, inputs: tuple[Tensor | None, ...]) -> Tensor:
        """A graph would repeat for ever what the model's own code decides on the host."""
        state, mode = torch.get_rng_state(), torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as said:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = self.work(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waits = [f"{each.filename}:{each.lineno}" for each in said if "called a synchronizing" in str(each.message)]
        if waits or not state.equal(torch.get_rng_state()):
            cause = f"waits for the GPU at {waits[0]}" if waits else "draws random numbers on the CPU"
            log.warning("Steps are not replayed as a CUDA graph, which is faster, because the model %s.", cause)
            self.is_possible = False
        return result

    def _capture(self, inputs: tuple[Tensor | None, ...]) -> None:
        self.inputs, graph = [None if x is None else x.clone() for x in inputs], torch.cuda.CUDAGraph()
        # The loader's thread pins memory meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            self.result = self.work(*self.inputs)
        self.graph = graph
        log.info("Captured the step as a CUDA graph.")

"""Check a built library against its model.

One value rounded the other way spreads through later blocks, so outputs cannot be compared end to end. The library is
run step by step. The model then takes over each of its codes that proves rightly rounded, and must end the same.
"""

from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lowvit import ops
from lowvit.export.c.matrices import CACHE_LINE
from lowvit.export.c.memory import Memory
from lowvit.export.c.operators.attention import Attention
from lowvit.export.c.operators.linear import Convolution, Linear
from lowvit.export.c.operators.step import Program
from lowvit.export.exported import failed, is_close, is_rightly_rounded
from lowvit.ops import functional as fn
from lowvit.ops.operands import Layer
from lowvit.ops.reference import Reference
from lowvit.quant.layers import quantized_layers
from lowvit.quant.running import outputs, sharing_copy
from lowvit.runtime.model import Model, pointer

_Seen = tuple[Tensor, Tensor | None]  # codes counted from the lowest, and each token's zero


class Stepper:
    """Runs a library's steps one at a time."""

    def __init__(self, compiled: Model, image: Tensor) -> None:
        self.compiled, self.image = compiled, image.contiguous().numpy()
        self.floats = np.zeros(compiled.network.output_floats, np.float32)
        workspace = compiled.workspace(1)
        self.workspace = workspace[-workspace.ctypes.data % CACHE_LINE :]

    def run(self, index: int, witness: np.ndarray | None = None) -> None:
        arrays = map(pointer, (self.image, self.floats, self.workspace))
        self.compiled.library.lowvit_run_step(
            self.compiled.handle, index, *arrays, None if witness is None else pointer(witness)
        )


def _input_codes(step: Linear, workspace: np.ndarray, memory: Memory) -> _Seen:
    source, rows, start = step.source, step.read().reach, memory.starts[step.source]
    codes = workspace[start:][: rows * source.stride].reshape(rows, -1)[:, : source.width]
    if not source.by_token:
        return torch.tensor(codes), None
    tokens = workspace[start + source.rows_bytes :][: 8 * rows].view(np.float32).reshape(-1, 2)
    return torch.tensor(codes), torch.tensor(tokens[:, 1:])


def _attention_codes(step: Attention, stepper: Stepper, index: int) -> dict[str, _Seen]:
    shapes = step.shapes().values()
    sizes = [rows * columns for rows, columns in shapes]
    witness = torch.zeros(step.windows, step.heads, sum(sizes), dtype=torch.uint8)
    stepper.run(index, witness.numpy())
    return {
        operand: ((part - grid[:, 2:3].long()).to(torch.uint8).unflatten(2, shape), None)
        for (operand, grid), part, shape in zip(step.grids().items(), witness.split(sizes, 2), shapes, strict=True)
    }


def _adopt(name: str, waiting: deque[_Seen | None], quantizer: Any, x: Tensor) -> Tensor:
    """``x`` quantized with the library's codes, in the rows that it computed."""
    grid = quantizer.grid(x)
    own = fn.to_codes(x, grid)
    if waiting and (seen := waiting.popleft()):
        (codes, zeros), ideal = seen, fn.in_steps(x, grid)
        codes = codes[..., :: codes.shape[-1] // x.shape[-1]]  # a depthwise convolution may repeat its channels
        codes, rows, low = codes.reshape(*x.shape[:-2], *codes.shape[-2:]), codes.shape[-2], grid.lo
        if zeros is not None and grid.offset is not None:  # a whole number of steps, which may round either way
            ideal_offsets = (quantizer.offset() * x.amin(-1, keepdim=True) / grid.step)[:rows]
            if not is_rightly_rounded(-zeros - grid.lo, ideal_offsets):
                raise failed(f"the offsets of {name} differ from the model's")
            low = -zeros - (grid.offset / grid.step).round()[:rows]
        ideal = (ideal[..., :rows, :] - low).clamp_min(0).clamp_max(grid.hi - grid.lo)
        if not is_rightly_rounded(codes, ideal):
            raise failed(f"the codes of {name} differ from the model's")
        own[..., :rows, :] = codes + low
    return fn.from_codes(own, grid)


class _Adopting(Reference):
    """The back end that goes on with the library's codes, so that one flipped rounding does not spread."""

    def __init__(self, model: nn.Module, seen: dict[tuple[str, str], deque[_Seen | None]], by_pixel: set[str]) -> None:
        """``by_pixel`` names the convolutions whose codes have a row for each pixel."""
        self.names: dict[Any, str] = {layer: name for name, layer in quantized_layers(model).items()}
        self.seen, self.by_pixel = seen, by_pixel

    def qlinear(self, layer: Any, x: Tensor) -> Tensor:
        if self.names[layer] not in self.by_pixel:
            return super().qlinear(layer, x)
        pixels = self.operand(layer, "input", layer.mixed(x).movedim(1, -1))
        return layer.convolve(pixels.movedim(-1, 1), self.weight(layer).view(layer.weight.shape))

    def operand(self, layer: Layer, operand: str, x: Tensor, **options: Any) -> Tensor:
        if operand == "weight" or not layer.plan.specs:
            return super().operand(layer, operand, x, **options)
        name, rows = self.names[layer], x.reshape(-1, x.shape[-1]) if operand == "input" else x
        return _adopt(f"{name}.{operand}", self.seen[name, operand], layer.quantizer(operand), rows).view(x.shape)


@torch.no_grad()
def check_library(compiled: Model, program: Program, memory: Memory, model: nn.Module, image: Tensor) -> None:
    if compiled.network.thread_bytes != memory.thread_bytes:
        raise failed("a step needs more memory than model.c gives it")
    stepper, seen = Stepper(compiled, image), defaultdict[tuple[str, str], deque[_Seen | None]](deque)
    for index, step in enumerate(program.steps):
        if type(step) is Attention:
            for operand, codes in _attention_codes(step, stepper, index).items():
                seen[step.name, operand].append(codes)
            continue
        if isinstance(step, Linear) and step.source.encoding:
            calls = seen[step.name, "input"]
            calls.extend([None] * (step.call + 1 - len(calls)))
            calls[step.call] = _input_codes(step, stepper.workspace, memory)
        stepper.run(index)

    shadow = sharing_copy(model)
    by_pixel = {step.name for step in program.steps if isinstance(step, Convolution) and step.source.encoding}
    with ops.using(_Adopting(shadow, seen, by_pixel)):
        reference = outputs(shadow, image[None])
    actual, whole = compiled.named(stepper.floats), compiled(image.numpy())
    for name, expected in reference.items():
        if not (is_close(torch.from_numpy(actual[name]), expected[0]) and np.array_equal(actual[name], whole[name])):
            raise failed(f"the output {name} differs from the model's")

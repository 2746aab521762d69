"""weights.bin, from a model's steps. Fields are in the order of the structs in sources/runtime/steps.h."""

import math
import struct
from itertools import accumulate
from typing import Any

import torch

from lowvit.export.c.memory import Memory, stride_of
from lowvit.export.c.steps import Attention, Encoding, Linear, Matrix, Program, Rows, Step, View
from lowvit.export.c.weights import Weights, rounds_for, rounds_for_any
from lowvit.models.card import Card, Normalize

VERSION = 2
Fields = dict[str, Any]
_LOG2_E = math.log2(math.e)
_OPERATORS = (Rows, Linear, Attention)
_SPACES = "NOWHERE IN_WORKSPACE IN_WEIGHTS IN_OUTPUTS IN_IMAGE IN_DECODED".split()
_FUNCTIONS = "IDENTITY GELU GELU_TANH QUICK_GELU RELU SILU TANH".split()
_ENCODINGS = "AS_FLOATS FIXED BY_SIZE BY_RANGE".split()


def _words(value: Any) -> bytes:
    if isinstance(value, dict | list | tuple):
        return b"".join(map(_words, value.values() if isinstance(value, dict) else value))
    return struct.pack("<f" if isinstance(value, float) else "<I", value)


def _place(space: str = "NOWHERE", at: int = 0, stride: int = 0) -> Fields:
    return {"in": _SPACES.index(space), "at": at, "stride": stride}


class _Writer:
    def __init__(self, program: Program, card: Card, memory: Memory) -> None:
        self.card, self.memory, self.weights = card, memory, Weights()
        matrices = [matrix for matrix, _ in program.outputs.values()]
        *starts, self.output_floats = accumulate((matrix.rows * matrix.width for matrix in matrices), initial=0)
        self.outputs = dict(zip(matrices, starts, strict=True))
        self.is_coded = any(isinstance(step, Linear) and step.bits is None for step in program.steps)

    def place(self, matrix: Matrix | None, row: int = 0, column: int = 0) -> Fields:
        if matrix is None or matrix.patch:
            return _place("IN_IMAGE" if matrix else "NOWHERE")
        if matrix in self.outputs:
            space, start, stride = "IN_OUTPUTS", 4 * self.outputs[matrix], matrix.width
        elif matrix.values is not None:
            coded, stride = self.weights.coded_floats(matrix.values) if self.is_coded else None, stride_of(matrix)
            space, start = (
                ("IN_WEIGHTS", self.weights.floats(matrix.values)) if coded is None else ("IN_DECODED", coded)
            )
        else:
            space, start, stride = "IN_WORKSPACE", self.memory.starts[matrix], stride_of(matrix)
        return _place(space, start + (row * stride + column) * (1 if matrix.encoding else 4), stride)

    def viewed(self, view: View) -> Fields:
        return self.place(view.matrix, column=view.start)

    def tokens(self, matrix: Matrix) -> Fields:
        return _place("IN_WORKSPACE", self.memory.tokens_start(matrix)) if matrix.by_token else _place()

    def encoding(self, matrix: Matrix) -> Fields:
        e = matrix.encoding or Encoding("AS_FLOATS", 0, 0, 0)
        grid = [float(value) for value in (e.step, e.zero, e.offset)]
        return {"kind": _ENCODINGS.index(e.kind), "top": int(e.top), "grid": grid, "tokens": self.tokens(matrix)}

    def rows(self, step: Rows) -> Fields:
        source, normalize = step.source, Normalize(self.card.preprocessing)
        pixel_map = torch.cat([normalize.scale, normalize.shift]).flatten() if source.matrix.patch else None
        return {
            "rows": len(source.table),
            "width": step.target.width,
            "source": self.viewed(source),
            "table": self.weights.integers(None if source.is_in_order else source.table),
            "pieces": source.table.shape[1],
            "averages": step.averages,
            "patch": source.matrix.patch or (0, 0),
            "pixel_map": self.weights.floats(pixel_map),
            "normalises": step.epsilon is not None,
            "epsilon": float(step.epsilon or 0),
            "scale": self.weights.floats(step.scale),
            "shift": self.weights.floats(step.shift),
            "hadamard": step.hadamard > 1 and step.hadamard,
            "function": _FUNCTIONS.index(step.function),
            "addend": self.place(step.addend),
            "encode": self.encoding(step.target),
            "target": self.place(step.target, step.first_row),
        }

    def linear(self, step: Linear) -> Fields:
        assert step.source.encoding
        codes, bits = step.codes, step.bits
        return {
            "rows": step.rows,
            "inputs": step.source.width,
            "outputs": step.target.width,
            "source": self.place(step.source),
            "tokens": self.tokens(step.source),
            "top": int(step.source.encoding.top),
            "is_decoded": bits is None,
            "panels": self.weights.coded_panels(codes) if bits is None else self.weights.panels(codes, bits),
            "rounds": self.weights.integers(rounds_for(step.source.encoding.top, codes.numpy())),
            "scale": self.weights.floats(step.scale),
            "shift": self.weights.floats(step.shift),
            "totals": self.weights.floats(step.codes.sum(1) if step.source.by_token else None),
            "function": _FUNCTIONS.index(step.function),
            "addend": self.place(step.addend),
            "table": self.weights.integers(step.table),
            "encode": self.encoding(step.target),
            "target": self.place(step.target),
        }

    def biases(self, step: Attention) -> Fields:
        """A table of relative positions has few distinct entries, and a shifted Swin few distinct masks."""
        found = dict.fromkeys(("biases", "bias_index", "bias_count", "masks", "mask_index"), 0)
        if step.biases is None:
            return found
        table, index = step.biases[:, : len(step.q.table)].flatten(1).unique(dim=1, return_inverse=True)
        found |= {
            "biases": self.weights.floats(table * _LOG2_E, 1),
            "bias_index": self.weights.integers(index),
            "bias_count": table.shape[1],
        }
        if step.masks is not None:
            masks, index = step.masks.unique(dim=0, return_inverse=True)
            found["masks"] = self.weights.floats(masks * _LOG2_E)
            found["mask_index"] = self.weights.integers(index.where(step.masks.flatten(1).any(1), -1))
        return found

    def attention(self, step: Attention) -> Fields:
        grids = step.grids()
        q, k, v, softmax = (float(grid[:, 2:].abs().max()) for grid in grids.values())
        return {
            "windows": step.windows,
            "heads": step.heads,
            "features": step.target.width // step.heads,
            "queries": len(step.q.table) // step.windows,
            "keys": len(step.k.table) // step.windows,
            **{name: self.viewed(view) for name, view in zip("qkv", (step.q, step.k, step.v), strict=True)},
            "grids": self.weights.floats(torch.cat(list(grids.values()), 1), 1),
            "logit_rounds": rounds_for_any(q, k),
            "value_rounds": rounds_for_any(softmax, v),
            "scale": float(step.scale),
            **self.biases(step),
            "by_peak": bool(step.layer.plan.peak),
            "centres_values": bool(step.layer.plan.centred),
            "target": self.place(step.target),
        }

    def step(self, step: Step) -> tuple[int, int]:
        fields = getattr(self, type(step).__name__.lower())(step)
        return _OPERATORS.index(type(step)), self.weights.add(_words(fields))


@torch.no_grad()
def serialize(program: Program, card: Card, memory: Memory) -> tuple[bytes, dict[str, int]]:
    """The file, and what its header says of the model's sizes."""
    writer = _Writer(program, card, memory)
    steps = writer.weights.add(_words([writer.step(step) for step in program.steps]))
    sizes = dict(zip(("channels", "height", "width"), card.preprocessing.shape, strict=True))
    sizes |= {"output_floats": writer.output_floats, "shared_bytes": memory.bytes, "thread_bytes": memory.thread_bytes}
    content, room = writer.weights.finished(_words([VERSION, sizes, len(program.steps), steps]))
    return content, sizes | {"weights_bytes": len(content), "room_bytes": room}

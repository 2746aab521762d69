"""weights.bin, from a model's steps."""

import re
import struct
from typing import Any

import torch

from lowvit.export.c.memory import Memory
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.operators.step import Program
from lowvit.export.c.writer import Writer
from lowvit.models.card import Card
from lowvit.runtime.building import LIBRARY

VERSION = 2
OPERATORS = re.findall(r"\bX\((\w+)\)", (LIBRARY / "operators.h").read_text())


def _words(value: Any) -> bytes:
    if isinstance(value, dict | list | tuple):
        return b"".join(map(_words, value.values() if isinstance(value, dict) else value))
    return struct.pack("<f" if isinstance(value, float) else "<I", value)


@torch.no_grad()
def serialize(program: Program, card: Card, memory: Memory) -> tuple[bytes, dict[str, int]]:
    """The file, and what its header says of the model's sizes."""
    is_coded = any(isinstance(step, Linear) and step.source.encoding and step.bits is None for step in program.steps)
    writer = Writer(card, memory.starts, [matrix for matrix, _ in program.outputs.values()], is_coded)
    steps = [(OPERATORS.index(step.OPERATOR), writer.add(_words(step.fields(writer)))) for step in program.steps]
    sizes = dict(zip(("channels", "height", "width"), card.preprocessing.shape, strict=True))
    sizes |= {"output_floats": writer.output_floats, "shared_bytes": memory.bytes, "thread_bytes": memory.thread_bytes}
    content, room = writer.finished(_words([VERSION, sizes, len(steps), writer.add(_words(steps))]))
    return content, sizes | {"weights_bytes": len(content), "room_bytes": room}

"""Write the folder, once the library built from it has passed its check."""

import inspect
import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from lowvit import files, seals
from lowvit.console import log
from lowvit.data import photos
from lowvit.errors import FellShort, LowvitError
from lowvit.export.c import building
from lowvit.export.c.check import check_library
from lowvit.export.c.fusing import fuse
from lowvit.export.c.generating import generate
from lowvit.export.c.memory import Memory
from lowvit.export.c.model import CARD, KIND, is_c_export
from lowvit.export.c.serializing import VERSION, serialize
from lowvit.export.c.sources.model import Model
from lowvit.export.c.steps import Program
from lowvit.export.c.tracing import trace_steps
from lowvit.export.c.weights import checksum_in
from lowvit.models.card import Card
from lowvit.models.describing import probe
from lowvit.quant.running import evaluating


def _with_blank_seal(name: str, text: bytes) -> bytes:
    return f"{'//' if name.endswith(('.c', '.h')) else '#'} {seals.BLANK}\n".encode() + text


def contents_of(program: Program, card: Card, memory: Memory) -> dict[str, bytes]:
    """The card is first, so that a folder whose writing was stopped is known as an export."""
    weights, sizes = serialize(program, card, memory)
    checksum = checksum_in(weights)
    texts = building.sources_in(building.SOURCES, "run.c", "model.py") | generate(program, card, sizes, checksum)
    reading_photos = inspect.getsource(photos).split('"""', 2)[2].strip()  # without its docstring
    texts["model.py"] = texts["model.py"].replace(b"from lowvit.data.photos import read_photo", reading_photos.encode())
    described = {
        "lowvit_c_version": VERSION,
        "seal": seals.BLANK,
        "checksum": "{:016x}{:016x}".format(*checksum),
        "outputs": {name: shape for name, (_, shape) in program.outputs.items()},
    }
    return {
        CARD: json.dumps(described | card.to_json(), indent=1).encode(),
        "weights.bin": weights,
        **{name: _with_blank_seal(name, text) for name, text in texts.items()},
    }


def write_contents(contents: dict[str, bytes], folder: Path) -> None:
    """All files are on disk before the first replaces an earlier one. Other files in the folder stay."""
    with ExitStack() as replacing:
        for name, content in reversed(contents.items()):
            seals.write_sealed(replacing.enter_context(files.atomic(folder / name)), content)


@torch.no_grad()
def write_folder(model: nn.Module, card: Card, folder: Path) -> Model:
    if not (files.is_vacant(folder) or is_c_export(folder)):
        raise LowvitError(f"{folder} exists and is not a C export. Give a new or an empty folder.")
    with evaluating(model), torch.autocast("cpu", enabled=False):
        program = fuse(trace_steps(model, card.preprocessing.shape))
        contents = contents_of(program, card, memory := Memory(program))
        for name in contents:
            seals.check_replaceable(folder / name, KIND)
        if tool := building.missing_tool():
            write_contents(contents, folder)
            raise FellShort(f"{folder} is written but unchecked: {tool} was not found. Install a C compiler and make.")
        with tempfile.TemporaryDirectory() as scratch:
            write_contents({name: contents[name] for name in (CARD, "weights.bin")}, Path(scratch))
            compiled = Model(scratch, building.runtime())
        check_library(compiled, program, memory, model, probe(card, 1)[0])
    log.info("The library matches the model, with the %s kernels.", compiled.kernels)
    write_contents(contents, folder)
    return compiled

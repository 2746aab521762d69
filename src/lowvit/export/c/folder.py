"""Write the folder, once the library built from it has passed its check."""

import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from lowvit import files, seals
from lowvit.console import log
from lowvit.errors import FellShort, LowvitError
from lowvit.export.c.check import check_library
from lowvit.export.c.generating import c_files
from lowvit.export.c.memory import Memory
from lowvit.export.c.model import CARD, KIND, is_c_export
from lowvit.export.c.operators.step import Program
from lowvit.export.c.program import program_of
from lowvit.export.c.serializing import VERSION, serialize
from lowvit.export.c.weights import checksum_in
from lowvit.export.wasm import web_files
from lowvit.models.card import Card
from lowvit.models.describing import probe
from lowvit.quant.running import evaluating
from lowvit.runtime import building
from lowvit.runtime.model import Model
from lowvit.tasks.table import task_of

# Each format's code, and a file by which its folder is known.
_CODE: dict[str, tuple[Callable[..., dict[str, bytes]], str]] = {
    "c": (c_files, "model.c"),
    "wasm": (web_files, "lowvit.wasm"),
}


def contents_of(program: Program, card: Card, memory: Memory, format: str = "c") -> dict[str, bytes]:
    """The card is first, so that a folder whose writing was stopped is known as an export."""
    weights, sizes = serialize(program, card, memory)
    checksum = checksum_in(weights)
    described = {
        "lowvit_c_version": VERSION,
        "seal": seals.BLANK,
        "checksum": "{:016x}{:016x}".format(*checksum),
        "outputs": {name: shape for name, (_, shape) in program.outputs.items()},
        "output_names": list(program.outputs),  # JavaScript would sort keys that are numbers
        "probabilities": "softmax" if task_of(card).single_label else "sigmoid" if task_of(card).multi_label else None,
    }
    return {
        CARD: json.dumps(described | card.to_json(), indent=1).encode(),
        "weights.bin": weights,
        **_CODE[format][0](program, card, sizes, checksum),
    }


def write_contents(contents: dict[str, bytes], folder: Path) -> None:
    """All files are on disk before the first replaces an earlier one. Other files in the folder stay."""
    with ExitStack() as replacing:
        for name, content in reversed(contents.items()):
            seals.write_sealed(replacing.enter_context(files.atomic(folder / name)), content)


@torch.no_grad()
def write_folder(model: nn.Module, card: Card, folder: Path, format: str = "c") -> Model:
    if not (files.is_vacant(folder) or is_c_export(folder)):
        raise LowvitError(f"{folder} exists and is not a C export or a WebAssembly one. Give a new or an empty folder.")
    for other, (_, name) in _CODE.items():
        if other != format and (folder / name).exists():
            raise LowvitError(f"{folder} holds an export with --format {other}. Give a new or an empty folder.")
    with evaluating(model), torch.autocast("cpu", enabled=False):
        program = program_of(model, card.preprocessing)
        contents = contents_of(program, card, memory := Memory(program), format)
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

"""Write the folder, once the library built from it has passed its check."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import nn

from lowvit import files
from lowvit.console import log
from lowvit.export.c import building
from lowvit.export.c.check import check_library
from lowvit.export.c.fusing import fuse
from lowvit.export.c.generating import generate
from lowvit.export.c.memory import Memory
from lowvit.export.c.model import CARD, VERSION
from lowvit.export.c.sources.model import Model
from lowvit.export.c.steps import Program
from lowvit.export.c.tracing import trace_steps
from lowvit.models.card import Card
from lowvit.models.describing import probe
from lowvit.quant.running import evaluating

SOURCES = Path(__file__).with_name("sources")


def contents_of(program: Program, card: Card, memory: Memory) -> dict[str, bytes]:
    """The card is first, so that a folder whose writing was stopped is known as an export."""
    fixed = [*(SOURCES / name for name in ("Makefile", "run.c", "model.py")), *sorted(SOURCES.glob("runtime/*.[ch]"))]
    return {
        CARD: json.dumps({"lowvit_c_version": VERSION, **card.to_json()}, indent=1).encode(),
        **{path.relative_to(SOURCES).as_posix(): path.read_bytes() for path in fixed},
        **generate(program, card, memory),
    }


def write_contents(contents: dict[str, bytes], folder: Path) -> None:
    """All files are on disk before the first replaces an earlier one. Other files in the folder stay."""
    with ExitStack() as replacing:
        for name, content in reversed(contents.items()):
            replacing.enter_context(files.atomic(folder / name)).write_bytes(content)


@torch.no_grad()
def write_folder(model: nn.Module, card: Card, folder: Path) -> Model | None:
    """Returns the built model, unless there is no compiler."""
    with evaluating(model), torch.autocast("cpu", enabled=False):
        program = fuse(trace_steps(model, card.preprocessing.shape))
        contents, compiled = contents_of(program, card, memory := Memory(program)), None
        if tool := building.missing_tool():
            log.warning("%s is unchecked: %s was not found, so it could not be built here.", folder, tool)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                write_contents(contents, Path(scratch))
                compiled = building.built(Path(scratch))
            check_library(compiled, program, memory, model, probe(card, 1)[0])
            log.info("The library matches the model, with the %s kernels.", compiled.kernels)
    write_contents(contents, folder)
    return compiled

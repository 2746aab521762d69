"""An exported folder of C as a model that ``eval`` and ``predict`` can run."""

import runpy
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowvit import files, seals
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.export.c.serializing import VERSION
from lowvit.export.exported import ExportedModel
from lowvit.models.card import Card
from lowvit.runtime import building
from lowvit.runtime.model import MOST_THREADS, Model

CARD = "card.json"
KIND = seals.Kind("a C export")


def is_c_export(folder: Path) -> bool:
    return (folder / CARD).is_file() and b'"lowvit_c_version"' in (folder / CARD).read_bytes()


def _from_its_own_code(folder: Path, trust_code: bool) -> Model:
    """In format version 1, a model is a program."""
    if not trust_code:
        raise LowvitError(
            f"{folder} is from an earlier lowvit, and opening it would run its Makefile and its code. Export it again, "
            "or add --trust-code (trust_code=True in Python) if you would run it as a program."
        )
    paths = [*(folder / name for name in ("Makefile", "model.c", "model.h")), *sorted(folder.glob("runtime/*.[ch]"))]
    sources = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    library = building.library_from(sources, "libmodel.so")
    return runpy.run_path(str(folder / "model.py"))["Model"](folder, library)


class CModel(ExportedModel):
    KIND = KIND.description

    def __init__(self, folder: Path, trust_code: bool = False) -> None:
        super().__init__(folder / "weights.bin")
        stored = files.read_json(folder / CARD)
        version = files.check_version(folder / CARD, stored.get("lowvit_c_version"), VERSION)
        self.card = Card.from_json(stored, folder / CARD)
        with files.reading(folder):
            if version == 1:
                self.compiled = _from_its_own_code(folder, trust_code)
            else:
                files.typed(
                    folder / CARD, [stored.get("checksum"), stored.get("outputs")], tuple[str, dict[str, list[int]]]
                )
                if not self.path.is_file():
                    raise FileNotFoundError(f"{self.path.name} is missing")
                self.compiled = Model(folder, building.runtime())
        if self.compiled.kernels in ("plain", "portable"):
            log.warning("lowvit has no kernels made for this processor, so %s runs more slowly.", folder)

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        threads = min(torch.get_num_threads(), MOST_THREADS)
        if images.ndim != 4 or not len(images) or not images.is_floating_point():
            raise LowvitError(f"Give the model a batch of normalised images, not {images.dtype} {list(images.shape)}.")
        try:
            found = [self.compiled(image, threads) for image in images.detach().float().cpu().numpy()]
        except ValueError as error:
            raise LowvitError(str(error)) from error
        return {name: torch.from_numpy(np.stack([one[name] for one in found])).to(images.device) for name in found[0]}

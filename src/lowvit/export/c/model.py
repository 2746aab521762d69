"""An exported folder of C as a model that ``eval`` and ``predict`` can run."""

import os
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lowvit import files
from lowvit.console import log
from lowvit.errors import LowvitError
from lowvit.export.c import building
from lowvit.export.c.sources.model import MOST_THREADS
from lowvit.export.exported import ExportedModel
from lowvit.models.card import Card

VERSION = 1
CARD = "card.json"
MARK = b'"lowvit_c_version"'


def is_c_export(folder: Path) -> bool:
    return (folder / CARD).is_file() and MARK in (folder / CARD).read_bytes()


class CModel(ExportedModel):
    KIND = "a C export"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder / "weights.bin")
        stored = files.read_json(folder / CARD)
        files.check_version(folder / CARD, stored.pop("lowvit_c_version", None), VERSION)
        self.card = Card.from_json(stored, folder / CARD)
        self.compiled = building.built(folder)
        if self.compiled.kernels == "plain":
            log.warning("lowvit has no kernels for this processor, so %s runs in plain C, which is slow.", folder)

    def named_outputs(self, images: Tensor) -> dict[str, Tensor]:
        threads = min(torch.get_num_threads(), MOST_THREADS) if os.environ.get("THREADS") != "0" else 1
        if images.ndim != 4 or not len(images) or not images.is_floating_point():
            raise LowvitError(f"Give the model a batch of normalised images, not {images.dtype} {list(images.shape)}.")
        try:
            found = [self.compiled(image, threads) for image in images.detach().float().cpu().numpy()]
        except ValueError as error:
            raise LowvitError(str(error)) from error
        return {name: torch.from_numpy(np.stack([one[name] for one in found])).to(images.device) for name in found[0]}

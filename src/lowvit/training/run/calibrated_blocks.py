"""Each block as soon as it is calibrated, kept in the run's folder until its first checkpoint is written."""

import shutil
from pathlib import Path

from torch import Tensor, nn

from lowvit.checkpoint.container import ModelFile, write_checkpoint
from lowvit.console import log
from lowvit.errors import LowvitError

FOLDER = "calibration"


class CalibratedBlocks:
    def __init__(self, run: Path, made_from: str) -> None:
        """``made_from`` describes all that decides the result. Blocks made from anything else do not count."""
        self.folder, self.made_from = run / FOLDER, made_from

    def _path(self, name: str) -> Path:
        return self.folder / f"{name or 'model'}.safetensors"

    def read(self, name: str) -> dict[str, Tensor] | None:
        if not (path := self._path(name)).exists():
            return None
        try:
            stored = ModelFile.read(path).state()
        except LowvitError:
            log.warning("%s is damaged, so that block is calibrated again.", path)
            return None
        return stored["block"] if stored["made_from"] == self.made_from else None

    def write(self, name: str, block: dict[str, Tensor]) -> None:
        state = {"made_from": self.made_from, "block": block}
        write_checkpoint(self._path(name), nn.Module(), None, state)


def discard(run: Path) -> None:
    shutil.rmtree(run / FOLDER, ignore_errors=True)

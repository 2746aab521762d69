"""A run's rows of numbers, as JSON Lines and for TensorBoard. Trouble with them never stops the run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter

from lowvit import files
from lowvit.console import log
from lowvit.errors import LowvitError, first_line

FILE = "metrics.jsonl"


def _row(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict) and {"kind", "step", "epoch"} <= row.keys():
            return row if all(isinstance(value, int | float) for key, value in row.items() if key != "kind") else None
    return None


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    path = folder / FILE
    # What follows the last newline is empty, or a line that is being written or that a kill cut short.
    rows = [_row(line) for line in path.read_bytes().split(b"\n")[:-1] if line.strip()] if path.exists() else []
    if None in rows:
        log.warning("Leaving out %d damaged line(s) of %s.", rows.count(None), path)
    return [row for row in rows if row]


class Metrics:
    def __init__(self, folder: Path, trained: int, validated: int) -> None:
        """Rows after the steps ``trained`` and ``validated`` are dropped: that work was lost, and is done again."""
        self.path, self._is_broken = folder / FILE, False
        self._board: SummaryWriter | None = None
        with self._carrying_on():
            kept = [r for r in read_metrics(folder) if r["step"] <= (trained if r["kind"] == "train" else validated)]
            files.write_text(self.path, "".join(json.dumps(row) + "\n" for row in kept))
            self._board = SummaryWriter(folder / "tensorboard", purge_step=trained + 1)

    @contextmanager
    def _carrying_on(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LowvitError) as error:
            if not self._is_broken:
                log.warning("Going on with gaps in the metrics, which could not be written: %s.", first_line(error))
            self._is_broken = True

    def write(self, kind: str, step: int, values: dict[str, float]) -> None:
        with self._carrying_on():
            with self.path.open("a") as file:
                file.write(files.as_json({"kind": kind, "step": step, **values}) + "\n")
            if self._board:
                for name, value in values.items():
                    self._board.add_scalar(name if "/" in name else f"{kind}/{name}", value, step)

    def close(self) -> None:
        with self._carrying_on():
            if self._board:
                self._board.close()

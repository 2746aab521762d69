"""search.json: what a search has measured so far. The report draws it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from lowvit import files
from lowvit.analysis.search.goal import Goal
from lowvit.export.sizes import SizedFormat
from lowvit.tasks.drop import Drop

FILE, VERSION = "search.json", 2


@dataclass(frozen=True)
class Candidate:
    kind: Literal["int8", "trial", "draft", "refit"]  # the last two are of version 1
    bytes: Annotated[int, Meta(gt=0)]
    mean_bits: float
    drop: Drop  # on the held-out images
    divergence: float


@dataclass(frozen=True)
class Exported:
    name: str  # in the run's folder
    bytes: Annotated[int, Meta(gt=0)]
    float_bytes: int
    seconds: float | None
    float_seconds: float | None
    runtime: str


@dataclass
class Record:
    asked: str | None  # a digest of all that decides the result
    goal: Goal
    format: SizedFormat
    weights: str | None = None  # the float model's digest
    held_out: int = 0
    candidates: list[Candidate] = field(default_factory=list)  # the first is int8
    chosen: Candidate | None = None
    exported: Exported | None = None

    def __post_init__(self) -> None:
        if self.exported and self.chosen not in self.candidates:
            raise ValueError("the chosen model is not among those tried")

    def passes(self, candidate: Candidate) -> bool:
        return self.goal.share_used(candidate.drop) <= 1

    def write(self, run: Path) -> None:
        files.write_json(run / FILE, {"version": VERSION} | asdict(self))


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Its digest cannot be made again, and an unfinished search starts its trials anew."""
    if not stored["chosen"]:
        return stored | {"asked": None, "candidates": []}
    first = stored["candidates"][0]

    def with_kind(candidate: dict[str, Any]) -> dict[str, Any]:
        return candidate | {"kind": "int8" if candidate == first else "refit" if candidate["is_refitted"] else "draft"}

    tried = list(map(with_kind, stored["candidates"]))
    return stored | {"asked": None, "candidates": tried, "chosen": with_kind(stored["chosen"])}


def read_record(run: Path) -> Record | None:
    if not (path := run / FILE).exists():
        return None
    stored = files.read_json(path)
    if files.check_version(path, stored.get("version"), VERSION) == 1:
        with files.reading(path, TypeError, KeyError, IndexError):
            stored = _from_version_1(stored)
    return files.typed(path, stored, Record)

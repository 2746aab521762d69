from dataclasses import dataclass
from typing import ClassVar

from lowvit.export.c.matrices import Matrix, View
from lowvit.export.c.writer import Fields, Writer


@dataclass(eq=False)
class Step:
    OPERATOR: ClassVar[str]  # its name in the runtime's operators.h
    name: str  # of the module that it comes from
    target: Matrix

    def sources(self) -> list[View]:
        raise NotImplementedError

    def fields(self, writer: Writer) -> Fields:
        raise NotImplementedError

    def scratch(self) -> list[int]:
        """At least the bytes of each part of a thread's own memory that the operator's check asks for."""
        raise NotImplementedError

    def shorten(self, rows: int) -> bool:
        """Drop what it can of the work beyond the target's first ``rows``. Returns whether any is left."""
        return rows > 0

    def reads(self) -> dict[Matrix, int]:
        """How many of each matrix's first rows."""
        return {view.matrix: view.reach for view in sorted(self.sources(), key=lambda view: view.reach)}


@dataclass(frozen=True)
class Program:
    steps: list[Step]
    outputs: dict[str, tuple[Matrix, tuple[int, ...]]]  # with their shapes for one image

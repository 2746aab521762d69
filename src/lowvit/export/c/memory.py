"""Where in the workspace each matrix lies. Those that are not needed at the same time share their memory."""

from lowvit.export.c.matrices import CACHE_LINE, Matrix, padded, refused
from lowvit.export.c.operators.image import Image
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.operators.photo import Photo
from lowvit.export.c.operators.step import Program, Step

_MOST_BYTES = 2**31 - CACHE_LINE


def _overwritten(step: Step) -> Matrix | None:
    """The addend that a step may replace, so that the residual stream stays in the cache."""
    if isinstance(step, Linear) and step.addend is not step.source and not step.target.encoding:
        return step.addend
    return None


class Memory:
    def __init__(self, program: Program) -> None:
        self.starts: dict[Matrix, int] = {}
        self.bytes = 0
        self.thread_bytes = max(sum(padded(part, CACHE_LINE) for part in step.scratch()) for step in program.steps)
        last_read = {matrix: index for index, step in enumerate(program.steps) for matrix in step.reads()}
        if isinstance(photo := program.steps[0], Photo):
            reads_pixels = [isinstance(s, Image) or any(m.patch for m in s.reads()) for s in program.steps]
            last_read[photo.target] = max((index for index, reads in enumerate(reads_pixels) if reads), default=0)
        alive: list[Matrix] = []
        for index, step in enumerate(program.steps):
            if step.target in last_read and step.target not in alive:
                if (addend := _overwritten(step)) in alive and last_read[addend] == index:
                    self.starts[step.target] = self.starts[addend]
                else:
                    self.starts[step.target] = self._first_gap(alive, step.target.bytes)
                self.bytes = max(self.bytes, self.starts[step.target] + step.target.bytes)
                alive.append(step.target)
            alive = [matrix for matrix in alive if last_read[matrix] > index]
        if max(self.bytes, self.thread_bytes) > _MOST_BYTES:
            raise refused("a model whose activations take 2 GB or more", "Use a smaller image.")

    def _first_gap(self, alive: list[Matrix], size: int) -> int:
        start = 0
        for matrix in sorted(alive, key=self.starts.__getitem__):
            if start + size <= self.starts[matrix]:
                break
            start = max(start, self.starts[matrix] + matrix.bytes)
        return start

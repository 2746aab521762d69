"""Where in the workspace each matrix lies. Those that are not needed at the same time share their memory."""

from lowvit.export.c.steps import Linear, Matrix, Program, Rows, Step
from lowvit.export.c.weights import CACHE_LINE, PANEL, RUN, padded


def stride_of(matrix: Matrix) -> int:
    """In elements."""
    return padded(matrix.width, PANEL)


def _rows_bytes(matrix: Matrix) -> int:
    """With room for a vector to be read past the last row."""
    return padded(matrix.rows * stride_of(matrix) * (1 if matrix.encoding else 4), CACHE_LINE) + CACHE_LINE


def _bytes(matrix: Matrix) -> int:
    return _rows_bytes(matrix) + padded(8 * matrix.rows * matrix.by_token, CACHE_LINE)


def _scratch_bytes(step: Step) -> int:
    """As scratch.h divides a thread's own memory. The runtime refuses a file that allows too little."""
    if isinstance(step, Rows):
        parts = [4 * max(1, min(8, 3072 // step.target.width)) * stride_of(step.target), 256]
    elif isinstance(step, Linear):
        parts = [64 * padded(step.source.width, RUN), 4 * 24 * 64]
    else:
        keys, features = (
            padded(n, PANEL) for n in (len(step.k.table) // step.windows, step.target.width // step.heads)
        )
        parts = [12 * features + CACHE_LINE, 2 * keys * features, 4 * keys, 4 * features, 48 * keys]
        parts += [12 * keys + CACHE_LINE, 48 * max(keys, features)]
        parts += [4 * len(step.q.table) // step.windows * keys] * (step.biases is not None)
    return sum(padded(part, CACHE_LINE) for part in parts)


class Memory:
    def __init__(self, program: Program) -> None:
        self.starts: dict[Matrix, int] = {}
        self.bytes, self.thread_bytes = 0, max(map(_scratch_bytes, program.steps))
        last_read = {matrix: index for index, step in enumerate(program.steps) for matrix in step.reads()}
        alive: list[Matrix] = []
        for index, step in enumerate(program.steps):
            if step.target in last_read and step.target not in alive:
                addend = step.addend if isinstance(step, Linear) else None
                if addend in alive and last_read[addend] == index:  # the residual stream stays in the cache
                    self.starts[step.target] = self.starts[addend]
                else:
                    self.starts[step.target] = self._first_gap(alive, _bytes(step.target))
                self.bytes = max(self.bytes, self.starts[step.target] + _bytes(step.target))
                alive.append(step.target)
            alive = [matrix for matrix in alive if last_read[matrix] > index]

    def _first_gap(self, alive: list[Matrix], size: int) -> int:
        start = 0
        for matrix in sorted(alive, key=self.starts.__getitem__):
            if start + size <= self.starts[matrix]:
                break
            start = max(start, self.starts[matrix] + _bytes(matrix))
        return start

    def tokens_start(self, matrix: Matrix) -> int:
        """Of each token's step and zero."""
        return self.starts[matrix] + _rows_bytes(matrix)

"""Join steps so that fewer floats pass through memory, and drop the work that no output needs."""

from collections import Counter, defaultdict
from dataclasses import fields, replace

import torch
from torch import Tensor

from lowvit.export.c.steps import ZEROS, Attention, Linear, Matrix, Program, Rows, Step, View


def _needed(steps: list[Step], outputs: list[Matrix]) -> list[Step]:
    """A classifier reads only its first token, so its last block need not finish the others."""
    wanted: dict[Matrix, int] = defaultdict(int, {matrix: matrix.rows for matrix in outputs})
    kept: list[Step] = []
    for step in reversed(steps):
        if (rows := wanted[step.target] - (step.first_row if isinstance(step, Rows) else 0)) <= 0:
            continue
        if isinstance(step, Rows):
            step.source = step.source.first(rows)
        elif isinstance(step, Linear) and step.table is None:
            step.rows = rows
        elif isinstance(step, Attention) and step.windows == 1:
            step.q = step.q.first(rows)
        kept.append(step)
        for matrix, count in step.reads().items():
            wanted[matrix] = max(wanted[matrix], count)
    return kept[::-1]


def _is_affine(step: Rows) -> bool:
    return step.function == "IDENTITY" and step.addend is None and step.target.encoding is None and step.hadamard == 1


def _then(step: Rows | Linear, later: Rows) -> tuple[Tensor | None, Tensor | None]:
    """One scale and shift for both."""
    if step.scale is None or step.shift is None or later.scale is None or later.shift is None:
        return (later.scale, later.shift) if step.scale is None else (step.scale, step.shift)
    return step.scale * later.scale, step.shift * later.scale + later.shift


def _with_norm(norm: Rows, step: Rows) -> Rows | None:
    """``step`` doing a norm's work itself, on only the rows that it reads."""
    if not (_is_affine(norm) and step.source.has_whole_rows and step.epsilon is None and not step.averages):
        return None
    scale, shift = _then(norm, step)
    source = replace(norm.source, table=norm.source.table[step.source.table[:, 0]])
    return replace(step, source=source, averages=norm.averages, epsilon=norm.epsilon, scale=scale, shift=shift)


def _finishing(product: Linear, step: Rows) -> Linear | None:
    """``product`` doing the work of its only reader, while its sums are at hand."""
    picks, encoding = step.source.table[:, 0], step.target.encoding
    is_plain = step.epsilon is None and not step.averages and step.hadamard == 1 and not step.target.by_token
    is_one_to_one = step.source.has_whole_rows and len(picks.unique()) == len(picks) == step.target.rows
    if not (is_plain and is_one_to_one) or product.addend:
        return None
    if product.function != "IDENTITY" and (step.scale is not None or step.function != "IDENTITY"):
        return None
    table = product.table
    if not step.source.is_in_order:
        places = torch.full((product.target.rows + 1,), ZEROS).index_put((picks,), torch.arange(len(picks)))
        table = places[:-1] if table is None else places[table]
    elif table is not None:
        table = table.where(table < len(picks), ZEROS)
    if encoding and table is not None:  # codes are written in order
        return None
    scale, shift = _then(product, step)
    assert scale is not None and shift is not None
    function = step.function if product.function == "IDENTITY" else product.function
    return replace(
        product, target=step.target, scale=scale, shift=shift, function=function, addend=step.addend, table=table
    )


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.equal(b)
    if isinstance(a, Rows | View) and type(a) is type(b):
        compared = (field.name for field in fields(a) if field.name not in ("name", "target"))
        return all(_is_same(getattr(a, name), getattr(b, name)) for name in compared)
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b)


def _share_codes(steps: list[Step]) -> None:
    """Separate layers for q, k and v often quantize their input alike."""
    last, twins = None, dict[Matrix, Matrix]()
    for step in steps:
        if isinstance(step, Linear):
            step.source = twins.get(step.source, step.source)
        elif isinstance(step, Rows) and step.target.encoding:
            if last and last.target.encoding == step.target.encoding and _is_same(last, step):
                twins[step.target] = last.target
            else:
                last = step


def fuse(program: Program) -> Program:
    outputs = [matrix for matrix, _ in program.outputs.values()]
    readers = Counter(matrix for step in program.steps for matrix in step.reads())
    writers = Counter(step.target for step in program.steps)
    made_by: dict[Matrix, Step] = {}
    steps = []
    for step in program.steps:
        if isinstance(step, Rows) and (earlier := made_by.get(source := step.source.matrix)):
            is_alone = readers[source] == 1 and source is not step.addend
            if isinstance(earlier, Rows) and (is_alone or step.target.encoding) and (both := _with_norm(earlier, step)):
                readers[earlier.source.matrix] += not is_alone
                step = both
            elif isinstance(earlier, Linear) and is_alone and step.target not in outputs:
                step = _finishing(earlier, step) or step
        if writers[step.target] == 1:
            made_by[step.target] = step
        steps.append(step)  # what it replaces is left without readers
    _share_codes(steps)
    return Program(_needed(steps, outputs), program.outputs)

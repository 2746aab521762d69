"""Join steps so that fewer floats pass through memory, and drop the work that no output needs."""

from collections import Counter, defaultdict
from dataclasses import fields, replace
from enum import IntEnum

import torch
from torch import Tensor

from lowvit.export.c.matrices import ZEROS, Matrix, View
from lowvit.export.c.operators.linear import Linear
from lowvit.export.c.operators.resample import Resample
from lowvit.export.c.operators.rows import Rows
from lowvit.export.c.operators.step import Program, Step

_Stage = IntEnum("_Stage", "POOL JOIN NORM AFFINE HADAMARD FUNCTION ADD_LAST ENCODE")  # in the order that rows take


def _needed(steps: list[Step], outputs: list[Matrix]) -> list[Step]:
    """A classifier reads only its first token, so its last block need not finish the others."""
    rows: dict[Matrix, int] = defaultdict(int, {matrix: matrix.rows for matrix in outputs})
    kept: list[Step] = []
    for step in reversed(steps):
        if step.shorten(rows[step.target]):
            kept.append(step)
            for matrix, count in step.reads().items():
                rows[matrix] = max(rows[matrix], count)
    return kept[::-1]


def _stages(step: Rows) -> set[_Stage]:
    adds_last = step.joins == "ADD_LAST"
    done: list[object] = [
        step.pools,
        step.other and not adds_last,
        step.norm,
        step.scale is not None,
        step.hadamard > 1,
    ]
    done += [step.function != "IDENTITY", step.other and adds_last, step.target.encoding]
    return {stage for stage, is_done in zip(_Stage, done, strict=True) if is_done}


def _then(step: Rows | Linear, later: Rows) -> dict[str, Tensor | None]:
    """One scale and shift for both."""
    if step.scale is None or step.shift is None or later.scale is None or later.shift is None:
        only = later if step.scale is None else step
        return {"scale": only.scale, "shift": only.shift}
    return {"scale": step.scale * later.scale, "shift": step.shift * later.scale + later.shift}


def _after_rows(earlier: Rows, step: Rows) -> Rows | None:
    """``step`` doing the earlier one's work itself, on only the rows that it reads."""
    before = _stages(earlier)
    if before and step.joins == "ADD" and _stages(step) == {_Stage.JOIN}:
        step = replace(step, joins="ADD_LAST")
    last, first = max(before, default=_Stage.POOL), min(_stages(step), default=_Stage.ENCODE)
    if (
        not step.source.has_whole_rows
        or last == _Stage.ADD_LAST
        or not (last < first or last == first == _Stage.AFFINE)
    ):
        return None
    if earlier.other and (step.other or not step.source.is_in_order):
        return None
    joining, norming = earlier if earlier.other else step, earlier if earlier.norm else step
    return replace(
        step,
        source=replace(earlier.source, table=earlier.source.table[step.source.table[:, 0]]),
        pools=earlier.pools,
        other=joining.other and joining.other.first(len(step.source.table)),
        joins=joining.joins,
        norm=norming.norm,
        epsilon=norming.epsilon,
        function=step.function if earlier.function == "IDENTITY" else earlier.function,
        **_then(earlier, step),  # type: ignore[arg-type]
    )


def _after_linear(product: Linear, step: Rows) -> Linear | None:
    """``product`` doing the work of its only reader, while its sums are at hand."""
    picks, stages, target, other = step.source.table[:, 0], _stages(step), step.target, step.other
    is_one_to_one = len(picks.unique()) == len(picks) == target.rows and step.width == target.width
    possible = {_Stage.ENCODE}
    if product.function == "IDENTITY":
        possible |= {_Stage.FUNCTION} if product.addend else {_Stage.FUNCTION, _Stage.AFFINE}
    if other and step.joins == "ADD" and other.is_in_order and other.has_whole_rows and not product.addend:
        possible = {_Stage.JOIN}
    if not (step.source.has_whole_rows and is_one_to_one and stages <= possible) or target.by_token:
        return None
    table = product.table
    if not step.source.is_in_order:
        if product.addend:
            return None
        places = torch.full((product.target.rows + 1,), ZEROS).index_put((picks,), torch.arange(len(picks)))
        table = places[:-1] if table is None else places[table]
    elif table is not None:
        table = table.where(table < len(picks), ZEROS)
    joined = replace(product, target=target, table=table, **_then(product, step))  # type: ignore[arg-type]
    if _Stage.FUNCTION in stages:
        joined.function, joined.adds_first = step.function, product.addend is not None
    joined.addend = other.matrix if other else product.addend
    return joined


def _after_resample(earlier: Resample, step: Rows) -> Resample | None:
    is_all = step.source.is_in_order and step.source.has_whole_rows and len(step.source.table) == earlier.target.rows
    if is_all and _stages(step) <= {_Stage.ENCODE} and not step.target.by_token:
        return replace(earlier, target=step.target, corner=step.corner)
    return None


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.equal(b)
    if isinstance(a, Rows | View) and type(a) is type(b):
        compared = (field.name for field in fields(a) if field.name not in ("name", "target"))
        return all(_is_same(getattr(a, name), getattr(b, name)) for name in compared)
    return a is b or (not isinstance(a, Tensor) and not isinstance(b, Tensor) and a == b)


def _share_codes(steps: list[Step], writers: Counter[Matrix]) -> None:
    """Separate layers for q, k and v often quantize their input alike."""
    last, twins = None, dict[Matrix, Matrix]()
    for step in steps:
        if isinstance(step, Linear):
            step.source = twins.get(step.source, step.source)
        elif isinstance(step, Rows) and step.target.encoding and writers[step.target] == 1:
            if last and last.target.encoding == step.target.encoding and _is_same(last, step):
                twins[step.target] = last.target
            else:
                last = step


def fuse(program: Program) -> Program:
    outputs = [matrix for matrix, _ in program.outputs.values()]
    readers = Counter(view.matrix for step in program.steps for view in step.sources())
    writers = Counter(step.target for step in program.steps)
    made_by: dict[Matrix, Step] = {}
    steps = []
    for step in program.steps:
        if isinstance(step, Rows) and (earlier := made_by.get(step.source.matrix)):
            is_alone = readers[step.source.matrix] == 1
            if isinstance(earlier, Rows):
                is_worth_repeating = step.target.encoding and earlier.function in ("IDENTITY", "RELU")
                if (is_alone or is_worth_repeating) and (both := _after_rows(earlier, step)):
                    readers.update(view.matrix for view in earlier.sources() if not is_alone)
                    step = both
            elif isinstance(earlier, Linear) and is_alone and step.target not in outputs:
                step = _after_linear(earlier, step) or step
            elif isinstance(earlier, Resample) and is_alone:
                step = _after_resample(earlier, step) or step
        if writers[step.target] == 1:
            made_by[step.target] = step
        steps.append(step)  # what it replaces is left without readers
    _share_codes(steps, writers)
    return Program(_needed(steps, outputs), program.outputs)

"""Sums and products of tensors.

A model writes rotary positions as a dozen small operators. So a product with a constant that differs between tokens
is not done at once: it becomes a ``Sum``, which follows the model's slices and joins until something needs its values.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lowvit.export.c.matrices import Matrix
from lowvit.export.c.operators.rotary import Rotary
from lowvit.export.c.tracing.addresses import Layout, owners
from lowvit.export.c.tracing.recorder import Recorder


class Term(NamedTuple):
    addresses: Tensor
    factors: Tensor  # of the same shape


class Sum(NamedTuple):
    terms: list[Term]

    @classmethod
    def of(cls, value: "Tensor | Sum") -> "Sum":
        return value if isinstance(value, Sum) else cls([Term(value, torch.ones(value.shape))])

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Sum":
        return Sum([Term(*map(move, term)) for term in self.terms])

    def times(self, factors: Tensor | float) -> "Sum":
        return Sum([Term(*torch.broadcast_tensors(addresses, own * factors)) for addresses, own in self.terms])


def joined(parts: list[Tensor | Sum], join: Callable[[list[Tensor]], Tensor]) -> Sum:
    sums = [Sum.of(part).terms for part in parts]
    count = max(map(len, sums))
    filled = [terms + [Term(*map(torch.zeros_like, terms[0]))] * (count - len(terms)) for terms in sums]
    return Sum([Term(*(join(list(side)) for side in zip(*terms, strict=True))) for terms in zip(*filled, strict=True)])


def _row_of(constant: Tensor, layout: Layout, shape: torch.Size) -> Tensor | None:
    """``constant`` for each column, if all rows have the same."""
    constant = constant.expand(shape).permute(layout.order)
    row_axes = len(shape) - layout.channel_axes
    distinct = constant[tuple(slice(None if step else 1) for step in constant.stride()[:row_axes])]
    rows = distinct.reshape(-1, constant.shape[row_axes:].numel())
    return rows[0].double() if (rows == rows[0]).all() else None


def times_constant(recorder: Recorder, x: Tensor, factors: Tensor) -> Tensor | Sum:
    layout = recorder.layout(x)
    if (row := _row_of(factors, layout, x.shape)) is None:
        return Sum.of(x).times(factors)
    return recorder.each_row(x, layout, scale=row, shift=torch.zeros_like(row))


def plus_constant(recorder: Recorder, x: Tensor, terms: Tensor) -> Tensor:
    layout = recorder.layout(x)
    if (row := _row_of(terms, layout, x.shape)) is not None:
        return recorder.each_row(x, layout, scale=torch.ones_like(row), shift=row)
    other = recorder.operand(recorder.constant(layout.rows(terms.expand(x.shape))))
    return recorder.each_row(x, layout, other=other, joins="ADD")


def combined(recorder: Recorder, a: Tensor, b: Tensor, joins: str) -> Tensor:
    """The larger, or else the later, comes first: the step that made it may then take this one over."""
    a, b = torch.broadcast_tensors(*sorted((a, b), key=lambda x: (x.numel(), int(x.max())), reverse=True))
    layout = recorder.layout(a)
    return recorder.each_row(a, layout, other=recorder.operand(layout.rows(b)), joins=joins)


def added(recorder: Recorder, a: Sum, b: Sum) -> Tensor | Sum:
    first, *others = terms = a.terms + b.terms
    if len(others) == 1 and owners(first.addresses.max()) == owners(others[0].addresses.max()):
        return Sum(terms) if first.addresses.shape == others[0].addresses.shape else _apart(recorder, terms)
    return combined(recorder, computed(recorder, a), computed(recorder, b), "ADD")


def _apart(recorder: Recorder, terms: list[Term]) -> Tensor:
    return combined(recorder, computed(recorder, Sum(terms[:1])), computed(recorder, Sum(terms[1:])), "ADD")


def _rotary(recorder: Recorder, own: Term, other: Term) -> Tensor | None:
    """If the other term's values come from the same row and head."""
    layout = recorder.layout(own.addresses)
    rows, theirs, *factors = map(layout.rows, (own.addresses, other.addresses, own.factors, other.factors))
    width, is_used = rows.shape[1], factors[1] != 0
    distances = (theirs - rows)[is_used.byte().argmax(0), torch.arange(width)] * is_used.any(0)
    if (((theirs - rows) != distances) & is_used).any() or (is_used.any() and (rows.diff() != 1).any()):
        return None
    for features in (size for size in range(1, width + 1) if width % size == 0):
        partners = torch.arange(features) + distances[:features]
        repeats = (part.roll(features, -1).equal(part) for part in (distances, *factors))
        if partners.min() >= 0 and partners.max() < features and all(repeats):
            view, (ours, others) = recorder.rows(rows, in_order=True), (part[:, :features] for part in factors)
            step = Rotary(recorder.name, Matrix(len(rows), width), view, partners, ours, others)
            return layout.back(recorder.add(step), own.addresses.shape)
    return None


def computed(recorder: Recorder, value: Tensor | Sum) -> Tensor:
    if isinstance(value, Tensor):
        return value
    first, *others = value.terms
    if others:
        for own, other in (value.terms, value.terms[::-1]) if len(others) == 1 else ():
            if (found := _rotary(recorder, own, other)) is not None:
                return found
        return _apart(recorder, value.terms)
    if (first.factors == 1).all():
        return first.addresses
    if isinstance(product := times_constant(recorder, *first), Tensor):
        return product
    found = _rotary(recorder, first, Term(first.addresses, torch.zeros_like(first.factors)))
    assert found is not None, "without a second term, any row is one head"
    return found

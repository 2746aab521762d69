"""How far a model's headline score lies below its float model's, and how sure that is."""

import math
from typing import NamedTuple

import torch

from lowvit.models.card import Card
from lowvit.tasks.task import Column, Measures, Score, Task, mean

_ERRORS_IN_MARGIN = 1.96  # a 95% interval
_GROUPS = 20  # of images, for the jackknife. Each costs two scorings.


class Drop(NamedTuple):
    size: float
    """In the headline's unit. It is negative for a gain."""
    error: float
    """Its standard error, which is infinite for a single image."""

    @property
    def margin(self) -> float:
        return _ERRORS_IN_MARGIN * self.error

    @property
    def is_within_noise(self) -> bool:
        return abs(self.size) <= self.margin

    def change_in(self, column: Column) -> str:
        """As a reader expects it, with a loss negative."""
        return f"{-self.size:+z.{column.digits}f} ± {column.show(self.margin)}"


def drop_in(score: Score) -> Drop | None:
    """None for a score that was taken without a float model, on one image, or by an earlier lowvit."""
    return Drop(score["drop"], score["drop_error"]) if {"drop", "drop_error"} <= score.keys() else None


def _jackknife(task: Task, card: Card, measures: Measures, float_measures: Measures, count: int) -> Drop:
    """For a headline that is not a mean over images, such as mAP. Each group is left out of both models in turn."""

    def drop_on(kept: torch.Tensor) -> float:
        ours, theirs = ({name: rows[kept] for name, rows in each.items()} for each in (measures, float_measures))
        return task.headline_of(theirs, card) - task.headline_of(ours, card)

    groups = min(_GROUPS, count)
    group_of = torch.arange(count) % groups
    size = drop_on(group_of >= 0)
    if count == 1:
        return Drop(size, math.inf)
    drops = torch.tensor([drop_on(group_of != group) for group in range(groups)], dtype=torch.float64)
    drops = drops.nan_to_num(0)  # without some group, there may be no answers
    return Drop(size, math.sqrt((groups - 1) * drops.var(correction=0).item()))


def least_error(task: Task, measures: Measures) -> float:
    """If no answer changed, the next one still might."""
    return 0 if (answers := task.answers(measures)) is None else 100 / max(answers, 1)


def paired_drop(task: Task, card: Card, measures: Measures, float_measures: Measures) -> Drop:
    """From ``task.measure`` of both models, on the CPU, for the same images in the same order.

    An image that both get right, or both wrong, adds no noise. So the error is far below that of either score.
    """
    count = len(next(iter(measures.values())))
    if task.headline in measures:
        differences = float_measures[task.headline].double() - measures[task.headline].double()
        size = mean(differences)
        drop = Drop(size, math.sqrt(mean((differences - size).square()) / (count - 1)) if count > 1 else math.inf)
    else:
        drop = _jackknife(task, card, measures, float_measures, count)
    if task.answers(measures) == 0:
        return Drop(0, math.inf)
    return drop._replace(error=max(drop.error, least_error(task, measures)))

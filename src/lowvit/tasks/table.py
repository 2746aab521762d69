"""The tasks by name, and which one a model has."""

import re

from torch import nn

from lowvit.errors import LowvitError
from lowvit.models.architectures.transformers_models import is_transformers_model, task_name
from lowvit.models.card import Card
from lowvit.quant.running import LOGITS, Outputs
from lowvit.tasks.boxes import Boxes, SigmoidBoxes
from lowvit.tasks.classes import Classes, IndependentLabels
from lowvit.tasks.depth import DEPTH, Depth
from lowvit.tasks.features import Features
from lowvit.tasks.masks import Masks
from lowvit.tasks.task import Task
from lowvit.tasks.values import Values

_KINDS = Classes, IndependentLabels, Values, Features, Boxes, SigmoidBoxes, Depth, Masks
TASKS: dict[str, Task] = {kind.name: kind() for kind in _KINDS}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise LowvitError(f"This lowvit does not know the task {name!r}. Upgrade lowvit.")
    return TASKS[name]


def _task(name: str, architecture: str) -> Task:
    claims = (task for task in TASKS.values() if name == "features" and re.search(task.architectures, architecture))
    return next(claims, task_named(name))


def task_of(card: Card) -> Task:
    return _task(card.task or {0: "features", 1: "values"}.get(len(card.classes), "classes"), card.architecture)


def task_for(model: nn.Module, actual: Outputs) -> Task:
    """For any module, given what it returns. One that has no card is a classifier if it gives only logits."""
    is_logits = list(actual) == [LOGITS] and actual[LOGITS].ndim == 2 and actual[LOGITS].shape[1] > 1
    task = task_named("classes" if is_logits else "depth" if DEPTH in actual else "features")
    if card := vars(model).get("card"):
        task = task_of(card)
    elif is_transformers_model(model):
        task = _task(task_name(model), type(model).__name__)
    return task_named("features") if task.classifies and not is_logits else task  # such as after a change of its head
